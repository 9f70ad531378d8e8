"""A backward pass on two GPUs has two threads, whose records interleave anew in each run."""

import random

import pytest
from torch import nn

from tests.training import CLOSE_LEVELS, flip, train
from tracetui.comparison.step.events import events_of
from tracetui.comparison.step.judgement import StepDiff
from tracetui.job.traces import open_trace
from tracetui.trace.records import Phase


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.act = nn.Linear(8, 8), nn.Tanh()

    def forward(self, x):
        for _ in range(3):
            x = self.act(self.layer(x))
        return x[:, :4]


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = Tower(), Tower()

    def forward(self, x):
        return self.left(x) + self.right(x)


def on_two_gpus(path, seed):
    """The step's events, as if the right tower's had come from a thread of their own."""
    trace = open_trace(path).ranks[0]
    events = events_of(trace, trace.read(0))
    backward = [at for at, each in enumerate(events) if each.record.phase is Phase.BACKWARD]
    sides = {at: (events[at].record.module or "").partition(".")[0] for at in backward}
    places = [at for at in backward if sides[at] in ("left", "right")]
    threads = {side: [events[at] for at in places if sides[at] == side] for side in sides.values()}
    turns = random.Random(seed).sample([sides[at] for at in places], len(places))
    for at, side in zip(places, turns, strict=True):
        events[at] = threads[side].pop(0)
        for value in events[at].values:
            value.slot = value.slot._replace(device=f"cuda:{int(side == 'right')}")
    return events


@pytest.mark.parametrize("level", CLOSE_LEVELS)
def test_any_interleaving_gives_the_same_answer(recorded, level):
    def faulty(_):
        def disturb(module, arguments, result):
            if next(calls) == 1:
                result.register_hook(lambda gradient: flip(gradient, bit=20))

        model, calls = Towers(), iter(range(3))
        model.left.layer.register_forward_hook(disturb)
        train(model, steps=1)

    a = recorded(lambda _: train(Towers(), steps=1), level)
    b = recorded(faulty, level, "b")
    depth, origins = open_trace(a).ranks[0].read(0).level, set()
    for seed in range(8):
        same = StepDiff(0, depth, on_two_gpus(a, seed), on_two_gpus(a, ~seed * 9), whole=True)
        assert same.first is None and all(pair.is_shared for pair in same.pairs)
        first = StepDiff(0, depth, on_two_gpus(a, seed), on_two_gpus(b, seed + 9), whole=True).first
        origins.add((first.kind, first.pair.record))
    assert len(origins) == 1
    assert origins.pop()[1].module.startswith("left.")
