"""What recording costs, beside unrecorded steps and PyTorch's DebugMode in the same process.

Run: .venv/bin/python benchmarks/overhead.py [gpt cnn tiny checksums memory]
"""

import argparse
import contextlib
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import checksums
import torch
import workloads
from torch.utils._debug_mode import DebugMode

import recorder
from recorder.digest import host
from tracetui.store.records import Kind
from tracetui.store.trace import open_trace

# Each model, and how many steps are timed together.
MODELS = {"gpt": (workloads.gpt, 2), "cnn": (workloads.cnn, 3), "tiny": (workloads.tiny, 100)}
PARTS = (*MODELS, "checksums", "memory")
LEVELS = ("step", "layer", "kernel")
WARM_STEPS = 3  # a recording's first steps also read the starting state and write the layouts

Contender = Callable[[workloads.Step], contextlib.AbstractContextManager[workloads.Step]]


def recording(path: Path, *, numpy: bool = False, **options: object) -> Contender:
    @contextlib.contextmanager
    def record(step: workloads.Step) -> Iterator[workloads.Step]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(recorder.record(path, force=True, **options))
            for name, module in list(sys.modules.items()) if numpy else ():
                if name.startswith("recorder.") and "digest_memory" in vars(module):
                    stack.enter_context(
                        mock.patch.object(module, "digest_memory", host.numpy_digest)
                    )
            for _ in range(WARM_STEPS):
                step()
            yield step

    return record


def debugging(checksum: str, *, inputs: bool) -> Contender:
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


def compare_costs(name: str, folder: Path, rounds: int, only: list[str]) -> None:
    make, count = MODELS[name]
    path, step = folder / "timed.trace", make()
    contenders = {
        **{level: recording(path, level=level) for level in LEVELS},
        "outside --steps": recording(path, level="kernel", steps="1000000:"),
        **{f"{level}, numpy": recording(path, level=level, numpy=True) for level in LEVELS},
        "DebugMode, outputs": debugging("norm", inputs=False),
        "DebugMode": debugging("norm", inputs=True),
        "DebugMode, hash_tensor": debugging("hash_tensor", inputs=True),
    }
    pairs: dict[str, list[tuple[float, float]]] = {each: [] for each in only or contenders}
    seconds(step, WARM_STEPS)
    before = seconds(step, count)
    for _ in range(rounds):
        for label, found in pairs.items():
            with contenders[label](step) as watched:
                theirs = seconds(watched, count)
            after = seconds(step, count)
            found.append((theirs, (before + after) / 2))
            before = after

    sizes = {level: trace_size(step, folder, level, 10 * count) for level in LEVELS}
    ops = sizes["kernel"][1]
    plain = statistics.median(plain for found in pairs.values() for _, plain in found)
    print(f"\n{name}: {plain * 1000:.1f} ms and {ops} ops a step, unrecorded")
    print(f"{'':<24}{'median':>7}  {'quartiles':<14}{'added µs an op':>15}{'bytes a digest':>16}")
    for label, found in pairs.items():
        low, median, high = statistics.quantiles([theirs / plain for theirs, plain in found], n=4)
        added = statistics.median(theirs - plain for theirs, plain in found) / ops * 1e6
        size = f"{sizes[label][0]:>16.1f}" if label in sizes else ""
        print(
            f"{label:<24}{median:>6.2f}x  {low:.2f} to {high:<6.2f}{added:>15.0f}{size}", flush=True
        )


def trace_size(step: workloads.Step, folder: Path, level: str, steps: int) -> tuple[float, int]:
    """Bytes of the whole file for each tensor's digest in it, and the ops of its last step."""
    with recorder.record(folder / "sized.trace", level=level, force=True):
        seconds(step, steps)
    trace = open_trace(folder / "sized.trace").ranks[0]
    read = [trace.read(number) for number in range(steps)]
    slots = (s for each in read for r in each.records for s in (*r.inputs, *r.outputs))
    digests = sum(slot.role.value in ("tensor", "held") for slot in slots)
    ops = sum(record.kind is Kind.OP for record in read[-1].records)
    return trace.file.stat().st_size / digests, ops


def resident_megabytes() -> float:
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmRSS:")[2].split()[0]) / 1024


def memory_growth(folder: Path, level: str, steps: int) -> list[float]:
    """What the process holds beyond its unrecorded self, after each tenth of the run."""
    torch.set_num_threads(1)
    step = workloads.tiny()
    seconds(step, 200)
    unrecorded, growth = resident_megabytes(), []
    with recorder.record(folder / "long.trace", level=level, force=True):
        for _ in range(10):
            seconds(step, steps // 10)
            growth.append(resident_megabytes() - unrecorded)
    return growth


def report_memory(folder: Path, steps: int) -> None:
    print("\nrecorder's memory in MB, after each tenth of a run of the tiny model")
    for level, length in zip(LEVELS, (steps, steps // 10, steps // 10), strict=True):
        with multiprocessing.get_context("spawn").Pool(1) as fresh:
            growth = fresh.apply(memory_growth, (folder, level, length))
        print(f"{level:<7}{length:>8,} steps", *(f"{each:5.1f}" for each in growth), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", action="append", default=[], help="a row, such as kernel")
    parser.add_argument("--long-run", type=int, default=100_000, help="steps, for memory")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}")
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
