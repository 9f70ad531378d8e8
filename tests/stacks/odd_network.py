"""The model and the data of the DeepSpeed runs, which a plain loop can train too."""

from collections import OrderedDict

import torch
from torch import nn

CLIPPING = 0.5


def network():
    """Its sizes are odd, so that partitions end inside rows, and in padding."""
    layers = OrderedDict(fc1=nn.Linear(7, 9), norm=nn.LayerNorm(9), act=nn.Tanh())
    return nn.Sequential(OrderedDict(**layers, fc2=nn.Linear(9, 11), head=nn.Linear(11, 1)))


def adamw(model):
    groups = [[p for n, p in model.named_parameters() if k in n] for k in ("weight", "bias")]
    return torch.optim.AdamW(
        [{"params": groups[0]}, {"params": groups[1], "weight_decay": 0}], 0.01
    )


def microbatch(step, part, rank):
    return torch.randn(4, 7, generator=torch.Generator().manual_seed(100 * step + 10 * part + rank))


def loss_of(model, inputs):
    return (model(inputs) - inputs[:, :1]).square().mean()
