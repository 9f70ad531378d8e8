"""Runs with a second set of weights: a teacher, an average, or the best so far."""

import copy

import pytest
import torch
from torch import nn

from tests.training import (
    LEVELS,
    evaluate,
    mlp,
    place,
    train,
)

levels = pytest.mark.parametrize("level", LEVELS)


@levels
def test_models_of_one_class_match_whichever_ran_first(compared, level):
    def script(is_b, _):
        model, other = mlp(), nn.Sequential(nn.Linear(8, 2))
        with torch.no_grad():
            for each in (other, model) if is_b else (model, other):
                each(torch.ones(1, 8))
        train(model)

    assert compared(script, level).verdict == "identical"


@levels
def test_twin_models_match_by_their_bits_whichever_ran_first(compared, level):
    def script(is_b, _):
        student, teacher = mlp(), mlp().requires_grad_(False)
        if is_b:
            evaluate(teacher)
        train(student, before_step=lambda _: (evaluate(student), evaluate(teacher)))

    assert compared(script, level).verdict == "identical"


@levels
def test_an_average_made_in_mid_run_is_followed(compared, level):
    def script(is_b, _):
        model, averages = mlp(), []

        def follow(step):
            if step == 2:
                averages.append(copy.deepcopy(model).requires_grad_(False))
            for average in averages:
                average.fc2.bias.lerp_(model.fc2.bias.detach(), 0.5 if is_b else 0.1)

        train(model, before_step=follow)

    assert place(compared(script, level).first) == (2, "optimizer", "fc2")


@levels
def test_weights_swapped_in_for_an_eval_pass_are_a_note(compared, level):
    def script(is_b, _):
        model, best = mlp(), mlp().state_dict()

        def evaluate_best(step):
            if is_b and step == 3:
                current = copy.deepcopy(model.state_dict())
                model.load_state_dict(best)
                evaluate(model)
                model.load_state_dict(current)

        train(model, before_step=evaluate_best)

    summary = compared(script, level)
    assert summary.verdict == "identical"
    assert any("nothing compared depends on it" in note for note in summary.notes)
