"""What real training does, and what the records say about it."""

import dataclasses
import threading
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from recorder.torch_compat import eager as private
from tests.training import (
    CLOSE_LEVELS,
    LEVELS,
    batches,
    flip,
    mlp,
    place,
    records_in,
    steps_in,
    train,
    update,
)
from tracetui.trace.records import Kind

levels = pytest.mark.parametrize("level", LEVELS)


def called(step):
    return [(record.model, record.module) for record in records_in(step, Kind.INPUT)]


def test_an_op_has_its_module_line_types_and_scalars(recorded):
    class Scale(nn.Module):
        def forward(self, x):
            return x.clamp(min=0.25)

    step = steps_in(recorded(lambda _: train(mlp(scale=Scale())), "kernel"))[1]
    ops = [record for record in records_in(step, Kind.OP) if record.module == "scale"]
    line = f"tests/recorder/test_capture.py:{Scale.forward.__code__.co_firstlineno + 1}"
    assert {(op.phase.value, op.source) for op in ops} == {("forward", line), ("backward", line)}
    assert ops[0].name == "aten.clamp"
    assert [(slot.name, slot.dtype, slot.shape, slot.device) for slot in ops[0].inputs] == [
        ("self", "float32", (5, 16), "cpu"),
        ("min", "float", (), ""),
    ]
    optimizer_ops = [op for op in records_in(step, Kind.OP) if op.name == "aten.addcdiv_"]
    assert [op.module for op in optimizer_ops] == ["fc1", "fc1", "fc2", "fc2"]


def test_every_module_has_gradients_in_and_out_despite_in_place_ops(recorded):
    def script(_):
        model = mlp(wide=nn.Linear(16, 16), relu=nn.ReLU(inplace=True))
        update(
            model, torch.optim.SGD(model.parameters()), (torch.ones(2, 5, 8), torch.ones(2, 5, 4))
        )

    (step,) = steps_in(recorded(script))
    entered = [record.module for record in records_in(step, Kind.GRAD_OUTPUT)]
    assert entered == ["", "fc2", "relu", "wide", "act", "fc1"]
    left = [record.module for record in records_in(step, Kind.GRAD_INPUT)]
    assert left == ["fc2", "relu", "wide", "act"]


@pytest.mark.parametrize("level", CLOSE_LEVELS)
@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_is_the_backward_phase(compared, level, reentrant):
    class Flaky(nn.Module):
        def __init__(self, upset):
            super().__init__()
            self.upset, self.calls = upset, 0

        def forward(self, x):
            doubled = x * 2
            self.calls += 1
            if self.upset and self.calls == 4:
                flip(doubled)
            return doubled

    class Block(nn.Module):
        def __init__(self, upset):
            super().__init__()
            self.inner = nn.Sequential(Flaky(upset), nn.Linear(16, 16))

        def forward(self, x):
            return checkpoint(self.inner, x, use_reentrant=reentrant)

    first = compared(lambda is_b, _: train(mlp(block=Block(is_b))), level).first
    assert place(first) == (1, "backward", "block.inner.0")


def test_names_leave_out_wrappers_and_tell_models_apart(recorded):
    def script(_):
        first = nn.DataParallel(nn.Sequential(OrderedDict(a=checkpoint_wrapper(nn.Linear(8, 8)))))
        second = nn.Sequential(OrderedDict(b=nn.Linear(8, 8)))
        nn.MSELoss()(second(first(torch.ones(8))), torch.ones(8)).backward()
        torch.optim.SGD(second.parameters()).step()

    assert called(steps_in(recorded(script))[0]) == [
        ("Sequential", ""),
        ("Sequential", "a"),
        ("Sequential#2", ""),
        ("Sequential#2", "b"),
        ("MSELoss", ""),
        ("Sequential", "a"),  # recomputed
    ]


def test_models_take_the_names_given_and_are_covered_even_if_never_run(recorded):
    student, teacher = mlp(), nn.Linear(2, 2)
    path = recorded(lambda _: train(student), model={"student": student, "teacher": teacher})
    state = records_in(steps_in(path)[0], Kind.STATE)
    assert {(record.model, record.phase.value) for record in state} == {
        (model, phase) for model in ("student", "teacher") for phase in ("init", "optimizer")
    }


def test_keywords_and_nested_results_are_read(recorded):
    @dataclasses.dataclass
    class Result:
        loss: torch.Tensor
        extras: dict

    class Net(nn.Linear):
        def forward(self, *, features):
            hidden = super().forward(features["x"])
            return Result(hidden.sum(), {"states": [hidden, (hidden * 2, None)]})

    def script(_):
        model = Net(8, 2)
        model(features={"x": torch.ones(8)}).loss.backward()
        torch.optim.SGD(model.parameters()).step()

    (step,) = steps_in(recorded(script))
    assert records_in(step, Kind.INPUT)[0].inputs[0].name == "features.x"
    assert [slot.name for slot in records_in(step, Kind.OUTPUT)[0].outputs][:3] == [
        "output 0.loss",
        "output 0.extras.states[0]",
        "output 0.extras.states[1][0]",
    ]


@levels
@pytest.mark.filterwarnings("ignore:.*(fork|worker).*")
def test_loader_workers_record_nothing_and_their_batches_are_compared(compared, level):
    def script(is_b, _, fault=False):
        inputs, targets = torch.randn(12, 8), torch.randn(12, 4)
        targets[7] += fault and is_b
        loader = DataLoader(TensorDataset(inputs, targets), 3, num_workers=2 if is_b else 0)
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters())
        for batch in loader:
            update(model, optimizer, batch)

    summary = compared(script, level)
    assert (summary.verdict, summary.compared.steps) == ("identical", 4)
    first = compared(lambda is_b, run: script(is_b, run, fault=True), level).first
    assert (first.step, first.phase) == (2, "data")


@levels
def test_sparse_gradients_and_bfloat16_autocast(compared, level):
    def script(is_b, _, fault=False):
        model = nn.Sequential(nn.Embedding(9, 8, sparse=True), mlp())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(3):
            optimizer.zero_grad()
            with torch.autocast("cpu"):
                loss = model(torch.tensor([1, 1, step])).float().sum()
            loss.backward()
            if fault and is_b and step == 1:
                flip(model[0].weight.grad._values())
            optimizer.step()

    assert compared(script, level).verdict == "identical"
    assert compared(lambda is_b, run: script(is_b, run, fault=True), level).first.step == 1


@levels
def test_lazy_modules_meta_tensors_and_function_transforms_pass(compared, level):
    def script(is_b, _):
        nn.Linear(2, 2, device="meta")(torch.empty(2, device="meta"))
        model = mlp(lazy=nn.LazyLinear(16))
        model(torch.ones(8))
        torch.func.vmap(torch.func.grad(lambda x: model(x).sum()))(torch.ones(3, 8))
        torch.fx.symbolic_trace(mlp())
        train(model, steps=2)

    assert compared(script, level).verdict == "identical"


@levels
def test_a_gradient_penalty_is_followed(compared, level):
    def script(is_b, _):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters())
        for step, (inputs, _) in enumerate(batches(3)):
            inputs = inputs.clone().requires_grad_()
            (slope,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
            (slope.square().sum() * (2 if is_b and step == 1 else 1)).backward()
            optimizer.step()

    first = compared(script, level).first
    assert (first.step, first.phase) == (1, "forward")


@levels
def test_training_on_another_thread_is_recorded(recorded, level):
    def script(_):
        thread = threading.Thread(target=train)
        thread.start()
        thread.join()

    steps = steps_in(recorded(script, level))
    assert len(steps) == 6
    assert bool(records_in(steps[1], Kind.OP)) == (level == "kernel")


@levels
def test_compiled_code_keeps_its_graphs_and_bits(recorded, level):
    if level == "kernel" and not private.MODES_ALLOW_COMPILING:
        pytest.skip("this torch does not compile under a dispatch mode")

    def run(_=None):
        torch.compiler.reset()
        torch.manual_seed(0)
        graphs = []

        def backend(graph, inputs):
            graphs.append(len(graph.graph.nodes))
            return graph

        class Broken(nn.Module):
            def forward(self, x):
                torch._dynamo.graph_break()
                return x.sin()

        model = mlp(block=nn.Sequential(nn.Linear(16, 16), Broken(), nn.Linear(16, 16)))
        model.block = torch.compile(model.block, backend=backend)
        train(torch.compile(model, backend=backend), steps=3)
        results.append((graphs, [each.tolist() for each in model.parameters()]))

    results = []
    path = recorded(run, level)
    run()
    assert results[0][0] and results[0] == results[1]
    assert called(steps_in(path)[2])[0] == ("Sequential", "")


def test_an_averaged_models_count_is_state(recorded):
    def script(_):
        model = mlp()
        average = torch.optim.swa_utils.AveragedModel(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(4):
            update(model, optimizer, (torch.ones(5, 8), torch.ones(5, 4)))
            average.update_parameters(model)
        return average

    kept = []
    steps = steps_in(recorded(lambda run: kept.append(script(run)), "step"))
    for step in steps[1:4]:
        names = [(record.module, record.name) for record in records_in(step, Kind.STATE)]
        assert names.count(("", "n_averaged")) == 1
        assert names.count(("fc1", "weight")) == 2
