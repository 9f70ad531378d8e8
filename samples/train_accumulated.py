"""Train a tiny language model on rows of unequal length, in one batch or in microbatches.

With --microbatches it has a common bug: the mean of their mean losses is not the batch's mean.
"""

import argparse

import torch
from torch import nn
from torch.nn import functional as F

VOCABULARY, WIDTH, LENGTH, BATCH, STEPS = 64, 32, 16, 8, 20
PADDING = -100  # the label that the loss leaves out


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens)))


def batch():
    """Rows that count upwards, padded after 8 to 16 labels."""
    text = (torch.randint(VOCABULARY, (BATCH, 1)) + torch.arange(LENGTH + 1)) % VOCABULARY
    lengths = torch.randint(LENGTH // 2, LENGTH + 1, (BATCH, 1))
    return text[:, :-1], text[:, 1:].masked_fill(torch.arange(LENGTH) >= lengths, PADDING)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--microbatches", type=int, default=1)
    parser.add_argument("--fixed", action="store_true", help="weigh each by its number of labels")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)

    model, parts = LanguageModel(), args.microbatches
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(STEPS):
        tokens, labels = batch()
        optimizer.zero_grad()
        total = 0.0
        for x, y in zip(tokens.chunk(parts), labels.chunk(parts), strict=True):
            share = (y != PADDING).sum() / (labels != PADDING).sum() if args.fixed else 1 / parts
            loss = F.cross_entropy(model(x).flatten(0, 1), y.flatten()) * share
            loss.backward()
            total += loss.item()
        optimizer.step()
    print(f"loss {total:.2f}")


if __name__ == "__main__":
    main()
