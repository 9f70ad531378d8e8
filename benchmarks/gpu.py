"""Digest bandwidth, and the cost and reach of recording a GPT of 1B parameters in bf16, on one GPU.

`make test-gpu` runs it. Alone: .venv/bin/python benchmarks/gpu.py
"""

import argparse
import contextlib
import json
import statistics
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

import recorder
from recorder.tensors.digest.deferred import batched, collect, defer
from recorder.tensors.digest.launch import uses_triton
from tracetui.job.traces import open_trace
from tracetui.trace.metadata import EndKind

PARTS = "bandwidth", "coverage", "short-step", "long-step"
BANDWIDTH_TARGET, COVERAGE_TARGET = 0.8, 0.95
WARM_STEPS = 2  # a recording's first step also reads the starting state


@dataclass(frozen=True)
class Way:
    """One way to record."""

    options: Mapping[str, object]
    target: float | None  # times an unrecorded step
    steps: int = 10  # timed in each round


SHORT_STEP = {
    # Any 40 steps in a row hold two that are read in full.
    "--every 20": Way({"level": "step", "every": 20}, 1.005, steps=40),
    "step": Way({"level": "step"}, None),
    "layer": Way({"level": "layer"}, 1.15),
    "kernel": Way({"level": "kernel"}, 1.6),
}
LONG_STEP = {name: replace(SHORT_STEP[name], steps=3) for name in ("step", "layer", "kernel")}


@dataclass(frozen=True)
class Size:
    device: str
    layers: int
    width: int
    vocabulary: int
    sequence: int
    tokens: int  # a step
    micro_batch: int  # sequences
    digest_bytes: int
    logs_loss: bool = True  # by `.item()`, after which the device waits for the host


FULL = Size("cuda", 16, 2048, 50_304, 2048, 8192, 4, 1 << 31)
TINY = Size("cpu", 1, 64, 64, 8, 16, 16, 1 << 18)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        heads = self.qkv(self.norm1(hidden)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        hidden = hidden + self.out(mixed.transpose(1, 2).flatten(2))
        return hidden + self.mlp(self.norm2(hidden))


def training_step(size: Size) -> Callable[[], None]:
    with torch.device(size.device):
        model = nn.Sequential(
            nn.Embedding(size.vocabulary, size.width),
            *(Block(size.width) for _ in range(size.layers)),
            nn.LayerNorm(size.width),
            nn.Linear(size.width, size.vocabulary, bias=False),
        ).bfloat16()
        sequences = torch.randint(
            size.vocabulary, (size.tokens // size.sequence, size.sequence + 1)
        )
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    parameters = sum(weight.numel() for weight in model.parameters())
    logging = ", with a loss.item() in each" if size.logs_loss else ""
    print(f"GPT of {parameters:,} parameters, {size.tokens:,} tokens a step{logging}")

    def step() -> None:
        optimizer.zero_grad()
        for tokens in sequences.split(size.micro_batch):
            logits = model(tokens[:, :-1])
            loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
            loss.backward()
        optimizer.step()
        if size.logs_loss:
            loss.item()

    return step


def seconds(work: Callable[[], object], device: str, repeats: int) -> float:
    """Wall time of one call, with the device drained only before and after them all."""
    synchronize = torch.get_device_module(device).synchronize
    for _ in range(WARM_STEPS):
        work()
    synchronize()
    started = time.perf_counter()
    for _ in range(repeats):
        work()
    synchronize()
    return (time.perf_counter() - started) / repeats


def peak_bandwidth() -> float:
    """Bytes a second, from the memory's clock (kHz, two transfers a cycle) and bus (bits)."""
    card = torch.cuda.get_device_properties(torch.cuda.current_device())
    return getattr(card, "memory_clock_rate", 0) * 2e3 * getattr(card, "memory_bus_width", 0) / 8


def report_bandwidth(size: Size) -> None:
    data = torch.randn(size.digest_bytes // 2, dtype=torch.bfloat16, device=size.device)
    pieces = data.chunk(256)

    def many() -> None:
        with batched():
            for piece in pieces:
                defer(piece)

    collect([defer(data)])()
    print(f"digests by {'Triton' if uses_triton(data.device) else 'torch ops'}")
    peak = peak_bandwidth() if data.is_cuda else 0
    if peak:
        print(f"the card's peak is {peak / 1e9:.0f} GB/s; the target is {BANDWIDTH_TARGET:.0%}")
    for name, work in {
        "one tensor": lambda: defer(data),
        "256 in a batch": many,
        "transposed": lambda: defer(data.view(-1, 2048).t()),
        "torch.sum, to compare": data.sum,
    }.items():
        rate = size.digest_bytes / seconds(work, size.device, 10)
        share = f"  {rate / peak:.0%} of peak" if peak else ""
        print(f"  {name:<22} {rate / 1e9:8.2f} GB/s{share}")


def synchronisations(step: Callable[[], None]) -> int:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        step()
        torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(each.message) for each in caught)


@contextlib.contextmanager
def recording(options: Mapping[str, object] | None) -> Iterator[Path]:
    """With no options, nothing is recorded."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "a.trace")
        with recorder.record(path, **options) if options else contextlib.nullcontext():
            yield path
        # A recorder that gave up would look free.
        if options and (ending := open_trace(path).ranks[0].ending).kind is not EndKind.FINISHED:
            raise SystemExit(f"the recording with {options} failed: {ending.detail}")


def report_overhead(size: Size, rounds: int, ways: Mapping[str, Way]) -> None:
    """Each recorded stretch is divided by the mean of the unrecorded ones on either side of it."""
    step = training_step(size)
    for name, way in ways.items():
        with recording(way.options):  # untimed: it builds the digest's kernels
            seconds(step, size.device, 1)
            waits = synchronisations(step) if size.device == "cuda" else "uncounted"
        plain, ratios = [seconds(step, size.device, way.steps)], []
        for _ in range(rounds):
            with recording(way.options):
                recorded = seconds(step, size.device, way.steps)
            plain.append(seconds(step, size.device, way.steps))
            ratios.append(recorded / statistics.mean(plain[-2:]))
        target = f"target {way.target}x" if way.target else "no target"
        print(
            f"  {name:<11} {statistics.median(ratios):.3f}x ({min(ratios):.3f} to "
            f"{max(ratios):.3f}) of {statistics.median(plain) * 1000:.1f} ms, {target}; "
            f"host synchronisations a step, with the script's: {waits}"
        )


def profiled_kernels(step: Callable[[], None]) -> list[tuple[str, float]]:
    """The name and the duration of each kernel that one step launches."""
    with torch.profiler.profile() as profiler:  # which waits for the device as it stops
        step()
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(path := f"{folder}/profile.json")
        events = json.loads(Path(path).read_text(errors="replace"), strict=False)["traceEvents"]
    return [(each["name"], each["dur"]) for each in events if each.get("cat") == "kernel"]


def coverage_lines(profiled: list[tuple[str, float]], recorded: Counter[str]) -> list[str]:
    launched = Counter(name for name, _ in profiled)
    if not launched:
        return ["  not measured: the profiler reported no device kernel"]
    missed = launched - recorded
    lost = sum(length * missed[name] / launched[name] for name, length in profiled)
    covered, total = launched.total() - missed.total(), sum(length for _, length in profiled)
    return [
        f"  {covered:,} of the profiler's {launched.total():,} kernels belong to a recorded op: "
        f"{covered / launched.total():.1%}, target {COVERAGE_TARGET:.0%}; "
        f"{1 - lost / total:.1%} of their time",
        *(f"  missed {count} of {name[:120]}" for name, count in missed.most_common(10)),
    ]


def report_coverage(size: Size) -> None:
    """An unrecorded step's kernels, against those that a recorded step's ops list."""
    step = training_step(size)
    seconds(step, size.device, 1)
    profiled = profiled_kernels(step)
    with tempfile.TemporaryDirectory() as folder:
        with recorder.record(path := Path(folder, "a.trace"), level="kernel"):
            seconds(step, size.device, 2)
        trace = open_trace(path).ranks[0]
        records = trace.read(WARM_STEPS).records
    recorded = Counter(kernel.name for record in records for kernel in record.kernels)
    notes = (f"  note: {each.text}" for each in trace.caveats)
    print(*coverage_lines(profiled, recorded), *notes, sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rehearse", action="store_true", help="a toy size, on the CPU")
    parser.add_argument("--micro-batch", type=int, help="sequences a forward pass; lower to fit")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    size = TINY if args.rehearse else FULL
    size = replace(size, micro_batch=args.micro_batch or size.micro_batch)
    if args.rehearse:
        torch.set_num_threads(1)
        print("rehearsal on the CPU, at a toy size: these figures say nothing about a GPU")
    elif torch.cuda.is_available():
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    else:
        raise SystemExit("this needs a CUDA GPU; --rehearse only shows that the script works")
    long = replace(size, tokens=8 * size.tokens, logs_loss=False)
    reports = {
        "bandwidth": lambda: report_bandwidth(size),
        "coverage": lambda: report_coverage(size),
        "short-step": lambda: report_overhead(size, args.rounds, SHORT_STEP),
        "long-step": lambda: report_overhead(long, args.rounds, LONG_STEP),
    }
    for part in args.only:
        reports[part]()


if __name__ == "__main__":
    main()
