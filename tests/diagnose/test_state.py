"""What a checkpoint lost, by name."""

import copy

import pytest
import torch
from torch import nn

from tests.diagnose.jobs import (
    LEVELS,
    Layer,
    job,
    loading,
    plain_step,
    weights_and_optimizer,
    wins,
)
from tests.training import CLOSE_LEVELS, batches, mlp, summary_of, train, update


def is_state(cause, *words):
    return cause.kind == "state" and all(each in cause.evidence for each in words)


@wins("restored-state")
def test_an_optimizer_that_starts_empty(cause_of_resume):
    cause = cause_of_resume(job, plain_step, loading("model"), level="step")
    assert is_state(cause, "B's optimizer starts with no state")
    assert "optimizer.load_state_dict" in cause.snippet


def test_one_moment_that_was_rounded(cause_of_resume):
    def restore(job, saved):
        for state in saved["optimizer"]["state"].values():
            state["exp_avg_sq"] = state["exp_avg_sq"].bfloat16()
        weights_and_optimizer(job, saved)

    assert is_state(cause_of_resume(job, plain_step, restore), "optimizer's exp_avg_sq differs")


def test_moments_that_went_to_other_parameters(cause_of_resume):
    def restore(job, saved):
        state = saved["optimizer"]["state"]
        state[2], state[4] = state[4], state[2]
        weights_and_optimizer(job, saved)

    def build():
        return job(mlp(one=nn.Linear(16, 16), two=nn.Linear(16, 16)))

    cause = cause_of_resume(build, plain_step, restore, level="step")
    assert is_state(cause, "went to other parameters: one.weight and two.weight")


@pytest.mark.parametrize("level", LEVELS)
def test_a_scheduler(cause_of_resume, level):
    def build():
        made = job()
        made.scheduler = torch.optim.lr_scheduler.LambdaLR(made.optimizer, lambda n: (n + 1) / 8)
        return made

    def step(job, number):
        plain_step(job, number)
        job.scheduler.step()

    cause = cause_of_resume(build, step, weights_and_optimizer, level=level)
    assert is_state(cause, "lr is 0.000625 in A and 0.00025 in B", "as if it had started over")
    assert "scheduler.load_state_dict" in cause.snippet


def test_a_scaler(cause_of_resume):
    def step(job, number):
        job.optimizer.zero_grad()
        job.scaler.scale(job.model(batches()[number][0]).sum()).backward()
        job.scaler.step(job.optimizer)
        job.scaler.update()

    def build():
        return job(scaler=torch.amp.GradScaler("cpu", init_scale=2.0, growth_interval=2))

    cause = cause_of_resume(build, step, weights_and_optimizer, level="step")
    assert is_state(cause, "GradScaler was not restored", "scale is 4 in A and 2 in B")


def test_an_average_rebuilt_from_the_model(cause_of_resume):
    def build():
        made = job()
        made.ema = copy.deepcopy(made.model).requires_grad_(False)
        return made

    def step(job, number):
        inputs = batches()[number][0]
        update(job.model, job.optimizer, (inputs, job.ema(inputs) + 1))
        for slow, fast in zip(job.ema.parameters(), job.model.parameters(), strict=True):
            slow.lerp_(fast.detach(), 0.1)

    def restore(job, saved):
        weights_and_optimizer(job, saved)
        job.ema.load_state_dict(saved["model"])

    assert is_state(cause_of_resume(build, step, restore, level="step"), "is a copy of", "EMA")


def test_running_statistics(cause_of_resume):
    def restore(job, saved):
        weights_and_optimizer(job, saved)
        job.model.norm.reset_running_stats()

    cause = cause_of_resume(lambda: job(mlp(norm=nn.BatchNorm1d(16))), plain_step, restore)
    assert is_state(cause, "running statistics", "norm.running_mean still has its initial values")


def test_weights_that_came_untied(cause_of_resume):
    def build():
        model = mlp(one=nn.Linear(16, 16), two=nn.Linear(16, 16))
        model.two.weight = model.one.weight
        return job(model)

    def restore(job, saved):
        weights_and_optimizer(job, saved)
        job.model.two.weight = nn.Parameter(job.model.two.weight.detach().clone())

    cause = cause_of_resume(build, plain_step, restore)
    assert is_state(cause, "tied to one.weight in A only")
    assert cause.snippet.endswith("model.two.weight = model.one.weight")


def test_the_printed_line_ties_weights_of_numbered_modules(cause_of):
    models = []

    def script(is_b):
        models.append(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 4)))
        if not is_b:
            models[-1][1].weight = models[-1][0].weight
        train(models[-1], steps=1)

    exec(cause_of(script, "step").snippet, {"model": models[1]})
    assert models[1][1].weight is models[1][0].weight


def counting(function):
    """A job whose middle layer is `function(x, steps so far)`."""

    def build():
        made = job(mlp(mid=Layer(lambda x: function(x, made.count))), count=0)
        return made

    def step(job, number):
        plain_step(job, number)
        job.count += 1

    return build, step, weights_and_optimizer


@pytest.mark.parametrize(
    "function",
    [
        lambda x, count: x * (count + 1) / 8,
        lambda x, count: x * torch.tensor((count + 1) / 8),
        lambda x, count: x + torch.full((16,), count / 8),
    ],
    ids=["scalar", "tensor", "filled"],
)
def test_a_python_counter(cause_of_resume, function):
    cause = cause_of_resume(*counting(function))
    assert is_state(cause, "the value that A had at step 0")
    assert cause.confidence == "shown"


@wins("code-path")
def test_a_branch_on_a_lost_counter(cause_of_resume):
    cause = cause_of_resume(*counting(lambda x, count: x.relu() if count > 1 else x))
    assert is_state(cause, "Only A ran aten.relu", "counter or flag")


def test_other_code_or_options_after_a_resume_are_not_lost_state(cause_of_resume):
    def other_formula(job, saved):
        weights_and_optimizer(job, saved)
        job.model.mid.function = lambda x: x / 7

    def other_eps(job, saved):
        weights_and_optimizer(job, saved)
        job.model.norm.eps = 1e-3

    def build():
        return job(mlp(mid=Layer(lambda x: x * (1 / 7)), norm=nn.LayerNorm(16)))

    assert cause_of_resume(build, plain_step, other_formula).kind == "control-flow"
    assert cause_of_resume(build, plain_step, other_eps).kind == "config"


@pytest.mark.parametrize("level", CLOSE_LEVELS)
@wins("carried-tensor")
def test_a_hidden_state_is_not_data(cause_of_resume, level):
    def step(job, number):
        job.optimizer.zero_grad()
        hidden = job.model(batches()[number][0], job.hidden)
        hidden.sum().backward()
        job.optimizer.step()
        job.hidden = hidden.detach()

    def build():
        return job(nn.GRUCell(8, 4), hidden=torch.zeros(5, 4))

    cause = cause_of_resume(build, step, weights_and_optimizer, level=level)
    assert is_state(cause, "A carried it over")


@pytest.mark.parametrize("how", ["assigned", "in place", "by rows"])
def test_a_plain_tensor_in_a_module(cause_of_resume, how):
    class Centered(nn.Module):
        def __init__(self):
            super().__init__()
            self.center = torch.zeros(5, 16)

        def forward(self, x):
            out = x - self.center
            if how == "assigned":
                self.center = 0.9 * self.center + 0.1 * x.detach()
            elif how == "in place":
                self.center.lerp_(x.detach(), 0.1)
            else:
                self.center[0] = x.detach()[0]
            return out

    cause = cause_of_resume(lambda: job(mlp(mid=Centered())), plain_step, weights_and_optimizer)
    assert is_state(cause, "attribute `mid.center` differs", "aten.sub")


def test_either_side_may_be_the_resumed_one(resumed_traces, explained):
    a, b = resumed_traces(job, plain_step, loading("model"), level="step")
    assert is_state(explained(summary_of(b, a)), "A's optimizer starts with no state")


def test_a_counter_that_scales_the_inputs(cause_of_resume):
    def step(job, number):
        inputs, targets = batches()[number]
        job.count += 1
        update(job.model, job.optimizer, (inputs * job.count, targets))

    cause = cause_of_resume(lambda: job(count=0), step, weights_and_optimizer)
    assert is_state(cause, "other is 4 in A and 1 in B")


@wins("preprocessing-counter")
def test_a_counter_that_the_inputs_are_made_of(cause_of_resume):
    def step(job, number):
        inputs, targets = batches()[number]
        job.count += 1
        update(job.model, job.optimizer, (inputs + torch.full((8,), job.count), targets))

    cause = cause_of_resume(lambda: job(count=0), step, weights_and_optimizer)
    assert "as if it had started over" in cause.evidence
    assert 'checkpoint["counter"]' in cause.snippet
