"""Step time under each level, as a ratio to unrecorded steps of the same process.

Run: .venv/bin/python benchmarks/overhead.py
"""

import argparse
import contextlib
import statistics
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import recorder

LAYERS, WIDTH, SEQUENCE, BATCH, VOCABULARY = 4, 256, 128, 8, 1024
LEVELS = ("step", "layer", "kernel")
WARM_STEPS = 2  # a recording's first step also reads the starting state


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                WIDTH, 4, 4 * WIDTH, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(LAYERS)
        )
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.mask = nn.Transformer.generate_square_subsequent_mask(SEQUENCE)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.embed(tokens)
        for block in self.blocks:
            hidden = block(hidden, self.mask, is_causal=True)
        return self.head(hidden)


def seconds_a_step(model: GPT, optimizer: torch.optim.Optimizer, steps: int) -> float:
    """CPU time of the whole process, so the writer's thread counts."""
    tokens = torch.randint(VOCABULARY, (BATCH, SEQUENCE + 1))
    times = []
    for _ in range(WARM_STEPS + steps):
        started = time.process_time()
        optimizer.zero_grad()
        logits = model(tokens[:, :-1])
        nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()).backward()
        optimizer.step()
        times.append(time.process_time() - started)
    return statistics.median(times[WARM_STEPS:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--steps", type=int, default=3, help="timed steps a level and round")
    args = parser.parse_args()
    torch.set_num_threads(1)
    model = GPT()
    optimizer = torch.optim.AdamW(model.parameters())

    times: dict[str | None, list[float]] = {level: [] for level in (None, *LEVELS)}
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(args.rounds):
            for level in times:
                recording = (
                    recorder.record(Path(folder, "a.trace"), level=level, force=True)
                    if level
                    else contextlib.nullcontext()
                )
                with recording:
                    times[level].append(seconds_a_step(model, optimizer, args.steps))

    print(f"unrecorded  {statistics.median(times[None]) * 1000:.0f} ms a step")
    for level in LEVELS:
        ratios = [ours / plain for ours, plain in zip(times[level], times[None], strict=True)]
        print(
            f"{level:<11} {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        )


if __name__ == "__main__":
    main()
