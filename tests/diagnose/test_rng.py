"""A generator that was never seeded, not restored, or drawn on, and by which line."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.diagnose.jobs import (
    LEVELS,
    Layer,
    fit,
    job,
    line,
    loader,
    loading,
    plain_step,
    weights_and_optimizer,
    wins,
)
from tests.training import CLOSE_LEVELS, batches, mlp, summary_of, train
from tracetui.store.reading.reader import RankTrace
from tracetui.trace.errors import DamagedStep


def dropping():
    return mlp(drop=nn.Dropout())


@wins("random-op")
def test_a_logging_draw_is_named_by_its_line(cause_of):
    def script(is_b):
        fit(dropping(), batches(), after_step=lambda n: is_b and n == 2 and torch.randint(9, ()))

    cause = cause_of(script)
    assert (cause.kind, cause.confidence) == ("rng", "shown")
    assert "only B drew from it, in aten.randint" in cause.evidence
    assert line("torch.randint") in cause.evidence


def damage(monkeypatch, damaged):
    def read(trace, step, sound=RankTrace.read):
        if step == damaged:
            raise DamagedStep(f"step {step} is damaged")
        return sound(trace, step)

    monkeypatch.setattr(RankTrace, "read", read)


def test_a_generator_that_was_never_seen_equal_gives_only_a_guess(cause_of, monkeypatch):
    def script(is_b):
        late = Layer(lambda x: x + torch.rand(16) if len(done) == 3 else x)
        model, done = mlp(late=late), []
        torch.manual_seed(is_b)
        fit(model, batches(), after_step=done.append)

    damage(monkeypatch, 0)
    cause = cause_of(script)
    assert (cause.kind, cause.confidence) == ("rng", "likely")


@pytest.mark.parametrize("damaged", [None, 27, 4, 0])
def test_a_draw_is_found_many_steps_before_it_matters(recorded_once, monkeypatch, damaged):
    def script(is_b):
        late = Layer(lambda x: x + torch.rand(16) if len(done) == 28 else x)
        done = []

        def after_step(step):
            done.append(step)
            if not is_b and step == 2:
                torch.randn(3)

        fit(mlp(late=late), batches(30), after_step=after_step)

    traces = recorded_once(script)
    damage(monkeypatch, damaged)
    cause = summary_of(*traces).cause
    assert "only A drew from it, in aten.randn" in cause.evidence
    assert line("torch.randn") in cause.evidence


@pytest.mark.parametrize("level", LEVELS)
def test_a_validation_loader_takes_a_seed(cause_of, level):
    def script(is_b):
        def validate(step):
            if is_b and step == 2:
                list(loader())

        fit(dropping(), loader(), after_step=validate)

    cause = cause_of(script, level)
    assert (cause.kind, cause.confidence) == ("rng", "shown" if level == "kernel" else "likely")
    assert line("list(loader") in cause.evidence
    assert "DataLoader(dataset, generator=" in cause.snippet


@pytest.mark.parametrize("level", [pytest.param("layer", marks=wins("random-module")), "kernel"])
def test_dropout_in_an_extra_pass(cause_of, level):
    def script(is_b):
        model = dropping()

        def peek(step):
            if is_b and step == 2:
                with torch.no_grad():
                    model(batches()[0][0])

        fit(model, batches(), after_step=peek)

    cause = cause_of(script, level)
    assert (cause.kind, cause.confidence) == ("rng", "shown")
    assert "only B drew" in cause.evidence
    assert line("model(batches") in cause.evidence


def test_seeding_again_is_not_called_a_draw(cause_of):
    def script(is_b):
        fit(dropping(), batches(), after_step=lambda n: is_b and n == 2 and torch.manual_seed(5))

    cause = cause_of(script)
    assert (cause.kind, cause.confidence) == ("rng", "likely")
    assert "seeded or set it" in cause.evidence


@pytest.mark.parametrize("level", LEVELS)
def test_a_generator_that_was_not_restored(cause_of_resume, level):
    cause = cause_of_resume(lambda: job(dropping()), plain_step, weights_and_optimizer, level=level)
    assert cause.kind == "rng"
    assert "not restored: B starts from the state that A had at step 0" in cause.evidence
    assert "recorder.set_rng_state" in cause.snippet


def test_a_draw_after_the_restore(cause_of_resume):
    def restore(job, saved):
        loading("model", "optimizer", "rng")(job, saved)
        iter(loader())

    cause = cause_of_resume(lambda: job(dropping()), plain_step, restore)
    assert (cause.kind, cause.confidence) == ("rng", "shown")
    assert "B restored it, and then drew" in cause.evidence
    assert line("iter(loader") in cause.evidence


@wins("initial-state")
def test_a_run_that_was_never_seeded(cause_of):
    def script(_):
        torch.seed()
        train()

    cause = cause_of(script, "step")
    assert cause.kind == "init"
    assert "never seeded in A or B" in cause.evidence


def test_a_layer_built_on_one_side_is_named_by_its_line(cause_of):
    def script(is_b):
        first = nn.Linear(8, 8)
        if is_b:
            nn.Linear(8, 2)
        train(nn.Sequential(first, nn.Linear(8, 4)))

    cause = cause_of(script)
    assert cause.kind == "init"
    assert "only B drew" in cause.evidence
    assert line("nn.Linear(8, 2)") in cause.evidence


def test_a_generator_object_with_another_seed(cause_of):
    def script(is_b):
        own = torch.Generator().manual_seed(7 + is_b)
        train(mlp(noise=Layer(lambda x: x + torch.randn(16, generator=own))))

    cause = cause_of(script)
    assert cause.kind == "rng"
    assert "seed is 7 in A and 8 in B" in cause.evidence


def test_a_generator_object_that_was_not_restored(cause_of_resume):
    def build():
        own = torch.Generator().manual_seed(7)
        return job(mlp(noise=Layer(lambda x: x + torch.randn(16, generator=own))))

    cause = cause_of_resume(build, plain_step, loading("model", "optimizer", "rng"))
    assert cause.kind == "rng"
    assert '{"own": generator}' in cause.snippet


@pytest.mark.parametrize(
    "level",
    [
        pytest.param("step", marks=pytest.mark.slow),
        pytest.param("layer", marks=wins("unrecorded-draw")),
        pytest.param("kernel", marks=wins("python-draw")),
    ],
)
@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: x.relu() if random.random() < 0.5 else x, "`random`"),
        (lambda x: x * np.random.beta(2, 2), "`numpy.random`"),
        (lambda x: x + torch.from_numpy(np.random.rand(16)).float(), "`numpy.random`"),
    ],
    ids=["layer drop", "mixing weight", "noise"],
)
def test_python_and_numpy_draws_inside_the_model(cause_of, level, function, name):
    def script(is_b):
        random.seed(int(is_b))
        np.random.seed(int(is_b))
        train(mlp(mid=Layer(function)))

    cause = cause_of(script, level)
    assert (cause.kind, cause.confidence) == ("rng", "likely")
    assert name in cause.evidence


def test_generators_that_differ_and_are_idle_are_not_blamed(cause_of):
    def script(is_b):
        random.seed(int(is_b))
        model = mlp(mid=Layer(lambda x: x / 7 if is_b else x * (1 / 7)))
        torch.rand(int(is_b))
        train(model)

    assert cause_of(script).kind == "control-flow"
    assert cause_of(script, "layer").kind == "unknown"


@pytest.mark.parametrize("level", CLOSE_LEVELS)
def test_recomputation_that_draws_anew(cause_of, level):
    class Block(nn.Module):
        def __init__(self, rewinds):
            super().__init__()
            self.inner, self.rewinds = nn.Sequential(nn.Dropout(), nn.Linear(16, 16)), rewinds

        def forward(self, x):
            return checkpoint(self.inner, x, use_reentrant=False, preserve_rng_state=self.rewinds)

    cause = cause_of(lambda is_b: train(mlp(block=Block(not is_b))), level)
    assert cause.kind == "rng"
    assert "preserve_rng_state=True" in cause.snippet


@wins("random-choice")
def test_a_branch_on_a_torch_draw(cause_of):
    def script(is_b):
        model = mlp(mid=Layer(lambda x: x.relu() if torch.rand(()) < 0.5 else x))
        torch.manual_seed(int(is_b))
        train(model)

    cause = cause_of(script)
    assert cause.kind == "rng"
    assert "Before that, aten.rand at" in cause.evidence


@wins("python-tensor")
def test_a_numpy_generator_object_is_only_a_guess(cause_of):
    def script(is_b):
        own = np.random.default_rng([int(is_b)])
        train(mlp(mid=Layer(lambda x: x + torch.from_numpy(own.random(16)).float())))

    cause = cause_of(script)
    assert (cause.kind, cause.confidence) == ("rng", "likely")
