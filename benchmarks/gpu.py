"""Digest bandwidth, and the cost of recording a GPT of 1B parameters in bf16, on one GPU.

Run: .venv/bin/python benchmarks/gpu.py (with --tiny-cpu it only shows that the script works)
"""

import argparse
import contextlib
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

import recorder
from recorder.tensors.digest.deferred import batched, collect, defer, defer_on_host
from recorder.tensors.digest.launch import uses_triton
from tracetui.job.traces import open_trace
from tracetui.trace.metadata import EndKind

TARGETS = {"step": 0.01, "layer": 0.15}
BANDWIDTH_TARGET = 0.8
WARM_STEPS = 2  # a recording's first step also reads the starting state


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


FULL = Size("cuda", 16, 2048, 50_304, 2048, 65_536, 4, 1 << 31)
TINY = Size("cpu", 1, 64, 64, 8, 32, 2, 1 << 18)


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
    print(f"GPT of {parameters:,} parameters, {size.tokens:,} tokens a step")

    def step() -> None:
        optimizer.zero_grad()
        for tokens in sequences.split(size.micro_batch):
            logits = model(tokens[:, :-1])
            nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()).backward()
        optimizer.step()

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


def report_overhead(size: Size, rounds: int, steps: int) -> None:
    step = training_step(size)
    times: dict[str, list[float]] = {level: [] for level in ("unrecorded", *TARGETS)}
    waits = dict.fromkeys(times, "")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "a.trace")
        for _ in range(rounds):
            for level in times:
                with contextlib.ExitStack() as recording:
                    if level in TARGETS:
                        recording.enter_context(recorder.record(path, level=level, force=True))
                    times[level].append(seconds(step, size.device, steps))
                    if size.device == "cuda":
                        waits[level] = f", {synchronisations(step)} host synchronisations"
                # A recorder that gave up would look free.
                if level in TARGETS:
                    ending = open_trace(path).ranks[0].ending
                    if ending.kind is not EndKind.FINISHED:
                        raise SystemExit(f"the {level} recording failed: {ending.detail}")

    plain = times["unrecorded"]
    print(f"  unrecorded {statistics.median(plain) * 1000:.0f} ms a step{waits['unrecorded']}")
    for level, target in TARGETS.items():
        extra = [ours / base - 1 for ours, base in zip(times[level], plain, strict=True)]
        print(
            f"  {level:<10} {statistics.median(extra):+.1%} ({min(extra):+.1%} to "
            f"{max(extra):+.1%}), target {target:.0%}{waits[level]}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny-cpu", action="store_true", help="a toy size, on the CPU")
    parser.add_argument("--micro-batch", type=int, help="sequences a forward pass; lower to fit")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=4, help="timed steps a level and round")
    args = parser.parse_args()
    size = TINY if args.tiny_cpu else FULL
    size = replace(size, micro_batch=args.micro_batch or size.micro_batch)
    if args.tiny_cpu:
        torch.set_num_threads(1)
        defer_on_host(True)
        print("CPU, toy size: these figures say nothing about a GPU")
    elif torch.cuda.is_available():
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    else:
        print("skipped: needs a CUDA GPU")
        return
    report_bandwidth(size)
    report_overhead(size, args.rounds, args.steps)


if __name__ == "__main__":
    main()
