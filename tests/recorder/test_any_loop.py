"""Loops that no known optimizer drives: their steps, and the verdict on them."""

import contextlib
import weakref

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, grad_and_value, jacfwd, vmap
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import recorder
from recorder.core import plain_loop, variables
from recorder.core import steps as open_steps
from tests.training import CLOSE_LEVELS, mlp, records_in, steps_in, summary_of, train
from tracetui.job.traces import open_trace
from tracetui.trace.metadata import EndKind
from tracetui.trace.records import Kind

STEPS = 3
levels = pytest.mark.parametrize(
    "level", ["step", *(pytest.param(each, marks=pytest.mark.slow) for each in CLOSE_LEVELS)]
)


def loss_of(model):
    return model(torch.randn(4, 8)).square().mean()


# Each takes the learning rate of every step, and returns the tensors that it ends with.


def through_data(rates):
    model = mlp()
    for rate in rates:
        model.zero_grad()
        loss_of(model).backward()
        for weight in model.parameters():
            weight.data -= rate * weight.grad
    return list(model.parameters())


def accumulated_with_evaluation(rates):
    model = mlp()
    batches = iter(DataLoader(torch.randn(4 * len(rates), 8), 2))
    for rate in rates:
        with torch.no_grad():
            model(torch.ones(8))
        for _ in range(2):
            model(next(batches)).sum().backward()
        with torch.no_grad():
            weights = list(model.parameters())
            torch._foreach_add_(weights, [each.grad for each in weights], alpha=-rate)
        model.zero_grad()
    return weights


def in_gradient_hooks(rates):
    model = mlp()

    def update(weight):
        weight.data.sub_(weight.grad, alpha=rate)
        weight.grad = None

    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(update)
    for rate in rates:  # noqa: B007
        loss_of(model).backward()
    return list(model.parameters())


class Momentum:
    def __init__(self, weights):
        self.weights = list(weights)
        self.velocities = [torch.zeros_like(each) for each in self.weights]

    @torch.no_grad()
    def step(self, rate):
        for weight, velocity in zip(self.weights, self.velocities, strict=True):
            weight -= rate * velocity.mul_(0.9).add_(weight.grad)
            weight.grad = None


def plain_class(rates):
    model = mlp()
    optimizer = Momentum(model.parameters())
    for rate in rates:
        loss_of(model).backward()
        optimizer.step(rate)
    return optimizer.weights


def plain_tensors(rates):
    weight, bias = torch.randn(3, requires_grad=True), torch.zeros((), requires_grad=True)
    for rate in rates:
        for _ in range(2):  # an input that requires a gradient is no weight
            (torch.randn(3, requires_grad=True) @ weight + bias).square().backward()
        with torch.no_grad():
            weight -= rate * weight.grad
            bias.detach().numpy()[...] -= 0.1 * bias.grad.numpy()
        weight.grad = bias.grad = None
    return [weight, bias]


def new_tensors(rates):
    weight = torch.randn(3, requires_grad=True)
    for rate in rates:
        (gradient,) = torch.autograd.grad((torch.randn(3) @ weight).square(), weight)
        weight = (weight - rate * gradient).detach().requires_grad_()
    return [weight]


def functional(rates):
    model = mlp()

    def step(weights, batch, rate):
        loss = lambda weights: functional_call(model, weights, batch).square().mean()  # noqa: E731
        gradients, _ = grad_and_value(loss)(weights)
        return {name: weights[name] - rate * gradients[name] for name in weights}

    state = {"weights": {name: each.detach() for name, each in model.named_parameters()}}
    for batch, rate in zip(DataLoader(torch.randn(4 * len(rates), 8), 4), rates, strict=False):
        state["weights"] = step(state["weights"], batch, rate)
    return list(state["weights"].values())


def per_sample(rates):
    weights = [torch.randn(3), torch.randn(3)]
    loss = lambda weights, x: (x * weights[0] + weights[1]).square().sum()  # noqa: E731
    for rate in rates:
        gradients = vmap(grad(loss), in_dims=(None, 0))(weights, torch.randn(4, 3))
        weights = [w - rate * g.mean(0) for w, g in zip(weights, gradients, strict=True)]
    return weights


def never_detached(rates):
    weight = torch.randn(3, requires_grad=True)
    for rate in rates:
        weight = weight - rate * torch.autograd.grad(weight.sin().sum(), weight)[0]
    return [weight]


def forward_mode(rates):
    weight = torch.randn(3)
    for rate in rates:
        weight = weight - rate * jacfwd(torch.linalg.norm)(weight)
    return [weight]


def new_parameters(rates):
    model = nn.Linear(8, 2)
    for rate in rates:
        checkpoint(model, torch.randn(8, requires_grad=True), use_reentrant=True).sum().backward()
        model.weight = nn.Parameter(model.weight.data - rate * model.weight.grad)
    return [model.weight]


def beside_an_optimizer(rates):
    model, scale = mlp(), torch.ones((), requires_grad=True)
    optimizer = torch.optim.SGD(model.parameters())
    for rate in rates:
        (loss_of(model) * scale).backward()
        optimizer.step()
        scale.data -= rate * scale.grad
    return [scale]


class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
        self.table = nn.Parameter(self.scaled(torch.randn(8, 8)))

    def scaled(self, tensor):
        return tensor / self.first.weight.shape[0]

    def forward(self, x, scale=1.0):
        return self.second(self.first(self.first(x))) * scale

    def encode(self, x, scale):
        return F.linear(x, self.table) * scale

    def decode(self, count, scale):
        return self.second(self.first(torch.randn(count, 8))) * scale

    def predict(self, scales):
        return [self.forward(torch.randn(8), scale) for scale in scales]

    def training_step(self, x):
        return self.decode(2, 1.0).sum() + self.encode(x, 1.0).sum()

    def fit(self, rates):
        for rate in rates:
            self.training_step(torch.randn(8)).backward()
            Momentum(self.parameters()).step(rate)
        return list(self.parameters())


def inside_a_method(rates):
    return Coder().fit(rates)


def inference(call, *, is_grad_enabled=True):
    def run(scales):
        model, softmax = Coder(), nn.Softmax(-1)
        with torch.set_grad_enabled(is_grad_enabled):
            results = []
            for scale in scales:
                results.append(call(model, scale))
                softmax(results[-1])
        return results

    return run


LOOPS = {
    each.__name__: each
    for each in (
        *(through_data, accumulated_with_evaluation, in_gradient_hooks, plain_class),
        *(plain_tensors, new_tensors, functional, per_sample, inside_a_method),
        *(never_detached, forward_mode, new_parameters, beside_an_optimizer),
    )
} | {
    "call": inference(lambda model, scale: model(torch.randn(8), scale), is_grad_enabled=False),
    "call_with_gradients": inference(lambda model, scale: model(torch.randn(8), scale)),
    "forward": inference(lambda model, scale: model.forward(torch.randn(8), scale)),
    "encode": inference(lambda model, scale: model.encode(torch.randn(8), scale)),
    "decode": inference(lambda model, scale: model.decode(2, scale)),
    "predict": lambda scales: Coder().predict(scales),
    "vmap": lambda scales: [vmap(lambda x, s=s: x * s)(torch.randn(2, 8)) for s in scales],
}


@levels
@pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)
def test_a_loop_has_its_steps_and_a_change_in_the_last_is_found(recorded, loop, level):
    rates, results = [0.1] * STEPS, []
    torch.manual_seed(0)
    expected = loop(rates)
    a = recorded(lambda _: results.extend(loop(rates)), level)
    assert all(torch.equal(x, y) for x, y in zip(expected, results, strict=True))
    same = summary_of(a, recorded(lambda _: loop(rates), level, "b"))
    assert (same.verdict, same.compared.steps) == ("identical", STEPS)
    changed = summary_of(a, recorded(lambda _: loop([*rates[:-1], 0.2]), level, "b"))
    assert (changed.verdict, changed.first.step) == ("diverged", STEPS - 1)


@levels
@pytest.mark.parametrize("loop", [through_data, plain_tensors, new_tensors, functional])
def test_another_rate_is_found_in_its_own_step(compared, loop, level):
    first = compared(lambda is_b, _: loop([0.1, 0.2 if is_b else 0.1, 0.1]), level).first
    assert (first.step, first.phase) == (1, "optimizer")


def test_a_last_functional_update_that_no_variable_holds_is_no_proof(compared):
    def script(is_b, _):
        weight = torch.ones(3)
        for _ in range(STEPS):
            weight = weight - 0.1 * grad(torch.linalg.norm)(weight)
        return weight - is_b * grad(torch.linalg.norm)(weight)

    assert compared(script).verdict == "inconclusive"


def saliency_maps(count):
    for size in range(1, count + 1):
        torch.ones(size, requires_grad=True).sum().backward()


@pytest.mark.slow
def test_gradients_of_inputs_do_not_search_the_dataset_at_every_pass(recorded, monkeypatch):
    visits, parts = [], variables._parts
    monkeypatch.setattr(variables, "_parts", lambda value: visits.append(id(value)) or parts(value))

    def script(_):
        dataset = [[index] for index in range(500)]
        saliency_maps(100)
        assert 0 < visits.count(id(dataset[-1])) < 25

    recorded(script, "step")


@pytest.mark.slow
def test_weights_behind_a_dataset_are_found_after_many_other_passes(compared):
    def script(is_b, _):
        saliency_maps(20)
        held = {"dataset": list(range(500)), "weight": torch.ones(3)}
        for rate in 0.1, 0.1, 0.1 + is_b:
            held["weight"] = held["weight"] - rate * grad(torch.linalg.norm)(held["weight"])

    assert compared(script).verdict == "diverged"


@pytest.fixture(params=["in memory", "in a file"])
def held(request, monkeypatch):
    if request.param == "in a file":
        monkeypatch.setattr(open_steps, "PART_RECORDS", 20)


@levels
def test_what_precedes_an_optimizers_first_update_is_in_step_0(recorded, level, held):
    def script(_):
        model = mlp()
        for _ in range(4):
            model(torch.ones(8))
        through_data([0.1] * 4)
        train(model, steps=2)

    steps = steps_in(recorded(script, level))
    assert [len(records_in(step, Kind.LOSS)) for step in steps] == [5, 1]
    assert sum(not record.nested for record in records_in(steps[0], Kind.INPUT)) == 9


def test_several_updates_before_a_step_by_hand_are_one_step(recorded, held):
    def script(run):
        for _ in range(2):
            through_data([0.1] * 3)
            run.step()

    assert [len(records_in(step, Kind.LOSS)) for step in steps_in(recorded(script))] == [3, 3]


def test_an_evaluation_of_any_length_waits_for_an_optimizer_that_exists(recorded, monkeypatch):
    monkeypatch.setattr(plain_loop, "MOST_HELD_FORWARDS", 2)

    def script(_):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(5):
            model(torch.ones(8))
        loss_of(model).backward()
        optimizer.step()

    assert len(steps_in(recorded(script))) == 1


@levels
def test_the_outputs_of_weights_that_are_replaced_later_count(compared, level, held):
    def script(is_b, _):
        model = mlp()
        for scale in 1.0 + is_b, 3.0:
            nn.init.constant_(model.fc1.weight, scale)
            for _ in range(3):
                model(torch.ones(8))

    summary = compared(script, level)
    assert (summary.first.step, summary.compared.steps) == (0, 6)


@pytest.mark.parametrize("loop", ["through_data", "call"])
def test_the_window_of_close_steps_holds(recorded, loop, held):
    steps = steps_in(recorded(lambda _: LOOPS[loop]([0.1] * 4), "kernel", steps="2:3"))
    assert [max(record.level for record in step.records) for step in steps] == [0, 0, 2, 0]


@pytest.mark.parametrize(("loop", "stops"), [("through_data", True), ("call", False)])
def test_max_steps_limits_the_trace(tmp_path, loop, stops):
    stopping = pytest.raises(SystemExit) if stops else contextlib.nullcontext()
    with stopping, recorder.record(tmp_path / "a", max_steps=2):
        LOOPS[loop]([0.1] * 5)
    assert [step.complete for step in steps_in(tmp_path / "a")] == [True, True]
    assert open_trace(tmp_path / "a").ranks[0].ending.kind is EndKind.MAX_STEPS


def test_the_steps_before_an_exception_are_kept(tmp_path):
    with pytest.raises(TypeError), recorder.record(tmp_path / "a"):
        through_data([0.1, 0.1, None])
    assert [step.complete for step in steps_in(tmp_path / "a")] == [True, True, False]


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_model_that_the_script_deletes_is_freed(tmp_path, by_hand):
    def script():
        model, scale = nn.Linear(2, 2), torch.ones(2, requires_grad=True)
        optimizer = None if by_hand else torch.optim.SGD([*model.parameters(), scale], lr=0.1)
        for _ in range(2):
            model(scale).sum().backward()
            model.bias.data.sub_(model.bias.grad) if by_hand else optimizer.step()
        nn.Linear(2, 2)(torch.ones(2))
        weight = weakref.ref(model.weight)
        del model, optimizer
        return weight() is None

    torch.optim.SGD([torch.ones(1)])  # the first one imports much, which keeps its callers' frames
    with recorder.record(tmp_path / "a"):
        assert script()
