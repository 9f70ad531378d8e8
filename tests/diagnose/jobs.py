"""Pieces of training scripts for the faults in these tests."""

import inspect
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.training import CLOSE_LEVELS, batches, mlp, update

LEVELS = [pytest.param("step", marks=pytest.mark.slow), *CLOSE_LEVELS]
EXERCISED_RULES = set()


def wins(rule):
    """Mark a test in which this rule must rank first. Every rule needs one."""
    EXERCISED_RULES.add(rule)
    return pytest.mark.wins(rule)


class Layer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def line(text):
    """The calling test's first line that holds this text, as a cause names it."""
    code = sys._getframe(1).f_code
    lines, start = inspect.getsourcelines(code)
    number = next(at for at, each in enumerate(lines, start) if text in each)
    return f"{Path(code.co_filename).name}:{number}"


def loader(**options):
    source = torch.Generator().manual_seed(1)
    rows = torch.randn(24, 8, generator=source), torch.randn(24, 4, generator=source)
    return DataLoader(TensorDataset(*rows), **{"batch_size": 4, **options})


def fit(model, data, optimizer=None, after_step=lambda step: None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for step, batch in enumerate(data):
        update(model, optimizer, batch)
        after_step(step)


def job(model=None, **parts):
    model = mlp() if model is None else model
    return SimpleNamespace(model=model, optimizer=torch.optim.Adam(model.parameters()), **parts)


def plain_step(job, number):
    update(job.model, job.optimizer, batches()[number])


def loading(*names):
    def restore(job, saved):
        for name in names:
            if name == "rng":
                torch.set_rng_state(saved[name])
            else:
                getattr(job, name).load_state_dict(saved[name])

    return restore


weights_and_optimizer = loading("model", "optimizer")


class Lookup(nn.Module):
    """Its backward pass is `index_put`, which races from 32,768 elements on."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(8, 16))

    def forward(self, rows):
        return self.table[rows]


def looking_up(rows=2048, threads=2, steps=2, before_backward=lambda step: None):
    torch.set_num_threads(threads)
    model = nn.ModuleDict({"lookup": Lookup()})
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    for step in range(steps):
        loss = (model.lookup(torch.randint(8, (rows,))) * torch.randn(rows, 1)).sum()
        before_backward(step)
        loss.backward()
        optimizer.step()
    return model.lookup.table.grad
