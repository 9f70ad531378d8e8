"""Loops that stray from forward, backward, step."""

import contextlib
import copy
from collections.abc import Mapping

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import recorder
from tests.training import (
    CLOSE_LEVELS,
    LEVELS,
    batches,
    flip,
    mlp,
    place,
    steps_in,
    summary_of,
    train,
    update,
)
from tracetui.diff.result import Verdict

levels = pytest.mark.parametrize("level", LEVELS)
close_levels = pytest.mark.parametrize("level", CLOSE_LEVELS)


def evaluate(model):
    with torch.no_grad():
        model(torch.ones(8))


@pytest.mark.parametrize(
    ("both_evaluate", "afterwards", "verdict"),
    [
        (False, evaluate, "identical"),
        (False, lambda model: model(torch.ones(8)).sum().backward(), "inconclusive"),
        (False, lambda model: (evaluate(model), flip(model.fc1.bias)), "inconclusive"),
        (True, lambda model: flip(model.fc1.bias), "diverged"),
    ],
)
def test_what_follows_the_last_update(compared, both_evaluate, afterwards, verdict):
    models = []

    def script(is_b, _):
        models.append(train())
        if both_evaluate:
            evaluate(models[-1])
        if is_b:
            afterwards(models[-1])

    assert compared(script).verdict == verdict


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
def test_twin_models_match_by_their_bits_whichever_ran_first(compared, level):
    def script(is_b, _):
        student, teacher = mlp(), mlp().requires_grad_(False)
        if is_b:
            evaluate(teacher)
        train(student, before_step=lambda _: (evaluate(student), evaluate(teacher)))

    assert compared(script, level).verdict == "identical"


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
    assert any("training never read it" in note for note in summary.notes)


@close_levels
def test_a_missed_zero_grad_is_in_backward_and_is_not_corruption(compared, level):
    def script(is_b, _):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters())
        for step, (inputs, _) in enumerate(batches()):
            if not (is_b and step == 2):
                optimizer.zero_grad()
            model(inputs).sum().backward()
            optimizer.step()

    summary = compared(script, level)
    assert (summary.first.step, summary.first.phase) == (2, "backward")
    assert summary.cause.kind != "corruption"


@close_levels
def test_a_parameter_left_out_of_the_optimizer(compared, level):
    def script(is_b, _):
        model = mlp()
        parameters = list(model.parameters())
        update(model, torch.optim.SGD(parameters[:-1] if is_b else parameters), batches()[0])

    assert place(compared(script, level).first) == (0, "optimizer", "fc2")


@close_levels
def test_a_fault_in_a_tied_heads_backward_names_the_head(compared, level):
    class Head(nn.Module):
        def forward(self, x):
            weight = self.weight * 1
            if self.upset:
                weight.register_hook(lambda gradient: flip(gradient))
            return x @ weight.t()

    def script(is_b, _):
        model = nn.Sequential(nn.Embedding(4, 8), Head())
        model[1].weight, model[1].upset = model[0].weight, is_b
        update(model, torch.optim.SGD(model.parameters()), (torch.tensor([1]), torch.ones(1, 4)))

    assert place(compared(script, level).first) == (0, "backward", "1")


def test_a_difference_is_followed_through_item(compared):
    class Normalise(nn.Module):
        def forward(self, x):
            return x / (x.detach().abs().max() * self.factor).item()

    def script(is_b, _):
        model = mlp(norm=Normalise())
        model.norm.factor = 3 if is_b else 2
        train(model)

    assert compared(script, "kernel").first.op == "aten.mul"


def test_a_batch_fetched_ahead_is_not_called_healed(compared):
    def script(is_b, _):
        data = batches()
        data[3][0][0, 0] += is_b
        model, loader = mlp(), iter(DataLoader(data, batch_size=None))
        optimizer, batch = torch.optim.SGD(model.parameters()), next(loader)
        for upcoming in loader:
            update(model, optimizer, batch)
            batch = upcoming

    first = compared(script).first
    assert (first.phase, first.healed) == ("data", False)


def test_a_new_optimizer_at_every_step_still_ends_steps(recorded):
    def script(_):
        model, optimizers = mlp(), []
        for batch in batches(4):
            optimizers.append(torch.optim.SGD(model.parameters()))
            update(model, optimizers[-1], batch)

    assert len(steps_in(recorded(script))) == 4


def test_a_lazy_mapping_is_not_made_to_load(recorded):
    class Lazy(Mapping):
        __iter__, __len__ = lambda _: iter("x"), lambda _: 1

        def __getitem__(self, key):
            loads.append(key)
            return torch.ones(8)

    class Net(nn.Linear):
        def forward(self, sample):
            return super().forward(sample["x"])

    loads = []
    recorded(lambda run: (Net(8, 1)(Lazy()), run.step()))
    assert loads == ["x"]


def test_a_glob_that_matches_no_module_gets_a_warning(recorded, capsys):
    recorded(lambda _: train(), only=["fc1", "blocks.*"])
    (warning,) = capsys.readouterr().err.splitlines()
    assert "'blocks.*' matched no module" in warning


def test_the_proof_may_come_after_an_empty_first_step(compared):
    def script(is_b, run, marks):
        run.step()
        for value in marks:
            run.mark("x", value)
        run.step()

    assert compared(lambda *args: script(*args, [torch.ones(2)])).verdict == "identical"
    assert compared(lambda *args: script(*args, [])).verdict == "inconclusive"


@levels
def test_a_run_that_raises_before_its_update_has_not_diverged(tmp_path, level):
    def record(name, fails_at):
        torch.manual_seed(0)
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with contextlib.suppress(KeyError), recorder.record(tmp_path / name, level=level):
            for step, (inputs, _) in enumerate(batches()):
                model(inputs).sum().backward()
                if step == fails_at:
                    raise KeyError(step)
                optimizer.step()
        return tmp_path / name

    assert summary_of(record("a", None), record("b", 3)).verdict is Verdict.INCONCLUSIVE
