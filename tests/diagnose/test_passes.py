"""A module that is left in training mode while the model around it validates."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.diagnose.jobs import Layer, fit, wins
from tests.training import CLOSE_LEVELS, batches, mlp


def validating(layer, *, runs, left_training=True, model_trains=False):
    model = mlp(mid=layer)

    @torch.no_grad()
    def validate(step):
        if runs and step == 1:
            model.train(model_trains)
            layer.train(left_training)
            model(batches()[0][0])
            model.train()

    fit(model, batches(3), after_step=validate)


@pytest.mark.parametrize("level", CLOSE_LEVELS)
@pytest.mark.parametrize("side", ["A", "B"])
@wins("extra-pass")
def test_a_norm_that_trains_in_one_runs_validation(cause_of, level, side):
    cause = cause_of(lambda is_b: validating(nn.BatchNorm1d(16), runs="AB"[is_b] == side), level)
    assert (cause.kind, cause.confidence) == ("control-flow", "shown")
    assert cause.evidence.startswith(f"Only {side} ran Sequential")
    assert "mid was in training mode" in cause.evidence
    assert "Switch mid to eval mode" in cause.fix


def test_without_its_calls_that_is_a_guess(cause_of):
    cause = cause_of(lambda is_b: validating(nn.BatchNorm1d(16), runs=is_b), "step")
    assert (cause.kind, cause.confidence) == ("control-flow", "likely")
    assert "left in training mode" in cause.evidence


@pytest.mark.parametrize("level", CLOSE_LEVELS)
def test_other_buffers_move_too(cause_of, level):
    def script(is_b):
        validating(nn.utils.parametrizations.spectral_norm(nn.Linear(16, 16)), runs=is_b)

    assert "was in training mode, so the pass updated buffers" in cause_of(script, level).evidence


@pytest.mark.parametrize("level", CLOSE_LEVELS)
def test_both_validate_and_one_leaves_a_norm_training(cause_of, level):
    def script(is_b):
        validating(nn.BatchNorm1d(16), runs=True, left_training=is_b)

    cause = cause_of(script, level)
    assert (cause.kind, cause.confidence) == ("config", "shown")
    assert "Switch mid to eval mode" in cause.fix


@pytest.mark.parametrize("level", CLOSE_LEVELS)
@pytest.mark.parametrize("model_trains", [False, True])
def test_a_dropout_that_draws_in_one_runs_validation(cause_of, level, model_trains):
    def script(is_b):
        validating(nn.Dropout(), runs=is_b, model_trains=model_trains)

    cause = cause_of(script, level)
    assert cause.kind == "rng"
    assert "mid was in training mode" in cause.evidence
    assert "model.eval()" in cause.snippet


@pytest.mark.parametrize("level", CLOSE_LEVELS)
def test_a_draw_that_eval_mode_would_not_stop(cause_of, level):
    def script(is_b):
        validating(Layer(lambda x: x + torch.randn_like(x)), runs=is_b)

    assert "fork_rng" in cause_of(script, level).snippet


@pytest.mark.parametrize("level", CLOSE_LEVELS)
def test_a_norm_in_eval_mode_is_not_blamed_for_the_mode_of_its_model(cause_of, level):
    def script(is_b):
        norm = nn.BatchNorm1d(16)
        model = mlp(mid=norm)

        @torch.no_grad()
        def sample(step):
            if is_b and step == 1:
                norm.eval()
                model(batches()[0][0])
                norm.train().running_mean.zero_()

        fit(model, batches(3), after_step=sample)

    assert "training mode" not in cause_of(script, level).evidence


@pytest.mark.parametrize("level", CLOSE_LEVELS)
def test_a_norm_that_one_run_recomputes(cause_of, level):
    def script(is_b):
        inner = nn.Sequential(nn.BatchNorm1d(16), nn.Tanh())
        block = Layer(lambda x: checkpoint(inner, x, use_reentrant=False) if is_b else inner(x))
        block.inner = inner
        fit(mlp(block=block), batches(2))

    cause = cause_of(script, level)
    assert "Only B ran block.inner.0 again in backward" in cause.evidence
    assert "eval" not in cause.fix
