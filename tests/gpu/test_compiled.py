"""`torch.compile`, with and without CUDA graphs."""

from functools import partial

import pytest
import torch

from recorder.probes.compiled.probe import CUDA_GRAPHS
from tests.gpu.device import DEVICE, IS_REHEARSAL
from tests.training import LEVELS, records_in, steps_in
from tracetui.job.traces import open_trace
from tracetui.trace.records import Kind

tl = None  # Triton looks it up among this module's globals


@pytest.fixture(autouse=True)
def nothing_compiled(has_device):
    torch.compiler.reset()


@pytest.mark.parametrize("level", LEVELS[::-1])  # `kernel` gets the cold cache
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_model(assert_faithful, mode, level):
    path = assert_faithful(level, autocast=torch.bfloat16, wrap=partial(torch.compile, mode=mode))
    if level != "kernel":
        return
    if mode == "reduce-overhead" and not IS_REHEARSAL:
        assert CUDA_GRAPHS in [each.text for each in open_trace(path).ranks[0].caveats]
        return
    steps = [records_in(step, Kind.OP) for step in steps_in(path)]
    fused = "triton_", "cpp_"
    counts = [{len(op.kernels) for op in ops if op.name.startswith(fused)} for ops in steps]
    assert counts[2] == {0 if IS_REHEARSAL else 1}
    assert max(counts[0]) <= 1, "an autotuner's trials were listed"


def test_a_users_triton_kernel_in_a_graph(cuda_only, recorded, monkeypatch):
    triton = pytest.importorskip("triton")
    monkeypatch.setitem(globals(), "tl", triton.language)

    @triton.jit
    def scale(source, FACTOR: tl.constexpr, target, BLOCK: tl.constexpr):
        at = tl.arange(0, BLOCK)
        tl.store(target + at, tl.load(source + at) * FACTOR)

    @torch.compile(fullgraph=True)
    def tripled(source):
        target = torch.empty_like(source)
        scale[(1,)](source, 3, target, BLOCK=64)
        return target

    def script(run):
        for _ in range(2):
            run.mark("tripled", tripled(torch.ones(64, device=DEVICE)))
            run.step()

    ops = records_in(steps_in(recorded(script, "kernel"))[1], Kind.OP)
    (launch,) = (op for op in ops if op.name.startswith("scale"))
    assert [slot.name for slot in launch.outputs] == ["target"]
