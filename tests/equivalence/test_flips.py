"""Choices that rounding tips the other way are no bugs, and bugs beside them still are."""

from functools import partial

import pytest
import torch
from torch import nn


def outcome(summary):
    codes = [each["code"] for each in summary["problem_details"]]
    return codes[0] if summary["verdict"] == "inconclusive" else summary["verdict"]


class Experts(nn.Module):
    """Its router is no module, so noise does not tip it."""

    def __init__(self, nudge, rerouted, capacity):
        super().__init__()
        self.router = nn.Parameter(torch.randn(16, 3))
        self.each = nn.ModuleList(nn.Linear(16, 16) for _ in range(3))
        self.nudge, self.rerouted, self.capacity = nudge, rerouted, capacity

    def forward(self, x):
        scores = (x @ self.router).detach()
        scores[: self.rerouted] = torch.tensor([0.0, self.nudge, -1.0])
        y = torch.zeros_like(x)
        for number, expert in enumerate(self.each):
            rows = (scores.argmax(-1) == number).nonzero()[:, 0]
            rows = rows[: self.capacity if number == 0 else None]
            y[rows] = expert(x[rows])
        return y


def routed(nudge, rerouted=1, capacity=None):
    torch.manual_seed(0)
    model = Experts(nudge, rerouted, capacity)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model(torch.randn(96, 16)).square().mean().backward()
    optimizer.step()


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        (partial(routed, -1e-9), partial(routed, 1e-9), "rounding-flip"),
        (partial(routed, -1.0, 7), partial(routed, 1.0, 7), "diverged"),
        (partial(routed, -1e-9), partial(routed, -1e-9, capacity=-1), "diverged"),
    ],
    ids=["one token rerouted", "many rerouted", "one dropped"],
)
def test_a_router_may_send_one_token_elsewhere(bench, a, b, expected):
    assert outcome(bench.compare(a, b)) == expected


class Tie(nn.Module):
    """Two pixels, one above the other, are a hair apart. It works in place, so it gets no noise."""

    def __init__(self, nudge):
        super().__init__()
        self.nudge = nudge

    def forward(self, x):
        x.data[0, 0, :2, :2] = torch.tensor([[5.0, 0.0], [5.0 + self.nudge, 0.0]])
        return x


def pooled(nudge, error=0.0):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 3, padding=1), Tie(nudge), nn.MaxPool2d(2), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(64, 8))
    model[0].weight.register_hook(lambda gradient: gradient + error * gradient.flip(-1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model(torch.randn(16, 3, 8, 8)).square().mean().backward()
    optimizer.step()


@pytest.mark.parametrize(
    ("b", "expected"),
    [(partial(pooled, 5e-7), "rounding-flip"), (partial(pooled, -5e-7, 0.02), "diverged")],
    ids=["another maximum", "a wrong gradient"],
)
def test_a_maximum_may_move_within_its_column(bench, b, expected):
    assert outcome(bench.compare(partial(pooled, -5e-7), b)) == expected


def deep_relu(parts, last_factor=1.0):
    """In bfloat16 so many units flip that the floor passes 10% after the first step."""
    torch.manual_seed(0)
    model = nn.Sequential(*(each for _ in range(6) for each in (nn.ReLU(), nn.Linear(64, 64))))
    for layer in model[1::2]:
        nn.init.kaiming_normal_(layer.weight)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for factor in 1.0, 1.0, last_factor:
        optimizer.zero_grad()
        inputs, labels = torch.randn(128, 64), torch.randint(64, (128,))
        for x, y in zip(inputs.chunk(parts), labels.chunk(parts), strict=True):
            with torch.autocast("cpu", torch.bfloat16):
                (nn.functional.cross_entropy(model(x), y) * factor / parts).backward()
        optimizer.step()


@pytest.mark.slow
def test_a_floor_that_has_grown_lets_no_more_pass_than_the_largest_one(bench):
    whole = partial(deep_relu, 1)
    assert outcome(bench.compare(whole, partial(deep_relu, 2))) == "equivalent"
    assert outcome(bench.compare(whole, partial(deep_relu, 2, 1.7))) == "floor-too-large"
