"""Updates by hand, inference on rewritten weights, padding, and kernels that round more."""

from functools import cache, partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

pytestmark = pytest.mark.slow


def way(function):
    """The same options give the same callable, which the bench records once."""
    return cache(lambda *options: partial(function, *options))


def network():
    torch.manual_seed(0)
    layers = nn.Linear(16, 32), nn.BatchNorm1d(32).eval(), nn.GELU(), nn.Linear(32, 10)
    layers[1].running_var.uniform_(0.5, 2)
    return nn.Sequential(*layers), torch.randn(2, 8, 16), torch.randint(10, (2, 8))


def found(summary):
    if summary["verdict"] == "diverged":
        first = summary["first"]
        return first["phase"], first["module"], summary["equivalence"]["pattern"]
    return next((each["code"] for each in summary["problem_details"]), summary["verdict"])


@way
def with_sgd(clips):
    model, inputs, labels = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x, y in zip(inputs, labels, strict=True):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        if clips:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()


@way
def by_hand(how, rate=0.1):
    model, inputs, labels = network()
    weights = list(model.parameters())
    for x, y in zip(inputs, labels, strict=True):
        model.zero_grad()
        loss = F.cross_entropy(model(x), y, reduction="sum" if how == "sums" else "mean")
        if how == "returns":
            gradients = torch.autograd.grad(loss, weights)
        else:
            loss.backward()
            gradients = [each.grad for each in weights]
        if how == "clips":
            nn.utils.clip_grad_norm_(weights, 0.1)
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.data -= rate * gradient


@pytest.mark.parametrize(
    ("clips", "b", "expected"),
    [
        (True, by_hand("clips"), "equivalent"),
        (True, by_hand("plain"), ("optimizer", "0", "update-differs")),
        (False, by_hand("returns"), "equivalent"),
        (False, by_hand("returns", 0.101), ("optimizer", "0", "update-differs")),
        (False, by_hand("sums", 0.1 / 8), "updated-by-hand"),
        (False, by_hand("sums"), ("backward", "3", "constant-factor")),
    ],
)
def test_an_update_by_hand_is_not_judged_by_gradients_that_it_never_used(bench, clips, b, expected):
    assert found(bench.compare(with_sgd(clips), b)) == expected


class Clipping(torch.optim.AdamW):
    most = None

    def step(self):
        if self.most:
            nn.utils.clip_grad_norm_(self.param_groups[0]["params"], self.most)
        super().step()


@way
def clipped(before=None, inside=None):
    model, inputs, labels = network()
    optimizer = Clipping(model.parameters(), 0.01)
    optimizer.most = inside
    for x, y in zip(inputs, labels, strict=True):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        if before:
            nn.utils.clip_grad_norm_(model.parameters(), before)
        optimizer.step()


@pytest.mark.parametrize("order", [1, -1])
def test_an_optimizer_that_clips_in_its_step_is_judged_by_the_clipped_gradients(bench, order):
    def compare(inside):
        return bench.compare(*(clipped(0.1), clipped(None, inside))[::order])

    assert found(compare(0.1)) == "equivalent"
    for wrong in compare(0.2), compare(None):
        assert (found(wrong)[::2], wrong["first"]["rank"]) == (("optimizer", "gradient-changed"), 0)


@way
def classifying(shift, gain=1.0):
    model, inputs, _ = network()
    model.append(nn.Softmax(-1)).eval()
    model.register_forward_hook(lambda _, given, result: (result * gain / gain).roll(shift, 0))
    with torch.no_grad():
        for x in inputs:
            model(x)


def test_probabilities_that_go_to_other_rows_are_found_though_each_row_adds_up_to_one(bench):
    assert found(bench.compare(classifying(0), classifying(0, 1.7))) == "equivalent"
    assert found(bench.compare(classifying(0), classifying(1))) == (
        "forward",
        "",
        "forward-differs",
    )


@way
def inference(how):
    model, inputs, _ = network()
    model.eval()
    if how.startswith("folded"):
        model[1].eps *= 100 if how == "folded wrongly" else 1
        model[0], model[1] = nn.utils.fuse_linear_bn_eval(model[0], model[1]), nn.Identity()
    if how == "rows moved":
        model[3].register_forward_pre_hook(lambda _, given: given[0].roll(1, 0))
    with torch.no_grad():
        for x in inputs:
            model(x.flip(0) if how == "other order" else x)


@pytest.mark.parametrize(
    ("how", "runs", "expected"),
    [
        ("folded", 0, "no-noise"),
        ("folded", 1, "equivalent"),
        ("folded wrongly", 1, ("init", "0", "other-weights")),
        ("rows moved", 1, ("forward", "", "forward-differs")),
        ("other order", 1, "equivalent"),
    ],
)
def test_in_inference_each_input_must_get_its_own_result(bench, how, runs, expected):
    assert found(bench.compare(inference("plain"), inference(how), runs=runs)) == expected


@way
def padded(by, label):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(20, 16), nn.Linear(16, 20))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    tokens = torch.randint(1, 20, (4, 9))
    x, y = F.pad(tokens[:, :-1], (0, by)), F.pad(tokens[:, 1:], (0, by), value=label)
    F.cross_entropy(model(x).flatten(0, 1), y.flatten()).backward()
    optimizer.step()


def test_padding_that_counts_is_not_called_other_data(bench):
    summary = bench.compare(padded(0, 0), padded(3, 0))
    assert found(summary) == ("forward", None, "padding-differs")


class CoarseBatchNorm(nn.BatchNorm2d):
    """Errs as a kernel does that adds a channel's values one by one."""

    def forward(self, x):
        return super().forward(x) * (1 + 4e-6)


@way
def convolving(norm, gain=1):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 1, bias=False), norm(8), nn.Conv2d(8, 8, 1), nn.GELU()
    model = nn.Sequential(*layers)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model[3].register_forward_hook(lambda _, given, result: result * gain)
    model(torch.randn(8, 3, 32, 32)).square().mean().backward()
    optimizer.step()


def test_a_norm_that_rounds_more_is_neither_a_bug_nor_the_place_of_one(bench):
    plain, coarse = convolving(nn.BatchNorm2d), convolving(CoarseBatchNorm)
    assert found(bench.compare(plain, coarse)) == "long-sum"
    faulty = convolving(CoarseBatchNorm, 2)
    assert found(bench.compare(plain, faulty)) == ("forward", "3", "forward-differs")
