"""How often the `equivalent` guarantee errs on harmless pairs, and the smallest error it catches.

Run: .venv/bin/python benchmarks/rounding
It exits 1 if a harmless pair is `diverged`, or more than 5% of them are `inconclusive`.
"""

import argparse
import bisect
import gc
import os
import re
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from hunting import Recordings
from models import ARCHITECTURES
from runs import ERRORS, ON_TWO_RANKS, Run

from tracetui.report.equivalence.words import amount

PARTS = "harmless", "planted"
# The shallow or the deep model, its precision and its optimizer.
SETTINGS = [
    (0, "float32", "adamw"),
    (1, "float32", "sgd"),
    (0, "float16 autocast", "sgd"),
    (1, "bfloat16 autocast", "adamw"),
    (0, "bfloat16 weights", "adamw"),
]
LAYOUTS = "accumulation", "other kernels", "port", "fused optimizer", *ON_TWO_RANKS
VERDICTS = "equivalent", "inconclusive", "diverged"
MOST_INCONCLUSIVE = 0.05
SIZES = [digit * 10.0**power for power in range(-7, 0) for digit in (1, 3)] + [1.0]


def harmless_pairs(seed: int) -> Iterator[tuple[str, Run, Run]]:
    """Each with what changes from A to B. Every A has a seed of its own."""
    seeds = iter(range(1000 * seed, 1000 * (seed + 1)))
    for name, architecture in ARCHITECTURES.items():
        for at, precision, optimizer in SETTINGS:
            a = Run(name, architecture.depths[at], precision, optimizer, next(seeds))
            for layout in LAYOUTS:
                yield layout, a, replace(a, layout=layout)
            higher = "float64" if precision == "float32" else "float32"
            yield "higher precision", a, replace(a, precision=higher)


def sweep_harmless(recordings: Recordings, seed: int, only: str) -> bool:
    pairs = [each for each in harmless_pairs(seed) if re.search(only, f"{each[1]}, {each[0]}")]
    recordings.record_on_two_ranks([b for _, _, b in pairs if b.layout in ON_TWO_RANKS])
    rows: dict[tuple[int, str], Counter[str]] = defaultdict(Counter)
    noise_runs: Counter[int] = Counter()
    for change, a, b in pairs:
        summary = recordings.hunt(a, b)
        verdict = summary.verdict.value
        for row in enumerate(("all", a.architecture, a.precision, change)):
            rows[row][verdict] += 1
        if summary.equivalence:
            noise_runs[len(summary.equivalence.found.noise)] += 1
        if verdict in VERDICTS[1:]:
            why = summary.first.explanation if summary.first else ""
            print(f"{a}, {change}: {summary.headline} {why}", flush=True)
    print(f"\n{'':20}" + "".join(f"{each:>14}" for each in (*VERDICTS, "identical")))
    for (_, name), counts in sorted(rows.items(), key=lambda each: each[0][0]):
        print(f"{name:20}" + "".join(f"{counts[each]:14}" for each in (*VERDICTS, "identical")))
    print("Pairs by their number of noise runs:", dict(sorted(noise_runs.items())))
    total = rows[0, "all"]
    judged = sum(total[each] for each in VERDICTS)
    return not total["diverged"] and total["inconclusive"] <= MOST_INCONCLUSIVE * judged


def smallest_caught(recordings: Recordings, a: Run, error: str) -> str:
    """By bisection over SIZES. B also has other kernels, so the error lies among rounding."""
    places = {}

    def is_caught(size: float) -> bool:
        b = replace(a, layout="other kernels", error=error, factor=1 + size)
        summary = recordings.hunt(a, b)
        places[size] = summary.first
        return summary.verdict.value == "diverged"

    at = bisect.bisect_left(SIZES, True, key=is_caught)
    if at == len(SIZES):
        return f"not at {amount(SIZES[-1])}"
    first = places[SIZES[at]]
    return f"{amount(SIZES[at])} ({first.phase.value}, {first.module})"


def sweep_planted(recordings: Recordings, seed: int, only: str) -> None:
    precisions = "float32", "bfloat16 autocast"
    print(f"\n{'Smallest error caught':24}" + "".join(f"{each:>40}" for each in precisions))
    for error in (each for each in ERRORS if re.search(only, each)):
        sides = (Run("gpt", 2, precision, "adamw", 1000 * seed) for precision in precisions)
        cells = (smallest_caught(recordings, a, error) for a in sides)
        print(f"{error:24}" + "".join(f"{each:>40}" for each in cells), flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=PARTS, help="default: both")
    parser.add_argument("--seed", type=int, default=0, help="each gives other weights and data")
    parser.add_argument("--only", default="", help="a regex for the names of pairs or errors")
    parser.add_argument("--keep", type=Path, help="a folder for the traces, which a rerun reuses")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)]).step()  # imports Dynamo, before the ranks fork
    gc.freeze()  # a recording that starts from Python looks through every other object
    holds = True
    with tempfile.TemporaryDirectory() as folder:
        recordings = Recordings(options.keep or Path(folder))
        recordings.folder.mkdir(parents=True, exist_ok=True)
        if options.part != "planted":
            holds = sweep_harmless(recordings, options.seed, options.only)
        if options.part != "harmless":
            sweep_planted(recordings, options.seed, options.only)
    print(f"\n{sum(os.times()[:4]):.0f} s of CPU")
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main())
