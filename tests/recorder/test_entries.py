"""The hooks that see methods, transforms and `step_on` functions, and what they leave alone."""

import sys

import pytest
import torch
from torch import nn
from torch.func import grad, vmap

import recorder
from tests.recorder.test_any_loop import LOOPS, Coder, Momentum, plain_class
from tests.training import mlp, records_in, steps_in, train
from tracetui.cli import main
from tracetui.trace.records import Kind

SCRIPT = """
import torch

def relax(field, rate):
    return field + rate * field.roll(1)

field = torch.arange(4.0)
for rate in 0.1, 0.1, 0.1:
    field = relax(field, rate)
"""


def losses_by_step(path):
    return [len(records_in(step, Kind.LOSS)) for step in steps_in(path) if step.complete]


def epoch(model, depth=0):
    if depth:
        return epoch(model, depth - 1)
    return train(model, steps=2)


def test_step_on_a_function_counts_its_outermost_calls(recorded):
    path = recorded(lambda _: [epoch(mlp(), depth=2) for _ in range(3)], step_on="epoch")
    assert losses_by_step(path) == [2, 2, 2]


@pytest.mark.parametrize("name", ["step", "Momentum.step", "test_any_loop:Momentum.step"])
def test_step_on_a_method(recorded, name):
    assert losses_by_step(recorded(lambda _: plain_class([0.0] * 3), step_on=name)) == [1, 1, 1]


@pytest.mark.parametrize("name", ["torch.optim.Adam.step", "Sequential.forward"])
def test_step_on_what_runs_inside_an_update_or_a_call(recorded, name):
    steps = steps_in(recorded(lambda _: train(steps=3), step_on=name))
    assert sum(step.complete for step in steps) == 3


def test_a_call_that_raises_ends_no_step(recorded):
    def script(_):
        with pytest.raises(TypeError):
            Momentum([torch.ones(1)]).step(0.1)
        plain_class([0.1])

    assert losses_by_step(recorded(script, step_on="Momentum.step")) == [1]


def test_a_name_that_is_never_called_is_reported_with_its_namesakes(recorded, capsys):
    assert not losses_by_step(recorded(lambda _: plain_class([0.1]), step_on="Solver.step"))
    message = capsys.readouterr().err
    assert "Solver.step ended no step" in message
    assert "test_any_loop.Momentum.step" in message


def test_what_is_no_name_is_refused(tmp_path):
    with pytest.raises(ValueError, match="step_on takes a name"):
        recorder.record(tmp_path / "a", step_on="step()")


def test_step_on_a_function_of_the_script(tmp_path, python, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in ("a", SCRIPT), ("b", SCRIPT), ("c", SCRIPT.replace("0.1:", "0.2:")):
        (tmp_path / "relax.py").write_text(text)
        assert main(["record", "-o", name, "--step-on", "relax", "--", python, "relax.py"]) == 0
    assert len(steps_in(tmp_path / "a")) == 3
    assert [main(["a", other, "--export", "-"]) for other in "bc"] == [0, 1]


def test_a_debuggers_hook_is_kept_and_no_hook_is_left(compared):
    def debugger(*_):
        return None

    before, code = (sys.gettrace(), sys.getprofile()), nn.Module.__getattr__.__code__
    sys.settrace(debugger)
    try:
        first = compared(lambda is_b, _: LOOPS["encode"]([1.0, 1.0 + is_b])).first
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(before[0])
    assert (first.step, sys.getprofile(), nn.Module.__getattr__.__code__) == (1, before[1], code)


def test_a_trial_through_a_method_precedes_the_start(compared):
    def script(is_b, _):
        coder, weights = Coder(), Coder().state_dict()
        if is_b:
            nn.init.zeros_(coder.table)
            coder.encode(torch.ones(8), 1.0)
        coder.load_state_dict(weights)
        optimizer = torch.optim.SGD(coder.parameters())
        coder.training_step(torch.ones(8)).backward()
        optimizer.step()

    summary = compared(script)
    assert (summary.verdict, summary.notes) == ("identical", ())


def test_scripting_and_tracing_work_while_recording(recorded):
    def script(_):
        model = mlp()
        for other in torch.fx.symbolic_trace(model), torch.jit.script(model):
            assert torch.equal(other.forward(torch.ones(8)), model.forward(torch.ones(8)))

    recorded(script)


@pytest.mark.slow
def test_dynamo_captures_the_same_graphs(recorded):
    def script(_=None):
        def backend(graph, _):
            graphs.append(graph.code)
            return graph

        torch.compiler.reset()
        model = Coder()
        encode = lambda x: model.encode(x, 2.0).sum()  # noqa: E731
        for function in encode, model.forward, grad(encode), vmap(grad(encode)):
            torch.compile(function, backend=backend, fullgraph=True)(torch.ones(8, 8))

    graphs = []
    script()
    expected, graphs = graphs, []
    recorded(script)
    assert graphs == expected
