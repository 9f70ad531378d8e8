"""Code that Inductor compiled. The tests that run its C++ compiler are slow."""

import contextlib
import itertools
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

from recorder.torch_compat.eager import MODES_ALLOW_COMPILING
from samples import train_gpt
from tests.training import batches, flip, records_in, steps_in, summary_of, train
from tracetui.job.traces import open_trace
from tracetui.report.comparison import Comparison
from tracetui.trace.records import Kind, Level, Phase, Role

ROOT = Path(__file__).parents[2]

slow = pytest.mark.slow
compiles_once = pytest.mark.skipif(
    not MODES_ALLOW_COMPILING, reason="this torch compiles anew at each call under a dispatch mode"
)
KERNEL = pytest.param("kernel", marks=compiles_once)


@pytest.fixture(autouse=True)
def one_block(monkeypatch):
    monkeypatch.setattr(train_gpt, "BLOCKS", 1)


def train_gpt_compiled(before_step=lambda step: None):
    torch.manual_seed(0)
    model = train_gpt.GPT(20)
    compiled = torch.compile(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for step, tokens in enumerate(torch.randint(20, (3, 8, 16))):
        before_step(step)
        optimizer.zero_grad()
        nn.functional.cross_entropy(compiled(tokens).flatten(0, 1), tokens.flatten()).backward()
        optimizer.step()
    return model


def outcome(training):
    """The graphs that were compiled and the final weights."""
    torch.compiler.reset()
    counters.clear()
    model = training()
    return counters["stats"]["unique_graphs"], [each.tolist() for each in model.parameters()]


def generated_kernels():
    from torch._inductor.codecache import PyCodeCache

    return [
        (vars(module), name)
        for module in PyCodeCache.modules
        for name in vars(module)
        if name.startswith("cpp_fused")
    ]


def flipping(monkeypatch, part_of_name, argument):
    """At step 1, make one generated kernel flip a bit of one of its outputs."""

    def before_step(step):
        monkeypatch.undo()
        monkeypatch.setattr(train_gpt, "BLOCKS", 1)
        for namespace, name in generated_kernels() if step == 1 else ():
            if part_of_name in name:

                def faulty(*args, kernel=namespace[name]):
                    kernel(*args)
                    flip(args[argument], bit=20)

                monkeypatch.setitem(namespace, name, faulty)

    return before_step


def caveats(path):
    return " ".join(caveat.text for caveat in open_trace(path).ranks[0].caveats)


def ops(step, prefix):
    return [record for record in records_in(step, Kind.OP) if record.name.startswith(prefix)]


@slow
@compiles_once
def test_replay_runs_generated_kernels_twice_and_keeps_the_bits(recorded, monkeypatch):
    results = []
    path = recorded(lambda run: results.append(outcome(train_gpt_compiled)), "kernel", replay=True)
    assert results[0] == outcome(train_gpt_compiled)
    summary = Comparison(open_trace(path)).summary
    assert (summary.verdict, open_trace(path).ranks[0].replays.skipped) == ("identical", ())

    def unsettle(step):
        for namespace, name in generated_kernels() if step == 1 else ():
            if "softmax" in name or "layer_norm" in name:

                def racing(*args, kernel=namespace[name], calls=itertools.count()):  # noqa: B008
                    kernel(*args)
                    if next(calls) % 2:
                        flip([each for each in args if torch.is_tensor(each)][-1])

                monkeypatch.setitem(namespace, name, racing)

    path = recorded(lambda run: train_gpt_compiled(unsettle), "kernel", replay=True)
    assert Comparison(open_trace(path)).summary.first.op.startswith("cpp_fused")


@slow
@pytest.mark.parametrize("level", ["step", "layer", KERNEL])
def test_a_compiled_gpt_keeps_its_graphs_and_bits(recorded, level):
    results = []
    recorded(lambda run: results.append(outcome(train_gpt_compiled)), level)
    assert results[0] == outcome(train_gpt_compiled)
    assert results[0][0] == 1
    assert {type(scope[name]).__name__ for scope, name in generated_kernels()} == {
        "builtin_function_or_method"
    }


@slow
def test_layer_level_holds_each_graph_and_says_that_its_inside_is_unseen(recorded):
    path = recorded(lambda run: train_gpt_compiled())
    graphs = records_in(steps_in(path)[1], Kind.OP)
    assert [(each.name, each.phase, each.level, each.model, each.module) for each in graphs] == [
        ("compiled graph", phase, Level.LAYER, "GPT", "")
        for phase in (Phase.FORWARD, Phase.BACKWARD)
    ]
    assert graphs[0].outputs[0].shape == (8, 16, 20)
    assert "inside of compiled graphs" in caveats(path)


@slow
def test_kernels_of_code_compiled_before_the_recording_have_their_places(recorded):
    # A cached graph has the paths and lines of whichever checkout compiled it first.
    torch.compiler.reset()
    with torch.compiler.config.patch(
        cache_key_tag=f"{ROOT} {Path(train_gpt.__file__).stat().st_mtime}"
    ):
        train_gpt_compiled()
    path = recorded(lambda run: train_gpt_compiled(), "kernel", steps=(1, 2))
    before, step, after = steps_in(path)
    assert not records_in(before, Kind.OP) and not records_in(after, Kind.OP)
    assert {each.phase for each in ops(step, "cpp_fused")} == {Phase.FORWARD, Phase.BACKWARD}
    linears = ops(step, "aten.addmm")
    inside = ["attn.qkv", "attn.proj", "mlp.up", "mlp.down"]
    assert [each.module for each in linears] == [*(f"blocks.0.{name}" for name in inside), "head"]
    qkv, proj, up, _, head = (int(each.source.rpartition(":")[2]) for each in linears)
    assert qkv < proj < up < head
    for kernel in ops(step, "cpp_fused") + ops(step, "aten.mm"):
        assert kernel.outputs and "train_gpt.py" in kernel.source
    # Its in_out pointers are fresh memory, while the ReLU works in place.
    assert all(slot.name.startswith("in_ptr") for slot in ops(step, "cpp_fused")[0].inputs)
    assert [slot.name for slot in ops(step, "cpp_fused_relu")[0].inputs] == ["in_out_ptr0"]
    assert "inside of compiled graphs" not in caveats(path)


@slow
@pytest.mark.parametrize("level", ["layer", KERNEL])
@pytest.mark.parametrize(
    ("kernel", "phase"), [("cpp_fused_relu", "forward"), ("cpp_fused_threshold", "backward")]
)
def test_a_fault_in_compiled_code_is_traced_to_it(recorded, monkeypatch, level, kernel, phase):
    a = recorded(lambda run: train_gpt_compiled(), level, "a")
    b = recorded(lambda run: train_gpt_compiled(flipping(monkeypatch, kernel, 0)), level, "b")
    first = summary_of(a, b).first
    assert (first.step, first.phase.value, first.inputs_match) == (1, phase, True)
    assert first.op.startswith(kernel if level == "kernel" else "compiled graph")


@slow
@pytest.mark.parametrize("level", ["layer", "kernel"])
def test_dropout_in_compiled_code_points_to_the_generator(compared, level):
    def script(is_b, run):
        train_gpt_compiled(lambda step: is_b and step == 1 and torch.rand(1))

    summary = compared(script, level)
    assert (summary.first.step, summary.cause.kind.value) == (1, "rng")


@slow
def test_inductors_triton_kernels_are_named_with_their_config(tmp_path):
    pytest.importorskip("triton", "3.3", reason="needs a Triton that can interpret them")
    command = [sys.executable, "-m", "tests.scripts.inductor_triton", str(tmp_path / "run")]
    subprocess.run(command, check=True, cwd=ROOT)
    good, same, bad = (tmp_path / f"run-{name}.trace" for name in ("good", "same", "bad"))
    assert summary_of(good, same).verdict.value == "identical"
    first = summary_of(good, bad).first
    assert (first.step, first.op, first.inputs_match) == (1, "triton_poi_fused_relu_0", True)
    (relu,) = ops(steps_in(good)[1], "triton_poi_fused_relu")
    assert [slot.name for slot in relu.inputs] == ["in_out_ptr0", "xnumel", "config"]
    assert "XBLOCK=" in relu.inputs[-1].text


@slow
def test_equal_runs_are_identical_whatever_fresh_memory_holds(tmp_path):
    script = [sys.executable, "-m", "tests.scripts.compiled_gpt"]
    runs = [
        subprocess.Popen(["env", f"MALLOC_PERTURB_={byte}", *script, tmp_path / byte], cwd=ROOT)
        for byte in ("17", "201")
    ]
    assert [run.wait() for run in runs] == [0, 0]
    for level in "layer", "kernel":
        a, b = (tmp_path / f"{byte}-{level}.trace" for byte in ("17", "201"))
        assert summary_of(a, b).verdict.value == "identical"
        for ours, theirs in zip(steps_in(a), steps_in(b), strict=True):
            assert ours.records == theirs.records
            slots = [(r, slot) for r in ours.records for slot in (*r.inputs, *r.outputs)]
            differing = zip(slots, ours.digests != theirs.digests, strict=True)
            assert not [r.name for (r, _), differs in differing if differs and r.kind is Kind.OP]


def train_whole_step(backend="inductor"):
    torch.manual_seed(0)
    model = nn.Linear(8, 4, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    @torch.compile(backend=backend)
    def step(inputs, targets):
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
        optimizer.zero_grad()

    for batch in batches(3):
        step(*batch)
    return model


@slow
@pytest.mark.parametrize("level", ["step", "layer", KERNEL])
def test_a_compiled_optimizer_step_still_ends_the_step(recorded, level):
    results = []
    steps = steps_in(recorded(lambda run: results.append(outcome(train_whole_step)), level))
    assert results[0] == outcome(train_whole_step)
    assert [(step.complete, len(records_in(step, Kind.GRADIENT))) for step in steps] == [
        (True, 1)
    ] * 3
    phases = [each.phase for each in ops(steps[1], "compiled graph")]
    assert phases == ([] if level == "step" else [Phase.FORWARD, Phase.BACKWARD, Phase.OPTIMIZER])


@slow
def test_a_step_that_another_backend_compiled_is_counted(recorded):
    torch.compiler.reset()
    path = recorded(lambda run: train_whole_step("eager"))
    assert [step.complete for step in steps_in(path)] == [True] * 3
    assert "run.step()" not in caveats(path)


@torch.library.custom_op("tracetui_tests::with_workspace", mutates_args=[])
def with_workspace(x: torch.Tensor, workspace: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return x.clone(), x.new_empty(7)


with_workspace.register_fake(lambda x, workspace: (x.new_empty(x.shape), x.new_empty(7)))
with_workspace.register_autograd(
    lambda context, gradient, _: (with_workspace(gradient, *context.saved_tensors)[0], None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output[1]),
)


@slow
def test_workspace_saved_for_the_backward_pass_is_not_read(recorded):
    def script(run):
        compiled = torch.compile(lambda x: with_workspace(x, x.detach())[0])
        compiled(torch.ones(3, requires_grad=True)).sum().backward()
        run.step()

    forward, backward = ops(steps_in(recorded(script))[0], "compiled graph")
    assert [slot.role for slot in forward.outputs if slot.shape == (7,)] == [Role.UNREAD]
    assert [slot.role for slot in backward.inputs if slot.shape == (7,)] == [Role.UNREAD]
    assert [slot.role for slot in backward.outputs] == [Role.TENSOR]


@pytest.mark.slow
def test_recording_imports_no_compiler(tmp_path):
    code = f"""
import sys, recorder
assert "torch" not in sys.modules
import torch
with recorder.record({str(tmp_path / "a")!r}, level="kernel") as run:
    torch.nn.Linear(2, 2)(torch.ones(2)).sum().backward()
    run.step()
print([name for name in ("torch._dynamo", "torch._inductor", "triton") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


@pytest.mark.parametrize("ending", [contextlib.nullcontext(), pytest.raises(ZeroDivisionError)])
def test_nothing_stays_hooked(recorded, ending):
    from torch._inductor.output_code import CompiledFxGraph
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    def hooked():
        replay = torch.cuda.CUDAGraph.replay
        return [CompiledFxGraph.__call__, CachingAutotuner.run, replay, list(sys.meta_path)]

    def script(run):
        assert all(now != then for now, then in zip(hooked(), before, strict=True))
        train(steps=1)
        if not isinstance(ending, contextlib.nullcontext):
            raise ZeroDivisionError

    train(steps=1)
    before = hooked()
    with ending:
        recorded(script, "kernel")
    assert hooked() == before
