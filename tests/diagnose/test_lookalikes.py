"""Faults that look like another kind, and guesses that must not pass for more."""

import copy
import random

import pytest
import torch
from torch import nn

from tests.diagnose.jobs import Layer, fit, job, loading, plain_step, wins
from tests.training import CLOSE_LEVELS, batches, flip, mlp, train


@pytest.mark.parametrize(
    ("functions", "kind"),
    [
        ((lambda x: x * 0.5, lambda x: x * 0.51), "config"),
        ((lambda x: x / 7, lambda x: x * (1 / 7)), "control-flow"),
    ],
    ids=["a number", "a formula"],
)
def test_what_is_the_same_in_every_step_is_no_draw(cause_of, functions, kind):
    def script(is_b):
        random.seed(int(is_b))
        fit(mlp(mid=Layer(functions[is_b])), batches(), after_step=lambda _: random.random())

    assert cause_of(script).kind == kind


def test_a_guess_without_ops_says_how_to_check_it(cause_of):
    def script(is_b):
        torch.set_num_threads(1 + is_b)
        train(mlp(mid=Layer(lambda x: x * (1 + is_b))))

    cause = cause_of(script, "layer")
    assert cause.confidence == "likely"
    assert "# tracetui record -o b-step0.trace --level kernel --steps 0:1" in cause.snippet
    compile(cause.snippet, "the snippet", "exec")


@pytest.mark.parametrize("level", CLOSE_LEVELS)
@wins("parameter-groups")
def test_parameters_in_other_groups_are_a_setting(cause_of, level):
    def script(is_b):
        model = mlp()
        named = dict(model.named_parameters())
        spared = [named.pop(name) for name in ("fc1.bias", "fc2.bias")[: 1 + is_b]]
        groups = [{"params": list(named.values())}, {"params": spared, "weight_decay": 0}]
        fit(model, batches(), torch.optim.AdamW(groups))

    cause = cause_of(script, level)
    assert cause.kind == "config"
    assert "grouped differently" in cause.evidence


@pytest.mark.parametrize("level", CLOSE_LEVELS)
@wins("zero-gradient")
def test_gradients_that_are_zeroed_and_not_dropped(cause_of, level):
    def script(is_b):
        heads = nn.ModuleList([mlp(), mlp()])
        optimizer = torch.optim.Adam(heads.parameters())
        for step, (inputs, _) in enumerate(batches()):
            optimizer.zero_grad(set_to_none=not is_b)
            heads[step % 2](inputs).sum().backward()
            optimizer.step()

    cause = cause_of(script, level)
    assert cause.kind == "config"
    assert "set_to_none=True" in cause.snippet


def test_a_table_that_a_module_reads_is_not_the_data(cause_of):
    def script(is_b):
        table = torch.arange(16.0) / 7
        table = table.bfloat16().float() if is_b else table
        train(mlp(mid=Layer(lambda x: x + table)))

    assert cause_of(script).kind in ("config", "control-flow")


@pytest.mark.parametrize("level", CLOSE_LEVELS)
def test_an_extra_pass_moves_other_buffers_too(cause_of, level):
    def script(is_b):
        model = mlp(mid=nn.utils.parametrizations.spectral_norm(nn.Linear(16, 16)))

        @torch.no_grad()
        def sample(step):
            if is_b and step == 2:
                model(torch.ones(2, 8))

        fit(model, batches(), after_step=sample)

    cause = cause_of(script, level)
    assert cause.kind == "control-flow"
    assert "model.eval()" in cause.snippet


def test_modules_built_in_another_order(cause_of):
    def script(is_b):
        built = {name: nn.Linear(16, 16) for name in ("uv" if is_b else "vu")}
        train(mlp(u=built["u"], v=built["v"]))

    cause = cause_of(script, "step")
    assert cause.kind == "init"
    assert "went to other tensors" in cause.evidence


def scheduled():
    built = job()
    built.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(built.optimizer, 10)
    return built


def scheduled_step(job, number):
    plain_step(job, number)
    job.scheduler.step()


@pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")
@pytest.mark.parametrize(
    ("slip", "confidence", "words"),
    [
        (lambda scheduler: scheduler.step(), "shown", "once too often"),
        (lambda scheduler: setattr(scheduler, "T_max", 20), "likely", "its length"),
    ],
    ids=["an extra step", "another length"],
)
def test_a_schedule_that_was_loaded_and_still_differs(cause_of_resume, slip, confidence, words):
    def restore(job, saved):
        loading("model", "optimizer", "scheduler")(job, saved)
        slip(job.scheduler)

    cause = cause_of_resume(scheduled, scheduled_step, restore, level="layer")
    assert (cause.kind, cause.confidence) == ("state", confidence)
    assert words in cause.evidence


@pytest.mark.parametrize("level", CLOSE_LEVELS)
def test_the_counter_of_an_average_is_not_the_data(cause_of_resume, level):
    def build():
        built = job()
        built.average = torch.optim.swa_utils.AveragedModel(built.model)
        return built

    def step(job, number):
        job.average(batches()[number][0])
        plain_step(job, number)
        job.average.update_parameters(job.model)

    def restore(job, saved):
        loading("model", "optimizer", "average")(job, saved)
        job.average.n_averaged = torch.tensor(0)

    assert cause_of_resume(build, step, restore, level).kind == "state"


def test_weights_that_were_not_put_back_are_not_the_data(cause_of):
    def script(is_b):
        model = mlp()
        best = copy.deepcopy(model.state_dict())

        @torch.no_grad()
        def validate(step):
            if step == 2:
                kept = model.state_dict() if is_b else copy.deepcopy(model.state_dict())
                model.load_state_dict(best)
                model(torch.ones(2, 8))
                model.load_state_dict(kept)

        fit(model, batches(), after_step=validate)

    assert cause_of(script).kind == "control-flow"


@wins("preprocessing-constant")
def test_a_constant_in_the_preprocessing_is_not_left_unexplained(cause_of):
    def script(is_b):
        fit(mlp(), ((inputs / (0.229 if is_b else 0.225), y) for inputs, y in batches()))

    cause = cause_of(script)
    assert cause.kind == "data"
    assert "other = 0.225" in cause.snippet


def test_a_skipped_step_is_named(cause_of):
    def script(is_b):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step, (inputs, _) in enumerate(batches()):
            optimizer.zero_grad()
            model(inputs).square().sum().backward()
            if not (is_b and step == 2):
                optimizer.step()

    assert "A ran 1 and B 2 backward passes" in cause_of(script).evidence


@pytest.mark.parametrize("what", ["weight", "moment", "weight before backward"])
def test_state_that_changes_after_its_module_ran_is_corruption(cause_of, what):
    def script(is_b):
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters())
        weight = model.fc2.weight
        for step, (inputs, _) in enumerate(batches()):
            optimizer.zero_grad()
            loss = model(inputs).square().sum()
            if is_b and step == 2 and what == "weight before backward":
                flip(weight)
            loss.backward()
            if is_b and step == 2 and what != "weight before backward":
                flip(optimizer.state[weight]["exp_avg"] if what == "moment" else weight)
            optimizer.step()

    assert cause_of(script).kind == "corruption"


def test_one_models_output_is_not_called_the_next_ones_data(cause_of):
    def script(is_b):
        maker, judge = mlp(mid=Layer(lambda x: x * (1 + is_b))), nn.Linear(4, 1)
        optimizer = torch.optim.SGD(maker.parameters(), lr=0.1)
        judge(maker(torch.ones(2, 8))).sum().backward()
        optimizer.step()

    assert cause_of(script, "step").kind == "unknown"
