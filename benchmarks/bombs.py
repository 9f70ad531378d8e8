"""What it costs to refuse input past the format's limits, in a fresh process.

Run: .venv/bin/python benchmarks/bombs.py
"""

import sys
import tempfile
from pathlib import Path

from fresh_process import piped

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.store.bombs import BOMBS
from tests.store.building import FINISHED, HEADER, put, step
from tests.store.crafting import rewrite
from tracetui.store.writing.writer import TraceWriter

TARGETS = (b"HEAD", b"FING", b"LAYO", b"STEP", b"PAGE", b"FOOT")
TRIES = 3
REFUSED = (2, 3)  # an error, or inconclusive


def plant(file: Path, frame: bytes, target: bytes) -> None:
    writer = TraceWriter(file, HEADER)
    writer.fingerprint({"threads": 1})
    put(writer, step(0))
    writer.close(FINISHED)
    rewrite(file, lambda kind, _: frame if kind == target else None)


def main() -> None:
    print(f"The dearest of {len(TARGETS)} kinds of chunk, under --verify; medians of {TRIES}:")
    for name, make in BOMBS.items():
        costs, frame = [], make()
        for target in TARGETS:
            with tempfile.TemporaryDirectory() as folder:
                plant(file := Path(folder, "a.trace"), frame, target)
                tries = sorted(piped(file, file, "--verify") for _ in range(TRIES))
            for cost in tries:
                if cost.code not in REFUSED or "internal error" in cost.output:
                    raise SystemExit(f"{name} in {target.decode()} was not refused:\n{cost.output}")
            costs.append(tries[TRIES // 2])
        worst = max(costs)._replace(megabytes=max(each.megabytes for each in costs))
        print(worst.row(name, 1, 200), flush=True)


if __name__ == "__main__":
    main()
