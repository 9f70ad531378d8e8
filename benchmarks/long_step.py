"""Time and peak memory to the verdict on one long step, in which B's loop runs once more.

Run: .venv/bin/python benchmarks/long_step.py --ops 5000 50000
The default sizes take some minutes to record, and are kept in --dir for the next time.
"""

import argparse
import json
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from fresh_process import piped

from tracetui.job.traces import open_trace
from tracetui.trace.records import Kind

OPS_AN_ITEM = 18
MOST_MEGABYTES = 1000


def record(path: Path, items: int) -> int:
    """Train a hand-written RNN for one step at kernel level, and return the number of its ops."""
    import torch

    import recorder

    class Rnn(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.into, self.over = (torch.nn.Parameter(torch.randn(4, 4) / 2) for _ in range(2))

        def forward(self, sequence: torch.Tensor) -> torch.Tensor:
            state, total = torch.zeros(2, 4), torch.zeros(())
            for at in range(items):
                state = torch.tanh(sequence[at % 97] @ self.into + state @ self.over)
                total = total + state.sum()
            return total

    if not path.exists():
        torch.manual_seed(0)
        model, sequence = Rnn(), torch.randn(97, 2, 4)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with recorder.record(path.with_suffix(".partial"), level="kernel", force=True):
            (model(sequence) / items).backward()
            optimizer.step()
        path.with_suffix(".partial").rename(path)
    return sum(each.kind is Kind.OP for each in open_trace(path).first_rank.read(0).records)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", type=int, nargs="+", default=[5_000, 50_000, 500_000])
    parser.add_argument("--dir", type=Path, default=Path(tempfile.gettempdir()) / "tracetui-scale")
    options = parser.parse_args()
    before = None
    for wanted in options.ops:
        items = -(-wanted // OPS_AN_ITEM)
        paths = [options.dir / f"rnn-{count}.trace" for count in (items, items + 1)]
        # Elsewhere, because a child's peak memory starts from its parent's.
        with ProcessPoolExecutor(2) as pool:
            ops, _ = pool.map(record, paths, (items, items + 1))
        cost = piped(*paths, "--format", "json")
        first = json.loads(cost.output)["first"] if cost.code == 1 else None
        if first is None or first["phase"] != "forward":  # a quick wrong answer counts for nothing
            raise SystemExit(f"exit code {cost.code}\n{cost.output[:2000]}")
        growth = f", {cost.cpu_seconds / before:.1f} times the CPU time" if before else ""
        memory = "within" if cost.megabytes < MOST_MEGABYTES else "OVER"
        print(f"{cost.row(f'{items:,} items, {ops:,} ops', None, None)}  {memory} 1 GB{growth}")
        before = cost.cpu_seconds


if __name__ == "__main__":
    main()
