"""The CPU time that recording adds to a step, beside the targets.

Each row is a process that keeps its recording open. They take turns, so that all meet the same
load. A second unrecorded process shows how far two equal ones differ.

Run: .venv/bin/python benchmarks/host.py [llama gpt] [--without-c]
"""

import argparse
import contextlib
import ctypes
import importlib.util
import multiprocessing
import statistics
import sys
import tempfile
import time
from itertools import pairwise
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import workloads
from torch.utils._python_dispatch import TorchDispatchMode

EVERY = 20
WARM_STEPS = 3  # a recording's first steps also read the starting state and write the layouts
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
EXTENSIONS = "recorder._hot", "recorder.tensors.digest._native"

PLAIN, CONTROL, EMPTY_MODE, SPARSE = "unrecorded", "again", "empty mode", f"--every {EVERY}"
ROWS = PLAIN, CONTROL, SPARSE, "step", "layer", "kernel", EMPTY_MODE
# Each model, its steps in a turn, and its targets, in unrecorded steps added.
MODELS = {
    "llama": (workloads.llama, 2, {"step": 0.2, "layer": 1.2, "kernel": 6}),
    "gpt": (workloads.gpt, 1, {SPARSE: 0.01, "step": 0.03, "layer": 0.15, "kernel": 0.8}),
}


class EmptyMode(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **(kwargs or {}))


def watching(row: str, path: Path) -> contextlib.AbstractContextManager[object]:
    import recorder  # not before --without-c has had its effect

    if row in (PLAIN, CONTROL):
        return contextlib.nullcontext()
    if row == EMPTY_MODE:
        return EmptyMode()
    if row == SPARSE:
        return recorder.record(path, level="step", every=EVERY)
    return recorder.record(path, level=row)


def keep_freed_memory() -> None:
    """glibc returns memory in some processes and not in others, and refaulting it costs 20%."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(M_TRIM_THRESHOLD, 1 << 30)
        mallopt(M_MMAP_THRESHOLD, 32 << 20)


def take_turns(row: str, step: workloads.Step, turns: Connection) -> None:
    """Run as many steps as are asked for, and answer with the process's CPU time so far."""
    with tempfile.TemporaryDirectory() as folder, watching(row, Path(folder, "timed.trace")):
        while count := turns.recv():
            for _ in range(count):
                step()
            turns.send(time.process_time())


def measure(
    step: workloads.Step, rows: list[str], count: int, turns: int
) -> dict[str, list[float]]:
    """Each row's seconds a step, in each turn. The writer's thread and the collector count."""
    context, pipes, clocks = multiprocessing.get_context("fork"), {}, {row: [] for row in rows}
    for row in rows:
        pipes[row], theirs = context.Pipe()
        context.Process(target=take_turns, args=(row, step, theirs), daemon=True).start()
        theirs.close()
    for steps in WARM_STEPS, *[count] * turns:
        for row, pipe in pipes.items():
            pipe.send(steps)
            clocks[row].append(pipe.recv())
    for pipe in pipes.values():
        pipe.send(0)
    for process in multiprocessing.active_children():
        process.join()
    return {row: [(b - a) / count for a, b in pairwise(times)] for row, times in clocks.items()}


def report(name: str, seconds: dict[str, list[float]], targets: dict[str, float]) -> None:
    plain = seconds.pop(PLAIN)
    print(f"\n{name}: {statistics.median(plain) * 1000:.1f} ms a step. Unrecorded steps added:")
    print(f"{'':<12}{'in all':>8}{'median':>8}  {'quartiles':<20}target")
    for row, theirs in seconds.items():
        added = [ours / usual - 1 for ours, usual in zip(theirs, plain, strict=True)]
        low, median, high = statistics.quantiles(added, n=4, method="inclusive")
        spread, in_all = f"{low:.3f} to {high:.3f}", sum(theirs) / sum(plain) - 1
        print(
            f"{row:<12}{in_all:>8.3f}{median:>8.3f}  {spread:<20}{targets.get(row, '')}", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(MODELS)}")
    parser.add_argument("--turns", type=int, default=EVERY, help=f"a multiple of {EVERY}")
    parser.add_argument("--only", action="append", choices=ROWS[1:], help="a row, such as kernel")
    parser.add_argument("--without-c", action="store_true", help="as installed with no compiler")
    options = parser.parse_args()
    if unknown := set(options.models) - set(MODELS):
        parser.error(f"there is no model {min(unknown)!r}")
    if options.turns < 1 or options.turns % EVERY:
        parser.error(f"--turns is a multiple of {EVERY}, so that {SPARSE} reads its share of steps")
    if options.without_c:
        sys.modules.update(dict.fromkeys(EXTENSIONS))
    built = [name for name in EXTENSIONS if importlib.util.find_spec(name)]
    torch.set_num_threads(1)
    keep_freed_memory()
    print(f"torch {torch.__version__}, one thread, C extensions: {', '.join(built) or 'none'}")
    for name in options.models or MODELS:
        make, count, targets = MODELS[name]
        rows = [PLAIN, *dict.fromkeys(options.only or ROWS[1:])]
        report(name, measure(make(), rows, count, options.turns), targets)


if __name__ == "__main__":
    main()
