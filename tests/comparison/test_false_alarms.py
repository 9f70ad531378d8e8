"""What feeds nothing that decides is a note, and hides no difference that is real."""

import copy
import io
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.training import CLOSE_LEVELS, batches, evaluate, flip, mlp, place, train, update
from tracetui.comparison import rank


def first_is_quick(name, values):
    """The other values are left to the slow tests."""
    slow = (pytest.param(each, marks=pytest.mark.slow) for each in values[1:])
    return pytest.mark.parametrize(name, [values[0], *slow])


levels = first_is_quick("level", ["layer", "step", "kernel"])
close_levels = first_is_quick("level", CLOSE_LEVELS)


def codes(summary):
    return [note.code for note in summary.note_details]


def named(**children):
    return nn.Sequential(OrderedDict(children))


class WithLoss(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, pair):
        return nn.functional.mse_loss(self.net(pair[0]), pair[1])


class Scaled(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name = name
        setattr(self, name, nn.Parameter(torch.ones(4)))

    def forward(self, inputs):
        return inputs * getattr(self, self.name)


def renamed(is_b):
    return named(stem=nn.Linear(8, 8), **{"ffn" if is_b else "mlp": mlp()})


def wrapped(is_b):
    return named(net=mlp()) if is_b else mlp()


def unwrapped(is_b):
    return wrapped(not is_b)


def wrapped_inside(is_b):
    stem, last = nn.Linear(8, 8), nn.Linear(8, 4)
    return named(stem=named(base=stem) if is_b else stem, last=last)


def shifted(is_b):
    layers = nn.LayerNorm(8), nn.LayerNorm(8), nn.Linear(8, 4), nn.Tanh(), nn.Softsign()
    return nn.Sequential(*[nn.Identity()] * is_b, *layers)


def shifted_without_weights(is_b):
    return nn.Sequential(nn.Linear(8, 4), *[nn.Identity()] * is_b, nn.Tanh(), nn.Softsign())


def regrouped(is_b):
    one, two, three = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 4)
    if is_b:
        return named(x=one, y=nn.Sequential(two, three))
    return named(x=nn.Sequential(one, two), y=three)


def tied(is_b):
    first, second = nn.Linear(8, 8), nn.Linear(8, 8)
    second.weight = first.weight
    return named(**{"embed" if is_b else "wte": first}, head=second, last=nn.Linear(8, 4))


def parameter_renamed(is_b):
    return named(body=mlp(), scale=Scaled("gamma" if is_b else "weight"))


def class_renamed(is_b):
    return type("Net" if is_b else "Model", (nn.Sequential,), {})(*renamed(is_b))


MODELS = [renamed, wrapped, unwrapped, wrapped_inside, shifted, shifted_without_weights]
MODELS += [regrouped, tied, parameter_renamed, class_renamed]


@levels
@pytest.mark.parametrize("build", MODELS)
def test_other_names_for_the_same_weights_are_no_difference(compared, build, level):
    def script(is_b, _):
        evaluate(train(build(is_b), steps=2))

    summary = compared(script, level)
    tensors = summary.compared.tensors
    assert (summary.verdict, tensors.not_compared) == ("identical", ()), summary.headline
    assert tensors.elements == sum(each.numel() for each in build(False).parameters())


@first_is_quick("build", MODELS)
def test_a_bit_in_the_last_update_is_found_under_another_name(compared, build):
    def script(is_b, _):
        model = train(build(is_b), steps=2)
        if is_b:
            flip(list(model.parameters())[-1], bit=0)

    summary = compared(script, "step")
    *_, (name, _) = build(False).named_parameters()
    assert (summary.first.step, summary.first.module) == (1, name.rpartition(".")[0])


@close_levels
@first_is_quick("build", [renamed, wrapped, unwrapped])
def test_the_origin_in_a_renamed_module_has_the_name_of_a(compared, build, level):
    def script(is_b, _):
        model = build(is_b)
        layer = next(each for name, each in model.named_modules() if name.endswith("act"))
        spoil = lambda _, __, output: flip(output, bit=20)  # noqa: E731
        train(model, 3, lambda step: is_b and step == 1 and layer.register_forward_hook(spoil))

    summary = compared(script, level)
    name = next(name for name, _ in build(False).named_modules() if name.endswith("act"))
    assert place(summary.first) == (1, "forward", name)
    assert codes(summary)[0] == "renamed"


def test_a_renamed_module_that_starts_from_other_weights_is_paired_as_a_guess(compared):
    def script(is_b, _):
        model = renamed(is_b)
        model[1].fc2.bias.data += is_b
        train(model, steps=2)

    summary = compared(script)
    assert place(summary.first) == (0, "init", "mlp.fc2")
    assert "a guess" in summary.notes[0]


@levels
def test_a_wrapper_may_compute_the_loss_and_have_an_average(compared, level):
    def script(is_b, _, decay=0.1):
        net = mlp()
        model = WithLoss(net) if is_b else net
        optimizer, average = torch.optim.SGD(net.parameters(), lr=0.1), copy.deepcopy(model)
        for pair in batches(2):
            (model(pair) if is_b else nn.functional.mse_loss(net(pair[0]), pair[1])).backward()
            optimizer.step()
            for ours, theirs in zip(average.parameters(), net.parameters(), strict=True):
                ours.data.lerp_(theirs.data, decay)

    assert compared(script, level).verdict == "identical"
    assert compared(lambda is_b, run: script(is_b, run, 0.1 + is_b), level).verdict == "diverged"


@first_is_quick("build", [renamed, shifted])
@pytest.mark.parametrize("factor", [1, 2])
def test_saved_tensors_are_compared_under_their_other_keys(compared, build, factor):
    def script(is_b, _):
        state = train(build(is_b), steps=1).state_dict()
        scale = factor if is_b else 1
        torch.save({key: scale * each for key, each in state.items()}, io.BytesIO())

    assert compared(script, "step").verdict == ("identical" if factor == 1 else "diverged")


class TakesAll(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, x, **_):
        return self.net(x)


def with_fields(is_b, spoil=lambda step, fields: None, before=lambda step, model: None, steps=3):
    data = [{"x": x, "y": y, "time": torch.tensor(0.5 + is_b)} for x, y in batches(steps)]
    for step, fields in enumerate(data if is_b else ()):
        spoil(step, fields)
    model = TakesAll()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step, batch in enumerate(DataLoader(data, batch_size=None)):
        before(step, model)
        update(lambda _, batch=batch: model(**batch), optimizer, (None, batch["y"]))


@levels
def test_a_field_that_nothing_uses_is_a_note_even_if_the_model_gets_it(compared, level):
    summary = compared(lambda is_b, _: with_fields(is_b), level)
    assert (summary.verdict, codes(summary)[0]) == ("identical", "unused-field-differs")
    assert summary.notes[0].startswith("batch.time")


@levels
@pytest.mark.parametrize("field", "xy")
def test_a_field_that_is_used_is_the_origin_beside_one_that_is_not(compared, field, level):
    def spoil(step, fields):
        fields[field] += step == 1

    first = compared(lambda is_b, _: with_fields(is_b, spoil), level).first
    assert (first.step, first.phase, first.tensor) == (1, "data", f"batch.{field}")


@levels
@pytest.mark.parametrize("at", [0, 1])
def test_an_unused_field_is_not_blamed_for_a_fault_in_the_model(compared, at, level):
    def script(is_b, _):
        def before(step, model):
            if is_b and step == at:
                model.net.fc2.bias.register_hook(lambda gradient: flip(gradient, bit=20))

        with_fields(is_b, before=before)

    first = compared(script, level).first
    # At step level and with no earlier step, nothing tells the field from a label.
    assert (first.step, first.phase == "data") == (at, (at, level) == (0, "step"))


@pytest.mark.parametrize("fault", [False, True])
def test_against_warns_of_what_the_comparison_finds_and_of_nothing_else(recorded, capfd, fault):
    def script(is_b):
        model, metric = wrapped(is_b), Total()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        data = [(*batch, torch.tensor(0.5 + is_b)) for batch in batches(4)]
        for step, batch in enumerate(DataLoader(data, batch_size=None)):
            optimizer.param_groups[0]["lr"] += fault and is_b and step == 2
            update(model, optimizer, batch)
            metric(batch[2])

    golden = recorded(lambda _: script(False))
    recorded(lambda _: script(True), name="b", against=golden)
    warnings = capfd.readouterr().err.splitlines()
    assert ["step 2 differs" in line for line in warnings] == [True] * fault


class Total(nn.Module):
    def __init__(self, saved=False):
        super().__init__()
        self.register_buffer("total", torch.zeros(()), persistent=saved)

    def forward(self, value):
        self.total = self.total + torch.as_tensor(value).sum()
        return self.total


@levels
@first_is_quick("kind", ["tensor", "float", "list", "once", "computed", "child"])
def test_a_metric_that_is_fed_a_timer_is_a_note(compared, kind, level):
    def script(is_b, _):
        model, metric = mlp(), Total(saved=kind in ("float", "once"))

        def log(step):
            seconds = 0.1 + is_b * (kind != "once" or step == 1)
            if kind == "computed":
                metric(model.fc2.bias.detach().sum().abs() / torch.tensor(seconds).exp())
            else:
                metric(seconds if kind == "float" else torch.full((1 + (kind == "list"),), seconds))

        if kind == "child":
            model = TakesAll()
            model.metric = metric
            model.net.register_forward_hook(lambda *_: log(0))
        train(model, 3, lambda step: kind == "child" or log(step))
        log(3)

    summary = compared(script, level)
    assert summary.verdict == "identical", summary.headline


@levels
@first_is_quick("use", ["loss", "learning rate", "mark", "checkpoint", "written"])
def test_a_metric_counts_once_something_depends_on_it(compared, use, level):
    def script(is_b, run):
        model, metric = mlp(), Total(saved=use in ("checkpoint", "written"))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for inputs, _ in batches(2):
            total = metric(torch.tensor(0.1 + is_b * (use != "written")))
            metric.total = metric.total + is_b * (use == "written")
            if use == "learning rate":
                optimizer.param_groups[0]["lr"] = float(total)
            (model(inputs).sum() * (total if use == "loss" else 1)).backward()
            optimizer.step()
            if use == "checkpoint":
                torch.save(metric.state_dict(), io.BytesIO())
            run.mark("total", total if use == "mark" else 0)

    assert compared(script, level).first.step == 0


@levels
@pytest.mark.parametrize("kind", ["timer", "sampler", "noise", "alone"])
def test_inference_outputs_decide_and_a_timer_beside_them_does_not(compared, kind, level):
    @torch.no_grad()
    def script(is_b, run):
        model, metric, last = nn.Linear(8, 4), Total(), nn.Dropout(0.5 * (kind == "sampler"))
        torch.manual_seed(is_b)
        for inputs, _ in batches(2):
            if kind != "alone":
                last(model(inputs) + is_b * (kind == "noise"))
            metric(torch.tensor(0.1 + is_b))
            run.step()

    assert compared(script, level).verdict == ("identical" if kind == "timer" else "diverged")


@close_levels
def test_a_difference_that_heals_in_a_module_with_no_weights_still_counts(compared, level):
    def script(is_b, _):
        body, act, head = nn.Linear(8, 4), nn.ReLU(), nn.Linear(4, 1)
        optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()], lr=0.1)
        for inputs, _ in batches(2):
            hidden = body(inputs[0])[:2] - torch.tensor([100.0 + is_b, 0.0])
            head(act(hidden).repeat(2)).sum().backward()
            optimizer.step()

    assert compared(script, level).first.healed


@pytest.mark.parametrize("fault", [None, 7])
def test_steps_like_one_that_was_judged_are_not_judged_again(compared, monkeypatch, fault):
    def script(is_b, _):
        model = renamed(is_b)
        train(model, 12, lambda step: is_b and step == fault and flip(model.stem.bias, bit=0))

    judged, diff_steps = [], rank.diff_steps
    monkeypatch.setattr(rank, "STEPS_READ_FOR_NOTES", 2)
    monkeypatch.setattr(
        rank, "diff_steps", lambda *a, **k: judged.append(a[1].number) or diff_steps(*a, **k)
    )
    first = compared(script, "step").first
    assert (first and first.step) == (fault and fault - 1)
    assert 4 not in judged
