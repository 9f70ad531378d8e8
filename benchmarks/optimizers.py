"""The CPU time of recording with one optimizer for each parameter, at two sizes of the job.

Run: .venv/bin/python benchmarks/optimizers.py
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import recorder

STEPS = 3


def train(parameters: int, *, in_hooks: bool) -> None:
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(parameters // 2)))
    optimizers = {each: torch.optim.Adam([each]) for each in model.parameters()}

    def update(parameter: torch.Tensor) -> None:
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for parameter in optimizers if in_hooks else ():
        parameter.register_post_accumulate_grad_hook(update)
    for _ in range(STEPS):
        model(torch.ones(4)).sum().backward()
        for parameter in () if in_hooks else optimizers:
            update(parameter)


def seconds(parameters: int, level: str, *, in_hooks: bool) -> float:
    with tempfile.TemporaryDirectory() as folder:
        start = time.process_time()
        with recorder.record(Path(folder) / "a.trace", level=level):
            train(parameters, in_hooks=in_hooks)
        return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parameters", type=int, default=200, help="of the smaller job")
    parser.add_argument("--level", default="layer")
    parser.add_argument("--rounds", type=int, default=3, help="the best counts")
    options = parser.parse_args()
    torch.set_num_threads(1)
    seconds(2, options.level, in_hooks=False)  # the first optimizer imports Dynamo
    for name, in_hooks in ("after backward", False), ("in gradient hooks", True):
        small, large = (
            min(seconds(size, options.level, in_hooks=in_hooks) for _ in range(options.rounds))
            for size in (options.parameters, 10 * options.parameters)
        )
        print(f"{name}: {small:.2f} s, ten times the job {large:.2f} s, {large / small:.1f}x")


if __name__ == "__main__":
    main()
