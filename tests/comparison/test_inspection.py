"""--stats, --keep and device kernels, from the recording to the summary."""

import math

import pytest
import torch
from torch import nn

from recorder.output import keeper
from recorder.tensors.digest import deferred
from tests.training import CLOSE_LEVELS, LEVELS, flip, mlp, steps_in, summary_of, train
from tracetui.comparison.result import Status
from tracetui.job.traces import open_trace
from tracetui.report.comparison import Comparison
from tracetui.report.summary import NodeKind
from tracetui.store.writing.writer import StepEnd, TraceWriter
from tracetui.trace.metadata import Ending, EndKind
from tracetui.trace.records import Launch


def flipping(is_b, _):
    model = mlp()
    model.fc1.register_forward_hook(lambda *args: flip(args[2], bit=3) if is_b else None)
    train(model, steps=2)


@pytest.mark.parametrize("level", CLOSE_LEVELS)
def test_kept_tensors_give_the_size_of_the_difference(compared, level):
    difference = compared(flipping, level, record={"keep": "fc1"}).first.difference
    assert (difference.elements, difference.differing, difference.most_ulps) == (80, 1, 8)
    assert compared(flipping, level, record={"keep": "fc2"}).first.difference is None


def test_tensors_are_kept_inside_the_window_only(compared):
    summary = compared(flipping, record={"keep": "*", "steps": "5:6"})
    assert not any(row.difference for row in summary.first.rows)


def test_the_cap_on_kept_tensors_is_stated(compared, monkeypatch):
    monkeypatch.setattr(keeper, "MOST_BYTES", 100)
    summary = compared(flipping, record={"keep": "*"})
    assert summary.first.difference is None
    assert any("past the cap" in note for note in summary.notes)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.complex64])
def test_statistics_leave_out_what_is_not_finite(recorded, dtype):
    def script(run):
        run.mark("x", torch.tensor([[3, -4, math.nan], [math.inf, -math.inf, 0]], dtype=dtype).t())
        run.step()

    (step,) = steps_in(recorded(script, stats=True))
    assert [row for row in step.stats.tolist() if not math.isnan(row[0])] == [[5, 4, 1, 2]]


def test_statistics_find_the_first_nan(recorded):
    class Root(nn.Module):
        shift = 2

        def forward(self, x):
            return (x + self.shift).sqrt()

    def script(_):
        model = mlp(root=Root())
        train(model, before_step=lambda step: setattr(model.root, "shift", -2 if step > 2 else 2))

    (note,) = summary_of(recorded(script, "kernel", stats=True)).notes
    assert "step 3, forward: output 0 of aten.sqrt in root" in note


def busy_model():
    return mlp(norm=nn.BatchNorm1d(16), relu=nn.ReLU(inplace=True), drop=nn.Dropout())


@pytest.mark.parametrize("options", [{"replay": True}, {"stats": True, "keep": "*"}])
def test_looking_closer_changes_no_bit(recorded, options):
    states = []

    def script(_):
        state = train(busy_model()).state_dict()
        states.append([*(each.tolist() for each in state.values()), torch.rand(1).item()])

    path = recorded(script, "kernel", **options)
    torch.manual_seed(0)
    script(None)
    assert states[0] == states[1]
    assert summary_of(path).verdict == ("identical" if "replay" in options else "inconclusive")


@pytest.mark.parametrize("level", LEVELS)
def test_digests_deferred_as_on_a_device_equal_those_read_at_once(recorded, level):
    at_once = steps_in(recorded(lambda _: train(busy_model(), steps=2), level))
    deferred.defer_on_host(True)
    try:
        later = steps_in(recorded(lambda _: train(busy_model(), steps=2), level, "b"))
    finally:
        deferred.defer_on_host(False)
    assert [step.digests.tolist() for step in later] == [s.digests.tolist() for s in at_once]


def with_kernel(path, kernel):
    """A real recording, rewritten as if a GPU had run this kernel for each addmm."""
    trace, copy = open_trace(path).ranks[0], path.with_suffix(".gpu")
    writer = TraceWriter(copy, trace.header)
    for step in steps_in(path):
        records = tuple(
            record._replace(kernels=(kernel,)) if record.name == "aten.addmm" else record
            for record in step.records
        )
        writer.write(step.number, step.level, records, step.digests, StepEnd.COMPLETE)
    writer.close(Ending(EndKind.FINISHED))
    return open_trace(copy)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_other_kernels_for_one_op_are_said_first(recorded):
    a = with_kernel(recorded(lambda _: train(), "kernel"), Launch("gemm_64", (4, 1), (32,), 7))
    equal = with_kernel(recorded(lambda _: train(), "kernel", "e"), Launch("gemm_64", (8, 1)))
    summary = Comparison(a, equal).summary
    assert summary.verdict == "identical"
    assert "different kernels" in summary.notes[0]

    library = torch.library.Library("aten", "IMPL")
    library.impl("addmm", lambda bias, x, y: (x.double() @ y.double() + bias).float(), "CPU")
    try:
        b = with_kernel(recorded(lambda _: train(), "kernel", "b"), Launch("gemm_128", (2, 1)))
    finally:
        library._destroy()
    comparison = Comparison(a, b)
    first = comparison.summary.first
    assert (first.op, first.kernels) == ("aten.addmm", ("gemm_64",))
    assert first.explanation.startswith("The runs launched different kernels: A gemm_64 (grid 4x1")
    assert comparison.summary.cause.kind == "config"
    node = comparison.tree(0, 0)
    while node.kind is not NodeKind.OP:
        node = next(each for each in node.children if each.status is Status.ORIGIN)
    assert [(each.kind, each.status) for each in node.children] == [
        (NodeKind.KERNEL, Status.ONLY_A),
        (NodeKind.KERNEL, Status.ONLY_B),
    ]


def test_a_custom_op_that_fills_a_fresh_buffer_is_the_origin(compared):
    factor = []

    @torch.library.custom_op("tracetui_tests::fill", mutates_args=["out"])
    def fill(x: torch.Tensor, out: torch.Tensor) -> None:
        out.copy_(x * factor[-1])

    def script(is_b, run):
        factor.append(1 + is_b)
        out = torch.empty(4)
        out.numpy().fill(is_b)
        fill(torch.ones(4), out)
        run.mark("out", out)
        run.step()

    first = compared(script, "kernel").first
    assert (first.op, first.inputs_match) == ("tracetui_tests.fill", True)
