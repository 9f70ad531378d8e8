"""A changed setting, told from a race, from other code and from corruption."""

import pytest
import torch
from torch import nn

from tests.diagnose.jobs import LEVELS, Layer, fit, line, wins
from tests.training import CLOSE_LEVELS, batches, flip, mlp, train


@wins("setting")
def test_the_thread_count_comes_with_its_fix(cause_of):
    def script(is_b):
        torch.set_num_threads(2 if is_b else 1)
        fit(mlp(norm=nn.LayerNorm(16)), [(torch.randn(64, 8), torch.randn(64, 4))])

    cause = cause_of(script)
    assert (cause.kind, cause.snippet) == ("config", "torch.set_num_threads(1)")


def test_a_setting_that_cannot_bear_on_the_origin_is_not_blamed(cause_of, monkeypatch):
    def script(is_b):
        torch.set_num_threads(2 if is_b else 1)
        monkeypatch.setattr(torch.backends.cudnn, "benchmark", is_b)
        train(mlp(mid=Layer(lambda x: x / 7 if is_b else x * (1 / 7))))

    cause = cause_of(script)
    assert cause.kind == "control-flow"
    assert "aten.mul" in cause.evidence
    assert "aten.div" in cause.evidence


@pytest.mark.parametrize("level", CLOSE_LEVELS)
@pytest.mark.parametrize("dtype", [None, torch.float16])
@wins("precision")
def test_autocast(cause_of, level, dtype):
    def script(is_b):
        model = mlp()
        used = torch.bfloat16 if is_b else dtype
        with torch.autocast("cpu", used, enabled=used is not None):
            loss = model(batches()[0][0]).float().sum()
        loss.backward()
        torch.optim.SGD(model.parameters()).step()

    cause = cause_of(script, level)
    assert (cause.kind, cause.confidence) == ("config", "shown")
    assert "bfloat16 in B" in cause.evidence


@pytest.mark.parametrize("level", LEVELS)
@wins("hyperparameter")
def test_a_fused_optimizer(cause_of, level):
    def script(is_b):
        model = mlp()
        fit(model, batches(), torch.optim.AdamW(model.parameters(), lr=0.1, fused=is_b))

    cause = cause_of(script, level)
    assert cause.kind == "config"
    assert "fused is False in A and True in B" in cause.evidence


@pytest.mark.parametrize("level", ["step", "kernel"])
@wins("optimizer-class")
def test_another_optimizer(cause_of, level):
    def script(is_b):
        model = mlp()
        kind = torch.optim.AdamW if is_b else torch.optim.Adam
        fit(model, batches(), kind(model.parameters(), weight_decay=0.1))

    cause = cause_of(script, level)
    assert (cause.kind, cause.evidence) == ("config", "A steps Adam, and B AdamW.")


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        (lambda is_b: nn.LayerNorm(16, eps=1e-6 if is_b else 1e-5), "eps is 1e-05 in A and 1e-06"),
        (lambda is_b: nn.GELU("tanh" if is_b else "none"), "approximate is"),
        (lambda is_b: nn.Dropout(0.2 if is_b else 0.1), "p is 0.9 in A and 0.8"),
    ],
    ids=["eps", "gelu", "dropout"],
)
@wins("argument")
def test_an_argument(cause_of, layer, words):
    cause = cause_of(lambda is_b: train(mlp(mid=layer(is_b))))
    assert (cause.kind, cause.confidence) == ("config", "shown")
    assert words in cause.evidence


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("layer", [nn.Dropout, lambda: nn.BatchNorm1d(16)], ids=["drop", "norm"])
@wins("train-or-eval")
def test_a_model_left_in_eval_mode(cause_of, level, layer):
    def script(is_b):
        model = mlp(mid=layer())
        fit(model, batches(), after_step=lambda step: is_b and step == 2 and model.eval())

    cause = cause_of(script, level)
    assert cause.kind == "config"
    assert "training mode in A and in eval mode in B" in cause.evidence


def validating(runs, in_eval_mode):
    model = mlp(norm=nn.BatchNorm1d(16))

    def validate(step):
        if runs and step == 2:
            with torch.no_grad():
                model.train(not in_eval_mode)(batches()[0][0])
            model.train()

    fit(model, batches(), after_step=validate)


@pytest.mark.parametrize("level", CLOSE_LEVELS)
def test_validation_in_training_mode(cause_of, level):
    assert cause_of(lambda is_b: validating(True, not is_b), level).kind == "config"
    extra = cause_of(lambda is_b: validating(is_b, False), level)
    assert extra.kind == "control-flow"
    assert "updated running statistics" in extra.evidence


@pytest.mark.parametrize("level", CLOSE_LEVELS)
@wins("memory-layout")
def test_another_memory_format(cause_of, level):
    def script(is_b):
        model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.GroupNorm(2, 8), nn.Conv2d(8, 8, 3))
        data = [(torch.randn(4, 8, 9, 9), torch.randn(4, 8, 5, 5))]
        fit(model.to(memory_format=torch.channels_last) if is_b else model, data)

    cause = cause_of(script, level)
    assert cause.kind == "config"
    assert "strides" in cause.evidence


@pytest.mark.parametrize("level", ["layer", "kernel"])
@wins("stale-gradient")
def test_a_missed_zero_grad_is_in_backward(compared, explained, level):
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
    cause = explained(summary)
    assert (cause.kind, cause.snippet) == ("control-flow", "optimizer.zero_grad()")


@wins("input-order")
def test_terms_added_in_another_order(cause_of):
    def script(is_b):
        def total(x):
            terms = [x.sin(), x.cos() * 3, x.exp()]
            return sum(terms[::-1] if is_b else terms)

        train(mlp(mid=Layer(total)))

    cause = cause_of(script)
    assert cause.kind == "control-flow"
    assert "another order" in cause.evidence
    assert line("return sum(") in cause.evidence


@wins("frozen-parameter")
def test_a_frozen_parameter(cause_of):
    def script(is_b):
        model = mlp()
        model.fc2.bias.requires_grad_(not is_b)
        train(model)

    cause = cause_of(script)
    assert cause.kind == "config"
    assert "Only A updates fc2.bias" in cause.evidence


@pytest.mark.parametrize("what", ["weight", "frozen weight", "moment", "weight in mid-step"])
@wins("unrecorded-write")
def test_state_that_changed_by_itself(cause_of, what):
    def script(is_b):
        done = []

        def upset(x):
            if is_b and len(done) == 2 and what == "weight in mid-step":
                flip(model.fc2.weight)
            return x

        def after_step(step):
            done.append(step)
            if is_b and step == 2 and what != "weight in mid-step":
                weight = model.fc2.weight
                flip(optimizer.state[weight]["exp_avg"] if what == "moment" else weight)

        model = mlp(mid=Layer(upset))
        model.fc2.weight.requires_grad_(what != "frozen weight")
        optimizer = torch.optim.Adam(model.parameters())
        fit(model, batches(), optimizer, after_step)

    assert cause_of(script).kind == "corruption"


@wins("unfilled-memory")
def test_memory_that_nothing_filled(cause_of):
    def script(is_b):
        def add_leftovers(x):
            leftovers = torch.empty(16)
            leftovers.numpy()[:] = is_b  # stands for what the allocator handed back
            return x + leftovers

        train(mlp(mid=Layer(add_leftovers)))

    cause = cause_of(script)
    assert cause.kind == "corruption"
    assert line("torch.empty") in cause.evidence


@wins("data-flow")
def test_another_of_two_equal_results_is_handed_on(cause_of):
    def script(is_b):
        train(mlp(mid=Layer(lambda x: [x.sin(), x.cos()][is_b].exp())))

    cause = cause_of(script)
    assert cause.kind == "control-flow"
    assert "comes from aten.sin" in cause.evidence


def test_swapped_halves_are_not_corruption(cause_of):
    def gated(x, is_b):
        value, gate = x.repeat(1, 2).cumsum(1).chunk(2, dim=1)[:: -1 if is_b else 1]
        return value * gate.sigmoid()

    cause = cause_of(lambda is_b: train(mlp(mid=Layer(lambda x: gated(x, is_b)))))
    assert cause.kind == "control-flow"


def test_a_library_switched_off_around_one_layer(cause_of):
    def script(is_b):
        conv = nn.Conv2d(8, 8, 3)

        def convolve(x):
            torch.backends.mkldnn.enabled = not is_b
            try:
                return conv(x)
            finally:
                torch.backends.mkldnn.enabled = True

        model = Layer(convolve)
        model.conv = conv
        fit(model, [(torch.randn(4, 8, 9, 9), torch.randn(4, 8, 7, 7))])

    if not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    cause = cause_of(script)
    assert cause.kind == "config"
    assert "mkldnn.enabled is True in A and False in B" in cause.evidence


@pytest.mark.slow
def test_one_side_compiled(cause_of):
    def gelu(x):
        return 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.04 * x**3)))

    cause = cause_of(lambda is_b: train(mlp(mid=Layer(torch.compile(gelu) if is_b else gelu))))
    assert cause.kind == "config"
    assert "Only B ran compiled code" in cause.evidence


def test_an_argument_named_training_is_not_the_modules_mode(cause_of):
    class Scaled(nn.Linear):
        def forward(self, x, training):
            return super().forward(x) * (1 + training)

    def script(is_b):
        model = Scaled(8, 4)
        model(torch.ones(8), training=is_b).sum().backward()
        torch.optim.SGD(model.parameters()).step()

    cause = cause_of(script, "layer")
    assert cause.rule == "argument"
    assert "train-or-eval" not in cause.other_rules
