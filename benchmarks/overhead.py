"""What recording costs, beside unrecorded steps and PyTorch's DebugMode in the same process.

Run: .venv/bin/python benchmarks/overhead.py [gpt cnn tiny checksums memory]
"""

import argparse
import contextlib
import functools
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import checksums
import torch
import workloads
from torch.utils._debug_mode import DebugMode

import recorder
from recorder.tensors.digest import host
from tracetui.job.traces import open_trace
from tracetui.trace.records import Kind, Role

# Each model, and how many steps are timed together.
MODELS = {"gpt": (workloads.gpt, 2), "cnn": (workloads.cnn, 2), "tiny": (workloads.tiny, 40)}
PARTS = (*MODELS, "checksums", "memory")
LEVELS = ("step", "layer", "kernel")
SKETCH = "layer --sketch"
OUTSIDE = "outside --steps"
SLOW_ROUNDS = 3  # for DebugMode, which is far from any target and takes long
WARM_STEPS = 3  # a recording's first steps also read the starting state and write the layouts

Pairs = dict[str, list[tuple[float, float]]]
Contender = Callable[[workloads.Step], contextlib.AbstractContextManager[workloads.Step]]


def recording(path: Path, **options: object) -> Contender:
    @contextlib.contextmanager
    def record(step: workloads.Step) -> Iterator[workloads.Step]:
        with recorder.record(path, force=True, **options):
            for _ in range(WARM_STEPS):
                step()
            yield step

    return record


def debugging(checksum: str, *, inputs: bool) -> Contender:
    @functools.cache  # so that it warms up once
    def wrap(step: workloads.Step) -> contextlib.AbstractContextManager[workloads.Step]:
        def debugged() -> None:
            with DebugMode(), DebugMode.log_tensor_hashes(checksum, hash_inputs=inputs):
                step()

        debugged()
        return contextlib.nullcontext(debugged)

    return wrap


def seconds(step: workloads.Step, count: int) -> float:
    """CPU time of the whole process, so the writer's thread counts."""
    started = time.process_time()
    for _ in range(count):
        step()
    return (time.process_time() - started) / count


def contenders(path: Path) -> dict[str, Contender]:
    return {
        **{level: recording(path, level=level) for level in LEVELS},
        SKETCH: recording(path, level="layer", sketch=True),
        OUTSIDE: recording(path, level="kernel", steps="1000000:"),
        "DebugMode, outputs": debugging("norm", inputs=False),
        "DebugMode": debugging("norm", inputs=True),
        "DebugMode, hash_tensor": debugging("hash_tensor", inputs=True),
    }


def interleave(step: workloads.Step, count: int, rounds: int, rows: dict[str, Contender]) -> Pairs:
    """Each row's seconds a step, paired with the mean of the unrecorded ones on either side."""
    pairs: Pairs = {label: [] for label in rows}
    seconds(step, WARM_STEPS)
    before = seconds(step, count)
    for done in range(rounds):
        for label, contender in rows.items():
            is_slow = label not in (*LEVELS, SKETCH, OUTSIDE)
            if is_slow and done >= SLOW_ROUNDS:
                continue
            with contender(step) as watched:
                theirs = seconds(watched, count // 2 if is_slow else count)
            after = seconds(step, count // 2 if is_slow else count)
            pairs[label].append((theirs, (before + after) / 2))
            before = after
    return pairs


def compare_costs(name: str, folder: Path, rounds: int, only: list[str]) -> None:
    make, count = MODELS[name]
    step, rows = make(), contenders(folder / "timed.trace")
    pairs = interleave(step, count, rounds, {label: rows[label] for label in only or rows})
    sized = (level for level in (*LEVELS, SKETCH) if level in pairs or level == "kernel")
    sizes = {level: trace_size(step, folder, level, 2 * count) for level in sized}
    ops = sizes["kernel"][1]
    plain = statistics.median(plain for found in pairs.values() for _, plain in found)
    print(f"\n{name}: {plain * 1000:.1f} ms and {ops} ops a step, unrecorded")
    print(f"{'':<24}{'median':>7}  {'quartiles':<16}{'mean':>7}", end="")
    print(f"{'added µs an op':>16}{'bytes a digest':>16}")
    for label, found in pairs.items():
        ratios = [theirs / plain for theirs, plain in found]
        low, median, high = statistics.quantiles(ratios, n=4, method="inclusive")
        added = statistics.median(theirs - plain for theirs, plain in found) / ops * 1e6
        size = f"{sizes[label][0]:>16.1f}" if label in sizes else ""
        # The mean also counts what is rare, such as a full garbage collection.
        spread = f"{f'{low:.2f} to {high:.2f}':<16}{statistics.mean(ratios):>6.2f}x"
        print(f"{label:<24}{median:>6.2f}x  {spread}{added:>16.0f}{size}", flush=True)


def trace_size(step: workloads.Step, folder: Path, level: str, steps: int) -> tuple[float, int]:
    """The bytes that further steps add for each tensor's digest in them, and a step's ops."""
    sizes = []
    for length in steps, 2 * steps:
        options = {"level": "layer", "sketch": True} if level == SKETCH else {"level": level}
        with recorder.record(folder / "sized.trace", force=True, **options):
            seconds(step, length)
        trace = open_trace(folder / "sized.trace").ranks[0]
        sizes.append(trace.file.stat().st_size)
    records = trace.read(steps).records
    slots = (slot for record in records for slot in (*record.inputs, *record.outputs))
    digests = steps * sum(slot.role in (Role.TENSOR, Role.HELD) for slot in slots)
    return (sizes[1] - sizes[0]) / digests, sum(record.kind is Kind.OP for record in records)


def resident_megabytes() -> float:
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmRSS:")[2].split()[0]) / 1024


def memory_growth(folder: Path, level: str, steps: int) -> list[float]:
    """What the process holds beyond its unrecorded self, after each tenth of the run."""
    torch.set_num_threads(1)
    step = workloads.one_layer()
    seconds(step, 200)
    unrecorded, growth = resident_megabytes(), []
    with recorder.record(folder / f"long-{level}.trace", level=level, force=True):
        for _ in range(10):
            seconds(step, steps // 10)
            growth.append(resident_megabytes() - unrecorded)
    return growth


def report_memory(folder: Path, steps: int) -> None:
    print("\nrecorder's memory in MB, after each tenth of a run of one layer")
    lengths = dict(zip(LEVELS, (steps, steps // 10, steps // 10), strict=True))
    # Side by side, as nothing here is timed.
    with multiprocessing.get_context("spawn").Pool(2, maxtasksperchild=1) as fresh:
        runs = [fresh.apply_async(memory_growth, (folder, *each)) for each in lengths.items()]
        for (level, length), run in zip(lengths.items(), runs, strict=True):
            print(f"{level:<7}{length:>8,} steps", *(f"{mb:5.1f}" for mb in run.get()), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--only", action="append", default=[], help="a row, such as kernel")
    parser.add_argument("--long-run", type=int, default=100_000, help="steps, for memory")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}")
    if unknown := set(options.only) - set(rows := contenders(Path())):
        parser.error(f"there is no row {min(unknown)!r}; there are {', '.join(map(repr, rows))}")
    if options.rounds < 2 or options.long_run < 100:
        parser.error("--rounds is at least 2, and --long-run at least 100")
    torch.set_num_threads(1)
    is_native = host.digest_memory is not host.numpy_digest
    print(f"torch {torch.__version__}, one thread, digests by {'C' if is_native else 'numpy'}")
    with tempfile.TemporaryDirectory() as folder:
        for part in options.parts or PARTS:
            if part == "checksums":
                checksums.report()
            elif part == "memory":
                report_memory(Path(folder), options.long_run)
            else:
                compare_costs(part, Path(folder), options.rounds, options.only)


if __name__ == "__main__":
    main()
