"""The data of the trainers' runs: 24 rows for each rank, so 6 batches an epoch."""

import os

import torch
from torch.utils.data import IterableDataset

BATCH = 4


def rows(count=24):
    count *= int(os.environ.get("WORLD_SIZE", "1"))
    source = torch.Generator().manual_seed(count)
    tokens = torch.randint(32, (count, 6), generator=source)
    return [{"input_ids": row, "labels": row} for row in tokens]


class Stream(IterableDataset):
    """Without a length, so that a trainer has to look ahead for the end."""

    def __iter__(self):
        return iter(rows())


class Net(torch.nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.embed = torch.nn.Embedding(32, 8)
        self.drop = torch.nn.Dropout(dropout)
        self.head = torch.nn.Linear(8, 32)

    def forward(self, input_ids, labels):
        logits = self.head(self.drop(self.embed(input_ids)))
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
