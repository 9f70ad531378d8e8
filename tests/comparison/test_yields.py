"""The verdict on what runs end with and what they save."""

import copy
import gc
import io
import random
import threading
import warnings
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn

from tests.training import LEVELS, evaluate, flip, mlp, summary_of, train
from tracetui.comparison.result import Status
from tracetui.job.traces import open_trace
from tracetui.report.comparison import Comparison

CASES = {"diverged": [], "identical": []}
KEPT = []  # alive as the run ends


def diverges(script):
    CASES["diverged"].append(script)
    return script


def agrees(script):
    CASES["identical"].append(script)
    return script


def trained(model=None, **options):
    """With an eval pass after it, so that no step reads what happens next."""
    model = train(model, steps=2, **options)
    evaluate(model)
    return model


def save(checkpoint):
    torch.save(checkpoint, io.BytesIO())


def reseeded(is_b):
    with torch.random.fork_rng():
        torch.manual_seed(is_b)
        return mlp()


class Counting(nn.Linear):
    calls = 0

    def get_extra_state(self):
        return {"calls": self.calls, "generator": torch.Generator().manual_seed(id(self))}


@diverges
def reloads_another_snapshot(is_b, run):
    model, snapshots = mlp(), []
    trained(model, before_step=lambda _: snapshots.append(copy.deepcopy(model)))
    model.load_state_dict(snapshots[is_b].state_dict())


@diverges
def reloads_in_the_first_of_two_folds(is_b, run):
    reloads_another_snapshot(is_b, run)
    trained()


@diverges
def fills_a_new_model_after_training(is_b, run):
    trained()
    soup = mlp()
    soup.fc1.weight.data.fill_(is_b)


@diverges
def changes_a_copy_in_one_run_only(is_b, run):
    soup = copy.deepcopy(trained())
    if is_b:
        flip(soup.fc2.bias)


@diverges
def keeps_a_copy_of_another_step(is_b, run):
    model, kept = mlp(), []
    train(model, 4, lambda step: step == 1 + is_b and kept.append(copy.deepcopy(model)))


@diverges
def quantizes_in_another_way(is_b, run):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        kind = torch.float16 if is_b else torch.qint8
        torch.ao.quantization.quantize_dynamic(trained(), {nn.Linear}, kind)


@diverges
def changes_a_plain_weight_after_the_last_step(is_b, run):
    weight = torch.ones(3, requires_grad=True)
    for optimizer in torch.optim.SGD([weight]), torch.optim.Adam([weight]):
        weight.sum().backward()
        optimizer.step()
        run.step()
    weight.data.mul_(1 + is_b)


@diverges
def is_entered_by_a_method_with_another_name_for_self(is_b, run):
    class Encoder(nn.Sequential):
        def encode(model, x):
            return model[0](x) * (1 + is_b)

    Encoder(mlp()).encode(torch.ones(8))


@diverges
def gives_an_empty_module_a_weight(is_b, run):
    trained()
    nn.Module().temperature = nn.Parameter(torch.tensor(1.5 + is_b))


@diverges
def changes_an_unpickled_model(is_b, run):
    torch.save(trained(), file := io.BytesIO())
    file.seek(0)
    model = torch.load(file, weights_only=False)
    model.fc1.bias.data.add_(is_b)


@diverges
def changes_a_model_that_the_collector_frees(is_b, run):
    model = trained()
    model.fc1.weight.owner = model
    model.fc1.weight.data.mul_(1 + is_b)
    del model
    gc.collect(1)


@diverges
def changes_a_module_with_a_finalizer(is_b, run):
    class Closing(nn.Linear):
        def __del__(self):
            pass

    trained()
    module = Closing(2, 2)
    module.bias.data.add_(is_b)


@diverges
def casts_the_model_at_the_end(is_b, run):
    trained().to(torch.bfloat16 if is_b else torch.float32)


@diverges
def replaces_a_layer_at_the_end(is_b, run):
    model = trained()
    if is_b:
        model.fc2 = nn.Linear(16, 3)


@diverges
def swaps_two_models_at_the_end(is_b, run):
    one, other = trained(), trained()
    if is_b:
        one.fc1.bias.data, other.fc1.bias.data = other.fc1.bias.data, one.fc1.bias.data


@diverges
def counts_in_extra_state(is_b, run):
    trained(Counting(8, 4)).calls = int(is_b)


@diverges
def saves_a_plain_tensor_and_evaluates_in_one_run(is_b, run):
    model = train(steps=2)
    if is_b:
        evaluate(model)
    save({"scores": [torch.ones(2), np.full(3, is_b)]})


@diverges
def saves_a_plain_tensor_in_mid_run(is_b, run):
    trained(before_step=lambda step: save(torch.tensor([step * is_b])))


@diverges
def saves_after_the_last_manual_step(is_b, run):
    trained(before_step=lambda _: run.step())
    run.step()
    save({"average": torch.tensor([is_b])})


@diverges
def saves_bytes_under_a_key_like_a_generators(is_b, run):
    trained()
    save({"random_mask": torch.full((8,), is_b, dtype=torch.uint8)})


@diverges
def saves_after_an_update_by_hand_and_evaluates_in_one_run(is_b, run):
    model = mlp()
    for _ in range(2):
        model(torch.ones(8)).sum().backward()
        model.fc1.bias.data -= model.fc1.bias.grad
    if is_b:
        evaluate(model)
    save({"average": torch.tensor([is_b])})


@diverges
def saves_on_another_thread(is_b, run):
    trained()
    saver = threading.Thread(target=save, args=({"average": torch.tensor([is_b])},))
    saver.start()
    saver.join()


class Scaling(nn.Sequential):
    def __init__(self, scale):
        super().__init__(mlp())
        self.scale = scale

    def encode(self, x):
        return self[0](x) * self.scale

    def score(self, x):
        return float(self[0](x).sum()) * self.scale

    def _project(self, x):
        return x @ self[0].fc1.weight.T * self.scale


class Histogram(nn.Module):
    def __init__(self):
        super().__init__()
        self.counts = torch.zeros(3)

    def get_extra_state(self):
        return self.counts


def scripted(model):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.jit.script(model)


@diverges
def calls_a_method_after_training(is_b, run):
    model = trained(Scaling(1 + is_b))
    with torch.no_grad():
        model.encode(torch.ones(8))


@diverges
def calls_a_method_that_returns_a_number(is_b, run):
    with torch.no_grad():
        Scaling(1 + is_b).score(torch.ones(8))


@diverges
def is_entered_by_a_private_method(is_b, run):
    Scaling(1 + is_b)._project(torch.ones(8))


@diverges
def updates_functionally_after_an_optimizer(is_b, run):
    weights = {"bias": trained().fc1.bias.detach()}
    gradients = torch.func.grad(lambda each: each["bias"].sum())(weights)
    weights = {key: weights[key] - (1 + is_b) * gradients[key] for key in weights}


@diverges
def changes_a_module_of_extra_state_alone(is_b, run):
    trained()
    histogram = Histogram()
    histogram.counts.add_(1 + is_b)


@diverges
def keeps_a_module_of_extra_state_alone(is_b, run):
    KEPT.clear()
    trained()
    KEPT.append(Histogram())
    KEPT[0].counts.add_(1 + is_b)


@diverges
def changes_a_scripted_model_that_it_never_calls(is_b, run):
    trained()
    model = scripted(nn.Linear(2, 2))
    model.bias.data.add_(is_b)


@diverges
def enters_a_scripted_model_by_forward(is_b, run):
    evaluate(mlp())
    scripted(nn.LeakyReLU(0.1 + is_b)).forward(-torch.ones(3))


@diverges
def builds_a_module_from_a_trained_weight(is_b, run):
    model = trained()
    nn.Embedding.from_pretrained(model.fc1.weight.detach() * (1 + is_b))


@diverges
def builds_a_module_from_a_trained_model(is_b, run):
    class Merged(nn.Module):
        def __init__(self, model):
            super().__init__()
            self.weight = nn.Parameter(model.fc1.weight.detach() * (1 + is_b))

    Merged(trained())


@diverges
def builds_two_layers_in_another_order(is_b, run):
    model = nn.ModuleDict({name: nn.Linear(8, 8) for name in ("ba" if is_b else "ab")})
    model.forward = lambda x: model["b"](model["a"](x))[..., :4]
    trained(model)


@diverges
def saves_on_another_thread_in_mid_run(is_b, run):
    saver = threading.Thread(target=save, args=({"average": torch.tensor([is_b])},))
    train(steps=3, before_step=lambda step: step == 1 and (saver.start(), saver.join()))


def reloads_after_updates_by_hand(epoch):
    model, states = mlp(), []
    for _ in range(3):
        model(torch.ones(8)).sum().backward()
        model.fc1.bias.data -= model.fc1.bias.grad
        states.append(copy.deepcopy(model.state_dict()))
    model.load_state_dict(states[epoch])


@diverges
def undoes_its_last_update_by_hand(is_b, run):
    reloads_after_updates_by_hand(1 - is_b)


@agrees
def totals_times_in_a_vector(is_b, run):
    class Mean(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("totals", torch.zeros(2))

        def forward(self, seconds):
            self.totals += torch.stack([seconds, torch.ones(())])
            return self.totals[0] / self.totals[1]

    mean = Mean()
    train(steps=3, before_step=lambda _: mean(torch.tensor(0.1 + is_b)))


@agrees
def swaps_the_names_of_two_layers(is_b, run):
    layers = zip("ba" if is_b else "ab", (nn.Linear(8, 8), nn.Linear(8, 8)), strict=True)
    model = nn.Sequential(nn.Sequential(OrderedDict(layers)), mlp())
    save(trained(model).state_dict())


@agrees
def exports_to_torchscript_in_one_run(is_b, run):
    model = trained(nn.Linear(8, 4))
    return scripted(model) if is_b else None


@agrees
def builds_modules_that_it_never_uses(is_b, run):
    before, _ = reseeded(is_b), reseeded(is_b)
    model = trained(before_step=lambda _: reseeded(is_b))
    return before, copy.deepcopy(before), model, copy.deepcopy(reseeded(is_b))


@agrees
def builds_an_unused_model_whose_constructor_sets_its_weights(is_b, run):
    class Initialised(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([nn.Linear(2, 2) for _ in range(2)])
            self.apply(lambda each: [nn.init.constant_(p, is_b) for p in each.parameters()])

    trained()
    Initialised()


@agrees
def leaves_the_memory_of_an_unused_model_unwritten(is_b, run):
    torch.full((64, 64), float(is_b))
    unused = nn.utils.skip_init(nn.Linear, 64, 64)
    return trained(), unused


@agrees
def trains_a_traced_model_and_drops_the_original(is_b, run):
    model = torch.fx.symbolic_trace(originals := mlp())
    originals = [originals]
    train(model, 4, lambda step: step > is_b and originals.clear())


@agrees
def keeps_more_snapshots_in_one_run(is_b, run):
    model, kept = mlp(), []
    trained(model, before_step=lambda step: step >= is_b and kept.append(copy.deepcopy(model)))


@agrees
def evaluates_a_copy_at_other_steps(is_b, run):
    model = mlp()

    def evaluate_copy(step):
        if step == 1 + is_b:
            (other := reseeded(False)).load_state_dict(model.state_dict())
            evaluate(other)

    train(model, steps=5, before_step=evaluate_copy)


@agrees
def collects_garbage_at_other_times(is_b, run):
    def leave_garbage(step):
        other = reseeded(False)
        other.fc1.weight.data.fill_(step)
        other.fc1.cycle = [other.fc1]
        del other
        gc.collect(1) if is_b else None

    train(steps=4, before_step=leave_garbage)


@agrees
def collects_the_first_fold_at_another_time(is_b, run):
    first = train(steps=2)
    first = None if is_b else first
    train(steps=2)


@agrees
def has_one_more_field_in_front(is_b, run):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for *_, x in torch.utils.data.DataLoader([(*[at] * is_b, torch.ones(8)) for at in range(2)]):
        model(x).sum().backward()
        optimizer.step()


@agrees
def has_a_generator_in_extra_state(is_b, run):
    trained(Counting(8, 4))


@agrees
def saves_by_the_clock(is_b, run):
    model = mlp()
    train(model, 4, lambda step: step % 2 == is_b and save(model.state_dict()))
    if is_b:
        save(model.state_dict())


@agrees
def saves_generators_and_numbers(is_b, run):
    states = [
        torch.Generator().manual_seed(int(is_b)).get_state(),
        np.random.RandomState(int(is_b)).get_state(),
        np.random.default_rng(int(is_b)).bit_generator.state,
        random.Random(is_b).getstate(),
    ]
    save({"model": trained(), "states": states, "seconds": 1.5 + is_b, "path": f"run{is_b}"})


@pytest.mark.parametrize(
    ("script", "verdict"),
    [pytest.param(each, name, id=each.__name__) for name in CASES for each in CASES[name]],
)
def test_the_verdict_follows_what_the_runs_yield(recorded, script, verdict):
    a, again, b = (
        recorded(lambda run, is_b=name == "b": script(is_b, run), "step", name)
        for name in ("a", "again", "b")
    )
    KEPT.clear()
    assert summary_of(a, again).verdict == "identical"
    assert [summary_of(*pair).verdict for pair in ((a, b), (b, a))] == [verdict] * 2


def origin_path(node):
    following = [child for child in node.children if child.status is Status.ORIGIN]
    return [node.label, *(origin_path(following[0]) if following else ())]


@pytest.mark.parametrize("level", LEVELS)
def test_a_final_state_is_named_and_is_in_the_tree(recorded, level):
    paths = [
        recorded(lambda run, is_b=is_b: reloads_another_snapshot(is_b, run), level, str(is_b))
        for is_b in (False, True)
    ]
    comparison = Comparison(*map(open_trace, paths))
    summary, first = comparison.summary, comparison.summary.first
    assert summary.headline == "The runs diverge in the final state of Sequential, at fc1.weight."
    assert (first.module, first.tensor) == ("fc1", "weight")
    assert "test_yields.py" in first.source
    assert "B's bits are those of fc1.weight after step 0" in summary.cause.evidence
    path = origin_path(comparison.tree(first.step, 0))
    assert (path[2], path[-1]) == ("final state", "weight")
    assert summary_of(*paths, ignore=["fc*"]).verdict == "identical"
    assert summary_of(*paths, steps=(0, 2)).verdict == "identical"


def test_a_saved_tensor_is_named_by_its_step_key_and_line(compared):
    def script(is_b, _):
        train(before_step=lambda step: save({"ema": {"w": torch.tensor([step > 2 and is_b])}}))

    summary = compared(script)
    assert (summary.first.step, summary.first.tensor, summary.first.healed) == (2, "ema.w", False)
    assert "test_yields.py" in summary.first.source
    assert "in what they save (ema.w)" in summary.headline


def test_single_numbers_that_differ_in_a_module_never_called_are_no_proof(recorded):
    def script(increment):
        average = nn.Module()
        average.register_buffer("scale", torch.zeros(()))
        trained(before_step=lambda _: increment and average.scale.add_(increment))

    a, again, b, unchanged = (
        recorded(lambda _, each=each: script(each), "step", str(at))
        for at, each in enumerate((1, 1, 2, 0))
    )
    assert summary_of(a, again).verdict == "identical"
    assert summary_of(a, unchanged).verdict == "inconclusive"
    assert "other values in Module.scale" in summary_of(a, b).headline
    assert summary_of(a, b, ignore=["scale"]).verdict == "identical"


@pytest.mark.parametrize(
    ("file", "steps_of_b", "verdict"),
    [
        ("best.pt", (0, 1, 2), "inconclusive"),
        ("best.pt", (2,), "inconclusive"),
        ("best.safetensors", (0, 2), "inconclusive"),
        ("best.pt", (1,), "identical"),
        ("best.pt", (), "identical"),
        ("step-{}.pt", (0, 2), "identical"),
        ("step-{}/model.pt", (0, 2), "identical"),
    ],
)
def test_a_file_that_both_runs_write_must_be_of_one_step(
    recorded, tmp_path, file, steps_of_b, verdict
):
    is_torch = file.endswith(".pt")
    write = torch.save if is_torch else pytest.importorskip("safetensors.torch").save_file

    def script(side, steps):
        def keep(step):
            if step in steps:
                path = tmp_path / side / file.format(step)
                path.parent.mkdir(parents=True, exist_ok=True)
                write(model.state_dict(), path)

        train(model := mlp(), 4, keep)

    a = recorded(lambda _: script("a", (0, 1)), "step", "a")
    b = recorded(lambda _: script("b", steps_of_b), "step", "b")
    summary = summary_of(a, b)
    assert summary.verdict == verdict
    if verdict == "inconclusive":
        assert "after 1 update in A, and after 2 in B" in summary.headline
        waived = summary_of(a, b, ignore=[file])
        assert waived.verdict == "identical" and "matched no" not in str(waived.waived)
