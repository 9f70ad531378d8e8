"""Small real training runs, recorded in this process."""

import contextlib
import ctypes
import platform
from collections import OrderedDict

import torch
from torch import nn

from tracetui.job.traces import open_trace
from tracetui.report.comparison import Comparison
from tracetui.trace.records import Kind

LEVELS = ["step", "layer", "kernel"]
CLOSE_LEVELS = ["layer", "kernel"]
M_PERTURB = -6


def mlp(**extra):
    """fc1, act, then any extra layers, then fc2."""
    layers = OrderedDict(fc1=nn.Linear(8, 16), act=nn.Tanh(), **extra, fc2=nn.Linear(16, 4))
    return nn.Sequential(layers)


def batches(steps=6):
    source = torch.Generator().manual_seed(1)
    inputs = torch.randn(steps, 5, 8, generator=source)
    return list(zip(inputs, torch.randn(steps, 5, 4, generator=source), strict=True))


def update(model, optimizer, batch):
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(batch[0]), batch[1])
    loss.backward()
    optimizer.step()
    return loss


def train(model=None, steps=6, before_step=lambda step: None):
    model = mlp() if model is None else model
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for step, batch in enumerate(batches(steps)):
        before_step(step)
        update(model, optimizer, batch)
    return model


def flip(tensor, bit=12, where="argmax"):
    """Change one bit as failing memory would: with no torch op."""
    memory = tensor.detach().numpy()
    memory.view("uint32").flat[getattr(memory, where)()] ^= 1 << bit


def summary_of(*paths, **options):
    return Comparison(*map(open_trace, paths), **options).summary


def place(finding):
    return finding.step, finding.phase and finding.phase.value, finding.module


def steps_in(path):
    trace = open_trace(path).ranks[0]
    return [trace.read(number) for number in trace.index["step"].tolist()]


def records_in(step, kind: Kind):
    return [record for record in step.records if record.kind is kind]


def evaluate(model):
    with torch.no_grad():
        model(torch.ones(8))


@contextlib.contextmanager
def poisoned(byte):
    if platform.libc_ver()[0] != "glibc":
        import pytest  # not above: training scripts import this file too

        pytest.skip("only glibc poisons the memory that it hands out")
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(M_PERTURB, byte)
    try:
        yield
    finally:
        mallopt(M_PERTURB, 0)
