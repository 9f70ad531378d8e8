"""Time and peak memory to the verdict on large runs, in fresh processes with 1,024 open files.

Run: .venv/bin/python benchmarks/scale.py --scale 0.1
The full size takes minutes to make, and 4 GB, which are kept in --dir for the next time.
"""

import argparse
import json
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from fresh_process import Cost, on_screen, piped
from large_runs import Runs, many_kernels, many_ranks, many_steps

# The maker, whether the target is for the UI, and the target in seconds and MB.
CASES = {
    "ranks": (many_ranks, False, 5, 500),
    "steps": (many_steps, True, 1, 300),
    "kernels": (many_kernels, True, 1, 300),
}


def check(cost: Cost, runs: Runs, *, diverged: bool) -> None:
    """A quick wrong answer counts for nothing."""
    if cost.code != diverged:
        raise SystemExit(f"{runs.a.parent}: exit code {cost.code}\n{cost.output[:2000]}")
    first = json.loads(cost.output)["first"]
    if diverged and (first["step"], first["rank"]) != (runs.step, runs.rank):
        raise SystemExit(f"{runs.a.parent}: found {first}, not step {runs.step}, rank {runs.rank}")


def measure(runs: Runs, in_ui: bool, target: tuple[int, int], rounds: int) -> None:
    for name, other in ("equal", runs.equal), ("diverging", runs.diverged):
        label = f"{runs.a.parent.name}, {name}"
        cost = min(piped(runs.a, other, "--export", "-", "--format", "json") for _ in range(rounds))
        check(cost, runs, diverged=other is runs.diverged)
        print(cost.row(f"{label}, summary", *((None, None) if in_ui else target)), flush=True)
        cost = min(on_screen(runs.a, other) for _ in range(rounds))
        print(cost.row(f"{label}, on screen", *(target if in_ui else (None, None))), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="0.1 for a tenth of the size")
    parser.add_argument("--dir", type=Path, default=Path(tempfile.gettempdir()) / "tracetui-scale")
    parser.add_argument("--only", choices=CASES, action="append")
    parser.add_argument("--rounds", type=int, default=3, help="the best counts; 0 only makes runs")
    options = parser.parse_args()
    for name in options.only or CASES:
        make, in_ui, *target = CASES[name]
        # Elsewhere, because a child's peak memory starts from its parent's.
        with ProcessPoolExecutor(1) as pool:
            runs = pool.submit(make, options.dir, options.scale).result()
        if options.rounds:
            measure(runs, in_ui, tuple(target), options.rounds)


if __name__ == "__main__":
    main()
