"""What it costs to digest cut weights a second time, as traces of format version 1 have them.

Run: .venv/bin/torchrun --standalone --nproc-per-node 2 benchmarks/cut_weights.py
"""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import workloads
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import recorder
from recorder.state import unplaced

WARM_STEPS, STEPS = 3, 10
seconds = [0.0]


def timed(function: Callable[..., list]) -> Callable[..., list]:
    def call(*args: object) -> list:
        start = time.thread_time()
        found = list(function(*args))
        seconds[0] += time.thread_time() - start
        return found

    return call


def fsdp1(**settings: bool) -> nn.Module:
    return FullyShardedDataParallel(workloads.GPT(), device_id=torch.device("cpu"), **settings)


MODELS = {
    "FSDP2": lambda: fully_shard(workloads.GPT(), mesh=init_device_mesh("cpu", (2,))),
    "FSDP1": fsdp1,
    "FSDP1, use_orig_params": lambda: fsdp1(use_orig_params=True),
}


def measure(model: nn.Module, path: Path) -> tuple[float, float]:
    """The CPU seconds that a step spends on the second digests, and in all."""
    tokens = workloads.BATCH, workloads.SEQUENCE
    step = workloads.training(
        model,
        lambda: torch.randint(workloads.VOCABULARY, tokens),
        lambda: torch.randint(workloads.VOCABULARY, tokens).flatten(),
    )
    with recorder.record(path, level="step"):
        for count in WARM_STEPS, STEPS:
            seconds[0], start = 0.0, time.process_time()
            for _ in range(count):
                step()
        return seconds[0] / STEPS, (time.process_time() - start) / STEPS


def main() -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    unplaced.cut_weights, unplaced.records = timed(unplaced.cut_weights), timed(unplaced.records)
    for name, make in MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            second, whole = measure(make(), Path(folder, "timed.trace"))
        print(
            f"{name}, rank {dist.get_rank()}: {second * 1000:.2f} ms "
            f"of a recorded step's {whole * 1000:.0f}, or {second / whole:.2%}"
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
