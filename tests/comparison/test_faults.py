"""Each kind of fault in a fresh run, traced to its place."""

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.data import DataLoader

from tests.diagnose.jobs import Lookup, looking_up
from tests.training import CLOSE_LEVELS, LEVELS, batches, flip, mlp, place, train, update

close_levels = pytest.mark.parametrize("level", CLOSE_LEVELS)


class Apply(nn.Module):
    """A layer that runs `function(x, calls so far)`."""

    def __init__(self, function):
        super().__init__()
        self.function, self.calls = function, 0

    def forward(self, x):
        self.calls += 1
        return self.function(x, self.calls - 1)


def doubled_with_flip(at_step, **how):
    def function(x, step):
        doubled = x * 2
        if step == at_step:
            flip(doubled, **how)
        return doubled

    return Apply(function)


@close_levels
def test_a_flipped_activation_names_its_last_writer(compared, level):
    summary = compared(lambda is_b, _: train(mlp(mid=doubled_with_flip(3 if is_b else -1))), level)
    assert place(summary.first) == (3, "forward", "mid")
    assert not summary.first.healed
    if level == "kernel":
        assert (summary.first.op, summary.first.inputs_match) == ("aten.mul", False)
        assert summary.first.source.startswith("tests/comparison/test_faults.py:")
        assert summary.cause.kind == "corruption"


@close_levels
def test_a_flip_between_two_modules_names_the_first(compared, level):
    class Net(nn.Module):
        def __init__(self, upset):
            super().__init__()
            self.up, self.down, self.upset = nn.Linear(8, 9), nn.Linear(9, 4), upset

        def forward(self, x):
            hidden = self.up(x)
            if self.upset:
                flip(hidden)
            return self.down(hidden)

    first = compared(lambda is_b, _: train(Net(is_b)), level).first
    assert (*place(first), first.inputs_match) == (0, "forward", "up", False)


@close_levels
def test_a_healed_flip_is_shown_beside_the_one_that_lasts(compared, level):
    def script(is_b, _):
        healing = doubled_with_flip(1 if is_b else -1, where="argmin")
        train(mlp(early=healing, relu=nn.ReLU(), late=doubled_with_flip(4 if is_b else -1)))

    summary = compared(script, level)
    assert summary.verdict == "diverged"
    assert (*place(summary.first), summary.first.healed) == (1, "forward", "early", True)
    assert (*place(summary.lasting), summary.lasting.healed) == (4, "forward", "late", False)


def test_ops_tell_a_healed_flip_from_a_lasting_one_in_the_same_step(compared):
    def script(is_b, _):
        step = 2 if is_b else -1
        healing = doubled_with_flip(step, where="argmin")
        train(mlp(early=healing, relu=nn.ReLU(), late=doubled_with_flip(step)))

    summary = compared(script, "kernel")
    assert (summary.first.module, summary.first.healed) == ("early", True)
    assert place(summary.lasting) == (2, "forward", "late")


def test_a_flip_that_heals_inside_its_module_is_found_by_its_ops(compared):
    def script(is_b, _):
        inner = doubled_with_flip(2 if is_b else -1, where="argmin").function
        train(mlp(mid=Apply(lambda x, step: inner(x, step).relu())))

    first = compared(script, "kernel").first
    assert (*place(first), first.op, first.healed) == (2, "forward", "mid", "aten.mul", True)


@close_levels
@pytest.mark.parametrize("when", ["in a hook", "after backward"])
def test_a_flipped_gradient_is_in_the_backward_pass(compared, level, when):
    def script(is_b, _):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        if is_b and when == "in a hook":
            model.fc1.weight.register_hook(lambda grad: flip(grad) if step == 2 else None)
        for step, (inputs, _) in enumerate(batches()):
            optimizer.zero_grad()
            model(inputs).sum().backward()
            if is_b and when == "after backward" and step == 2:
                flip(model.fc1.weight.grad)
            optimizer.step()

    assert place(compared(script, level).first) == (2, "backward", "fc1")


@pytest.mark.parametrize("level", LEVELS)
def test_a_weight_changed_between_steps_belongs_to_the_earlier_step(compared, level):
    def script(is_b, _):
        model = mlp()
        train(model, before_step=lambda step: is_b and step == 3 and flip(model.fc2.weight))

    assert place(compared(script, level).first) == (2, "optimizer", "fc2")


@close_levels
def test_another_attention_backend(compared, level):
    def script(is_b, _):
        def attend(x, _):
            heads = x.view(1, 2, 5, 8)
            with sdpa_kernel(SDPBackend.MATH if is_b else SDPBackend.FLASH_ATTENTION):
                return nn.functional.scaled_dot_product_attention(heads, heads, heads).view(5, 16)

        train(mlp(attn=Apply(attend)))

    summary = compared(script, level)
    assert place(summary.first) == (0, "forward", "attn")
    assert level == "layer" or summary.cause.kind == "config"


@close_levels
def test_another_formula_between_two_modules_names_their_parent(compared, level):
    class Block(nn.Module):
        def __init__(self, divides):
            super().__init__()
            self.inner, self.divides = nn.Linear(16, 16), divides

        def forward(self, x):
            return self.inner(x / 7 if self.divides else x * (1 / 7))

    summary = compared(lambda is_b, _: train(mlp(block=Block(is_b))), level)
    assert place(summary.first) == (0, "forward", "block")
    if level == "kernel":
        assert (summary.first.op, summary.cause.kind) == ("aten.mul", "control-flow")


@pytest.mark.parametrize("level", LEVELS)
def test_a_draw_while_the_model_is_built_is_in_init(compared, level):
    def script(is_b, _):
        first = nn.Linear(8, 8)
        torch.rand(int(is_b))
        train(nn.Sequential(first, nn.Linear(8, 4)))

    summary = compared(script, level)
    assert (*place(summary.first), summary.first.op) == (0, "init", "1", None)
    assert summary.cause.kind == "init"


@close_levels
def test_an_extra_draw_shows_at_the_next_dropout(compared, level):
    def script(is_b, _):
        train(mlp(drop=nn.Dropout()), before_step=lambda step: is_b and step == 4 and torch.rand(1))

    summary = compared(script, level)
    assert (*place(summary.first), summary.first.inputs_match) == (4, "forward", "drop", True)
    assert summary.cause.kind == "rng"


@pytest.mark.parametrize("level", LEVELS)
def test_other_labels_are_found_though_no_module_sees_them(compared, level):
    def script(is_b, _):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        labels = torch.tensor([0, 1, 2, 3, int(is_b)])
        for inputs, _ in batches():
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()

    first = compared(script, level).first
    assert (first.step, first.phase) == (0, "data" if level == "kernel" else "forward")


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("indexed", [False, True])
def test_one_bad_sample_counts_from_the_step_that_uses_it(compared, level, indexed):
    def script(is_b, _):
        inputs = torch.tensor([[[0.5] * 8] * 5] * 4 + [[[float(is_b)] * 8] * 5])
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(5):
            rows = torch.tensor([step]) if indexed else slice(step, step + 1)
            update(model, optimizer, (inputs[rows], torch.zeros(1, 5, 4)))

    summary = compared(script, level)
    assert (summary.first.step, summary.first.phase, summary.cause.kind) == (4, "data", "data")


@close_levels
def test_the_thread_count(compared, level):
    def script(is_b, _):
        torch.set_num_threads(2 if is_b else 1)
        model = mlp(norm=nn.LayerNorm(16))
        update(model, torch.optim.SGD(model.parameters()), (torch.randn(64, 8), torch.randn(64, 4)))

    summary = compared(script, level)
    assert place(summary.first) == (0, "backward", "norm")
    assert summary.cause.kind == "config"
    assert [(each.key, each.a, each.b) for each in summary.fingerprint] == [
        ("torch.num_threads", 1, 2)
    ]


def test_a_racing_op_points_to_its_forward_line(compared):
    gradients = []
    summary = compared(lambda *_: gradients.append(looking_up(rows=40_000, steps=12)), "kernel")
    if summary.verdict == "identical":
        assert torch.equal(*gradients)
        pytest.skip("the two threads never overlapped on this machine")
    first = summary.first
    assert (first.phase, first.module, first.op) == ("backward", "lookup", "aten.index_put")
    assert first.source.endswith(f":{Lookup.forward.__code__.co_firstlineno + 1}")
    assert (first.inputs_match, summary.cause.kind) == (True, "nondeterministic-op")


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("foreach", [False, True])
def test_a_setting_of_the_second_optimizer(compared, level, foreach):
    def script(is_b, _):
        model = mlp()
        body = torch.optim.SGD(model.fc1.parameters(), lr=0.1)
        head = torch.optim.AdamW(model.fc2.parameters(), foreach=foreach)
        for step, (inputs, _) in enumerate(batches()):
            model.zero_grad()
            for half in inputs.split(3):
                model(half).sum().backward()
            head.param_groups[0]["lr"] = 0.02 if is_b and step == 3 else 0.01
            body.step()
            head.step()

    summary = compared(script, level)
    assert place(summary.first) == (3, "optimizer", "fc2")
    assert (summary.cause.kind, summary.compared.steps) == ("config", 6)
    assert "lr is 0.01 in A and 0.02 in B" in summary.cause.evidence


@close_levels
def test_clipping_is_the_optimizer_phase(compared, level):
    def script(is_b, _):
        model = mlp()
        model(batches()[0][0]).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.2 if is_b else 0.1)
        torch.optim.SGD(model.parameters()).step()

    assert compared(script, level).first.phase == "optimizer"


@close_levels
def test_a_model_left_in_eval_mode(compared, level):
    def script(is_b, _):
        model = mlp(drop=nn.Dropout())
        train(model, before_step=lambda step: is_b and step == 2 and model.eval())

    assert place(compared(script, level).first) == (2, "forward", "drop")


@close_levels
def test_a_running_statistic_differs_in_the_forward_pass(compared, level):
    def script(is_b, _):
        train(mlp(norm=nn.BatchNorm1d(16, momentum=0.2 if is_b else 0.1)))

    assert place(compared(script, level).first) == (0, "forward", "norm")


@pytest.mark.parametrize("level", LEVELS)
def test_a_parameter_frozen_on_one_side(compared, level):
    def script(is_b, _):
        model = mlp()
        model.fc2.bias.requires_grad_(not is_b)
        train(model)

    phase = None if level == "step" else "backward"
    assert place(compared(script, level).first) == (0, phase, "fc2")


def test_step_level_leaves_out_what_it_cannot_know(compared):
    summary = compared(lambda is_b, _: train(mlp(mid=doubled_with_flip(3 if is_b else -1))), "step")
    assert (summary.first.step, summary.first.module, summary.first.op) == (3, None, None)
    assert summary.cause.kind == "unknown"
    assert "--level kernel --steps 3:4" in summary.cause.fix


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
