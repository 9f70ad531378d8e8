"""Kernels that the dispatcher does not see, and custom ops, which it does."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import recorder
from recorder.probes.ops.mode_effects import RECOMPILED
from recorder.torch_compat.eager import MODES_ALLOW_COMPILING
from recorder.torch_compat.inductor import generated_arguments
from tests.training import flip, mlp, place, records_in, steps_in, summary_of, train
from tracetui.job.traces import open_trace
from tracetui.trace.records import Kind, Role

SCRIPT = Path(__file__).parents[1] / "scripts" / "triton_layer.py"


class Through(nn.Module):
    """A layer whose value comes from `function`, with a straight-through gradient."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return x - x.detach() + self.function(x.detach())


def train_through(function, is_faulty):
    """`function(x, fault)` gets a true `fault` at step 2 of the faulty run."""
    now = []
    layer = Through(lambda x: function(x, is_faulty and now[-1] == 2))
    train(mlp(custom=layer), steps=4, before_step=now.append)


def named(path, name):
    return [each for each in records_in(steps_in(path)[0], Kind.OP) if each.name == name]


def names(slots, role=Role.TENSOR):
    return [slot.name for slot in slots if slot.role is role]


@pytest.fixture
def triton(monkeypatch):
    """Triton with its interpreter on. Kernels look `tl` up among this module's globals."""
    module = pytest.importorskip("triton", reason="Triton is not installed")
    if module.__version__.startswith("3.2."):
        pytest.skip("this Triton's interpreter launches kernels otherwise than its compiler")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setitem(globals(), "tl", module.language)
    return module


tl = put = None


@pytest.mark.slow
def test_a_triton_kernel_with_a_fault_is_named(triton, tmp_path):
    tracetui = [sys.executable, "-m", "tracetui"]
    for name, byte in ("good", "17"), ("same", "201"), ("bad", "17"):
        record = ["record", "-o", tmp_path / name, "--level", "kernel", "--"]
        command = ["env", f"MALLOC_PERTURB_={byte}", sys.executable, SCRIPT, name]
        subprocess.run([*tracetui, *record, *command], check=True)
    assert summary_of(tmp_path / "good", tmp_path / "same").verdict.value == "identical"
    export = [tmp_path / "good", tmp_path / "bad", "--export", "-", "--format", "json"]
    first = json.loads(subprocess.run([*tracetui, *export], capture_output=True).stdout)["first"]
    assert (first["step"], first["module"], first["op"]) == (2, "1", "double_kernel")
    assert (first["tensor"], first["inputs_match"]) == ("out_ptr", True)
    assert "triton_layer.py" in first["source"]


def test_a_triton_launch_has_its_pointers_grid_and_constants(triton, recorded, monkeypatch):
    @triton.jit
    def store_at(pointer, at, value):
        tl.store(pointer + at, value)

    monkeypatch.setitem(globals(), "put", store_at)

    @triton.jit
    def mix(x, total, out, n, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        source = x + at
        value = tl.load(source, mask=at < n)
        tl.atomic_add(total + at, value)
        put(out, at, value.to(x.dtype.element_ty))

    asked = []

    def grid(meta):
        asked.append(meta["BLOCK"])
        return (8 // meta["BLOCK"],)

    def script(run):
        out = torch.ones(8)
        mix[grid](torch.arange(8.0), torch.zeros(8), out, 8, BLOCK=4)
        run.mark("out", out)
        run.step()

    path = recorded(lambda run: (run.step(), script(run)), "kernel")
    ops = records_in(steps_in(path)[1], Kind.OP)
    launch = ops[-1]
    assert (launch.name, asked) == ("mix", [4])
    assert "aten.set_" not in [each.name for each in ops]  # the interpreter's own
    assert (names(launch.inputs), names(launch.outputs)) == (["x", "total"], ["total", "out"])
    assert names(launch.inputs, Role.VALUE) == ["n", "BLOCK", "grid"]
    assert launch.inputs[-1].text == "[2]"


def test_autotune_trials_are_left_out(triton, recorded):
    def time_it(launch, quantiles):
        launch()
        return [1.0] * 3

    @triton.autotune(
        [triton.Config({"BLOCK": 2}), triton.Config({"BLOCK": 4})], [], do_bench=time_it
    )
    @triton.jit
    def fill(out, BLOCK: tl.constexpr):
        tl.store(out + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), 1.0)

    def filled(x):
        out = torch.empty_like(x)
        fill[lambda meta: (x.numel() // meta["BLOCK"],)](out)
        return out

    path = recorded(lambda run: train(mlp(custom=Through(filled)), steps=1), "kernel")
    (launch,) = named(path, "fill")
    assert "test_custom_kernels.py" in launch.source
    assert (launch.module, names(launch.inputs, Role.VALUE)[0]) == ("custom", "BLOCK")


@pytest.mark.parametrize("into_argument", [False, True])
def test_a_marked_function_with_a_fault_is_named(compared, tmp_path, into_argument):
    faults = []

    @recorder.kernel("fast_double")
    def double(x, out=None):
        result = torch.empty_like(x) if out is None else out
        np.multiply(x.numpy(), 2, out=result.numpy())
        if faults.pop():
            flip(result)
        return result if out is None else None

    def layer(x, fault):
        faults.append(fault)
        if not into_argument:
            return double(x)
        out = torch.empty_like(x)
        double(x, out=out)
        return out

    first = compared(lambda is_b, run: train_through(layer, is_b), "kernel").first
    assert (place(first), first.op) == ((2, "forward", "custom"), "fast_double")
    assert (first.tensor, first.inputs_match) == ("out" if into_argument else "output 0", True)
    assert names(named(tmp_path / "a.trace", "fast_double")[0].inputs) == ["x"]


def test_a_marked_function_is_otherwise_a_plain_call(recorded):
    @recorder.kernel
    def halve(x):
        """Half."""
        return x / 2 if x is not None else 1 / 0

    def script(run):
        with pytest.raises(ZeroDivisionError):
            halve(None)
        train(mlp(custom=Through(halve)), steps=1)

    assert (halve(3), halve.__name__, halve.__doc__) == (1.5, "halve", "Half.")
    assert not named(recorded(script, "layer"), "halve")
    path = recorded(script, "kernel")
    assert len(named(path, "halve")) == 1 and named(path, "aten.addmm")
    with pytest.raises(TypeError, match="a function or a name"):
        recorder.kernel(3)


def test_a_marked_function_adds_no_graph(recorded):
    graphs = []
    halve = recorder.kernel(lambda x: x / 2)
    compiled = torch.compile(lambda x: halve(x) + 1, backend=lambda g, _: graphs.append(g) or g)
    compiled(torch.ones(2))
    path = recorded(lambda run: (compiled(torch.ones(2)), run.step()), "kernel")
    caveats = [each.text for each in open_trace(path).ranks[0].caveats]
    # An older torch compiles anew under any dispatch mode, and the trace then says so.
    assert (len(graphs), RECOMPILED in caveats) == (
        (1, False) if MODES_ALLOW_COMPILING else (2, True)
    )


FAULTS = []


@torch.library.custom_op("tracetui_tests::double_", mutates_args=["x"])
def double_(x: torch.Tensor) -> None:
    x.numpy()[...] *= 2
    if FAULTS.pop():
        flip(x)


def test_a_custom_op_that_changes_its_argument_is_named(compared):
    def layer(x, fault):
        FAULTS.append(fault)
        x = x.clone()
        double_(x)
        return x

    first = compared(lambda is_b, run: train_through(layer, is_b), "kernel").first
    assert (place(first), first.op) == ((2, "forward", "custom"), "tracetui_tests.double_")
    assert (first.tensor, first.inputs_match) == ("x", True)


class HostGraph:
    """Stands in for a CUDA graph, which needs a GPU: a replay runs `work`."""

    def capture_begin(self):
        self.work = None

    def capture_end(self):
        self.captured = True

    def pool(self):
        return 0, 1

    def replay(self):
        self.work()


@pytest.mark.parametrize("level", ["layer", "kernel"])
def test_a_graph_replay_is_recorded_by_what_goes_in_and_comes_out(
    compared, monkeypatch, tmp_path, level
):
    segments = []
    monkeypatch.setattr(torch.cuda, "CUDAGraph", HostGraph)
    monkeypatch.setattr(torch.cuda, "memory_snapshot", lambda: segments)

    def script(is_b, run):
        graph, static = HostGraph(), torch.zeros(4)
        graph.capture_begin()
        out = nn.ReLU()(static)
        pool = {"address": out.data_ptr(), "total_size": out.nbytes, "segment_pool_id": (0, 1)}
        segments[:] = [pool]
        graph.capture_end()
        graph.work = lambda: np.add(static.numpy(), 1 + is_b, out=out.numpy())
        static.fill_(1)
        graph.replay()
        run.mark("out", out)
        run.step()

    first = compared(script, level).first
    assert (first.op, first.inputs_match) == ("CUDA graph replay", True)
    (replay,) = named(tmp_path / "a.trace", "CUDA graph replay")
    assert (len(replay.inputs), len(replay.outputs)) == (1, 2)
    assert "CUDA graph replays" in str(open_trace(tmp_path / "a.trace").ranks[0].caveats)


@pytest.mark.slow
def test_a_users_kernel_in_a_compiled_graph_has_the_names_that_its_launcher_takes():
    triton = pytest.importorskip("triton", "3.3", reason="needs a Triton that Inductor can use")
    from torch._inductor.runtime.triton_heuristics import CompileResult

    def scale(x, FACTOR: "tl.constexpr", out, n, BLOCK: "tl.constexpr"):
        pass

    kernel, config = triton.JITFunction(scale), triton.Config({"BLOCK": 8})
    compiled = {"constants": {"FACTOR": 2, "BLOCK": 8}, "signature": {}}
    grid = {"grid_type": "FixedGrid", "fixed_grid": ["_x", 1, 1], "extra_launcher_args": ["_x"]}
    result = CompileResult(None, config, compiled, grid)
    passed, taken, _ = result._get_arg_lists(kernel.arg_names, kernel.constexprs)
    launcher = result._gen_launcher_code({}, taken, passed)
    launcher.config = config
    for launchers in [launcher], []:
        tuner = SimpleNamespace(fn=kernel, launchers=launchers, configs=[config])
        assert generated_arguments(tuner) == ["x", "out", "n"]
