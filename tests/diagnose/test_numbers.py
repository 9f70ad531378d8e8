"""A Python number that differs: a constant, a schedule, a draw or a clock."""

import itertools
import math
import random

import numpy as np
import pytest
import torch
from torch import nn

from tests.diagnose.jobs import Layer, job, plain_step, weights_and_optimizer, wins
from tests.training import batches, mlp, train
from tracetui.diagnose.rules.python_values import is_schedule


def scaling(numbers, steps=6, use=torch.mul):
    numbers = iter(numbers)
    train(mlp(mid=Layer(lambda x: use(x, next(numbers)))), steps)


def draws(seed):
    """A seed that is no whole number is not recorded, so the values alone must tell."""
    return iter(random.Random(float(seed)).random, None)


def clock(seed):
    """It only rises, by step times within 2% of each other."""
    return itertools.accumulate(0.1 + 0.002 * each for each in draws(seed))


def named(cause):
    return cause.kind, cause.confidence


@pytest.mark.parametrize(
    ("source", "use"),
    [
        (draws, torch.mul),
        (clock, torch.mul),
        (draws, lambda x, number: x * torch.tensor(number)),
        (draws, lambda x, number: nn.functional.dropout(x, number / 2)),
        (draws, lambda x, number: x.roll(int(number * 16), 1)),
    ],
    ids=["a scale", "a clock", "a tensor of one number", "an option", "a shift"],
)
def test_a_number_that_is_new_in_each_step_is_a_guess(cause_of, source, use):
    cause = cause_of(lambda is_b: scaling(source(int(is_b)), use=use))
    assert named(cause) == ("rng", "likely")
    assert "a generator object or a clock" in cause.evidence


@wins("drawn-number")
def test_a_drawn_loss_weight(cause_of):
    def script(is_b):
        own, model = np.random.default_rng([int(is_b)]), mlp()
        optimizer = torch.optim.SGD(model.parameters())
        for inputs, _ in batches(4):
            (model(inputs).sum() * float(own.uniform())).backward()
            optimizer.step()

    assert named(cause_of(script)) == ("rng", "likely")


def test_a_drawn_argument_of_a_module(cause_of):
    class Scale(nn.Linear):
        def forward(self, x, by):
            return super().forward(x) * by

    def script(is_b):
        model = Scale(8, 4)
        optimizer = torch.optim.SGD(model.parameters())
        for (inputs, _), by in zip(batches(), draws(int(is_b)), strict=False):
            model(inputs, by).sum().backward()
            optimizer.step()

    assert named(cause_of(script, "layer")) == ("rng", "likely")


def test_a_seeded_generator_object_that_one_run_drew_more_from(cause_of):
    def script(is_b):
        scaling(number for at, number in enumerate(draws(0)) if not (is_b and at == 2))

    cause = cause_of(script)
    assert named(cause) == ("rng", "likely")
    assert "was equal before step 2" in cause.evidence


def test_a_generator_object_that_a_resume_lost(cause_of_resume):
    seeds = itertools.count()
    shared = list(itertools.islice(draws(9), 3))

    def build():
        at, own = [0], draws(next(seeds))
        return job(mlp(mid=Layer(lambda x: x * (shared[at[0]] if at[0] < 3 else next(own)))), at=at)

    def step(job, number):
        job.at[0] = number
        plain_step(job, number)

    cause = cause_of_resume(build, step, weights_and_optimizer)
    assert named(cause) == ("state", "likely")
    assert "generator" in cause.fix


@pytest.mark.parametrize(
    "number",
    [
        lambda step, is_b: 1 / math.sqrt(24 + is_b),
        lambda step, is_b: 0.3 if is_b and step >= 2 else 0.1,
        lambda step, is_b: min(1, step / (7 if is_b else 3)),
        lambda step, is_b: 1 + math.cos(math.pi * step / (6 + is_b)),
        lambda step, is_b: random.Random(step).uniform(1, 2 + is_b),
        lambda step, is_b: random.Random(step).random() if is_b else 1.0,
    ],
    ids=["a constant", "a switch", "a warm-up", "a cosine", "another range", "jitter in one run"],
)
def test_a_constant_or_a_schedule_is_a_setting(cause_of, number):
    cause = cause_of(lambda is_b: scaling(number(step, is_b) for step in range(6)))
    assert named(cause) == ("config", "shown")


def test_constants_of_one_line_are_told_apart(cause_of):
    def script(is_b):
        train(mlp(mid=Layer(lambda x: sum(x * by for by in (0.7, 3**-0.5 + is_b, 0.2)))))

    assert named(cause_of(script)) == ("config", "shown")


def test_a_number_computed_from_a_tensor_is_not_called_a_draw(cause_of):
    def script(is_b):
        train(mlp(mid=Layer(lambda x: x * ((1 + is_b) / x.norm().item()))))

    assert named(cause_of(script)) == ("config", "likely")


def test_one_step_cannot_tell_a_constant_from_a_draw(cause_of):
    cause = cause_of(lambda is_b: scaling(draws(int(is_b)), steps=1))
    assert named(cause) == ("config", "likely")
    assert "generator object" in cause.evidence
    assert named(cause_of(lambda is_b: scaling([0.5 + is_b], steps=1))) == ("config", "shown")


@pytest.mark.parametrize("steps", [6, 16, 31])
@pytest.mark.parametrize("rounded", [float, np.float32])
def test_schedules_are_told_from_draws_and_clocks(steps, rounded):
    def passes(numbers):
        return is_schedule([float(rounded(each)) for each in itertools.islice(numbers, steps)])

    schedules = [
        lambda t: 1 - 0.99999**t,
        lambda t: (t + 1) ** -0.5,
        lambda t: min((t + 1) / 3, (3 / (t + 1)) ** 0.5),
        lambda t: math.exp(-5 * (1 - t / 40) ** 2),
        lambda t: math.tanh(t / 5),
        lambda t: math.sin(t),
        lambda t: t % 4 / 3,
        lambda t: t % 2,
        lambda t: 0.1 ** (t // 2),
    ]
    assert [at for at, each in enumerate(schedules) if not passes(map(each, range(steps)))] == []
    for source in draws, clock:
        pairs = (passes(source(seed)) and passes(source(-1.5 - seed)) for seed in range(100))
        assert sum(pairs) <= 3
