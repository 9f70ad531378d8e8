"""Each kind of parallelism, under real torchrun."""

import pytest

from recorder.torch_compat.eager import MODES_ALLOW_COMPILING
from tests.distributed.launching import final_weights, read
from tests.training import LEVELS, summary_of, train
from tracetui.comparison.result import Verdict
from tracetui.job.traces import open_trace
from tracetui.trace.metadata import CaveatKind
from tracetui.trace.records import Kind, Phase, Role
from tracetui.trace.vocabulary import RecordName

pytestmark = pytest.mark.slow


def slow(*names):
    return [pytest.param(name, marks=pytest.mark.slow) for name in names]


EAGER = [
    *("ddp_no_sync", "fsdp", "tensor_parallel", "pipeline", "megatron"),
    *slow("ddp", "ddp_bucket_view", "ddp_comm_hook", "ddp_static_graph", "ddp_unused", "zero"),
    *slow("by_hand", "by_hand_overlapped", "fsdp_accumulating", "megatron_overlapped"),
    *slow("zero_bubble", "hybrid", "fsdp_tensor_parallel"),
]
EVERY = [*EAGER, *slow("compiled_ddp", "compiled_tensor_parallel")]


@pytest.fixture
def trace(launched):
    return lambda kind, level, side="a": launched(kind) / f"{kind}-{level}" / f"{side}.trace"


@pytest.mark.parametrize("kind", EVERY)
def test_recording_changes_no_bit(launched, kind):
    ranks = final_weights(launched(kind), kind)
    assert len(ranks) >= 2
    levels = LEVELS
    if kind.startswith("compiled") and not MODES_ALLOW_COMPILING:
        caveats = open_trace(launched(kind) / f"{kind}-kernel" / "a.trace").ranks[0].caveats
        assert CaveatKind.PERTURBED in {each.kind for each in caveats}
        levels = ["step", "layer"]
    for weights in ranks:
        assert {weights[f"{level} a"] for level in levels} == {weights["unrecorded"]}


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("kind", EVERY)
def test_an_equal_pair_is_identical(trace, kind, level):
    summary = summary_of(trace(kind, level), trace(kind, level, "b"))
    assert summary.verdict is Verdict.IDENTICAL, summary
    assert summary.compared.steps == 4
    for rank in range(summary.compared.ranks):  # a result that was read too early would differ
        a, b = (read(trace(kind, level, side), rank, 2, Kind.COLLECTIVE) for side in "ab")
        assert [each.slots for each in a] == [each.slots for each in b]


@pytest.mark.parametrize("side", ["fault", "backward-fault"])
@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("kind", EAGER)
def test_a_fault_is_traced_to_its_rank(trace, kind, level, side):
    first = summary_of(trace(kind, level), trace(kind, level, side)).first
    assert (first.step, first.rank) == (2, 1)
    assert first.phase is (Phase.FORWARD if side == "fault" else Phase.BACKWARD)
    if level != "step":
        # The gradient that is changed was made by the module after `act`.
        expected = ("act",) if side == "fault" else ("fc2", "norm", "middle", "used")
        assert first.module.rpartition(".")[2] in expected


@pytest.mark.parametrize(
    "kind", ["ddp_no_sync", "fsdp", *slow("ddp_bucket_view", "ddp_comm_hook", "fsdp_accumulating")]
)
def test_a_reduction_joins_the_local_gradient_to_the_optimizers(trace, kind):
    step = read(trace(kind, "step"), 1, 2)
    latest = {(e.record.kind, (e.record.module, e.record.name)): e for e in step}
    reductions = [each for each in step if each.record.kind is Kind.REDUCTION]
    assert len(reductions) == sum(each.record.kind is Kind.GRADIENT for each in step) >= 4
    for reduction in reductions:
        name = reduction.record.module, reduction.record.name
        local, final = latest[Kind.LOCAL_GRADIENT, name], latest[Kind.GRADIENT, name]
        assert reduction.value("group") == "0-1"
        assert reduction.link("local gradient", "seen") == local.position("gradient")
        assert final.link("gradient", "seen") == reduction.position("gradient")
        assert local.value("gradient") != reduction.value("gradient") == final.value("gradient")


@pytest.mark.parametrize(
    "kind", ["megatron", *slow("by_hand", "by_hand_overlapped", "megatron_overlapped")]
)
def test_a_reduce_by_hand_comes_after_the_local_gradients(trace, kind):
    by_rank = [read(trace(kind, "step"), rank, 2) for rank in (0, 1)]
    local = [[e for e in step if e.record.kind is Kind.LOCAL_GRADIENT][-4:] for step in by_rank]
    assert [each.record.module for each in local[0]] == ["fc2", "fc2", "fc1", "fc1"]
    for mine, theirs in zip(*local, strict=True):
        assert mine.slots["gradient"][0].role is Role.TENSOR
        assert mine.value("gradient") != theirs.value("gradient")
    assert {e.record.phase for e in by_rank[0] if e.record.name == "all_reduce"} == {Phase.REDUCE}
    finals = [each for each in by_rank[0] if each.record.kind is Kind.GRADIENT]
    assert finals
    assert not any(each.slots["gradient"][0].seen for each in finals)


def test_buckets_are_evidence_and_never_tensors(trace):
    steps = [read(trace("ddp_no_sync", "kernel"), 0, step) for step in range(3)]
    orders = [
        e.value("order") for step in steps for e in step if e.record.name == RecordName.BUCKETS
    ]
    assert orders[0] != orders[1] == orders[2]  # DDP sorts them once, after the first step
    names = {each.record.name for each in steps[1]}
    assert not {"all_reduce", "c10d.allreduce_", "c10d.broadcast_"} & names
    fingerprint = open_trace(trace("ddp_no_sync", "step")).ranks[0].fingerprint
    assert fingerprint["layout.ddp.find_unused_parameters"] is False


def test_a_collective_keeps_the_chain_of_writers(trace):
    step = read(trace("tensor_parallel", "kernel"), 0, 2)
    (collective,) = [each for each in step if each.record.kind is Kind.COLLECTIVE]
    assert (collective.record.module, collective.record.nested) == ("fc2", True)
    made = {e.position("output 0"): e for e in step if "output 0" in e.slots}
    maker = made[collective.link("input 0", "writer")].record
    assert (maker.name, maker.live) == ("aten.addmm", True)
    links = {e.link(name, "writer") for e in step if e is not collective for name in e.slots}
    assert collective.position("output 0") in links


def test_a_pipeline_stage_receives_in_the_step_that_uses_it(trace):
    ends = [read(trace("pipeline", "step"), rank, 2, Kind.COLLECTIVE) for rank in (0, 1)]
    for sender, receiver in ends, ends[::-1]:
        sent = {e.value("number"): e.value("input 0") for e in sender if e.record.name == "send"}
        got = {e.value("number"): e.value("output 0") for e in receiver if e.record.name == "recv"}
        assert sent == got
        assert len(sent) == 2


def test_an_all_reduced_timer_decides_nothing(launched):
    a, b = (launched("timer") / "timer" / f"{side}.trace" for side in "ab")
    timers = [read(path, 0, 1, Kind.COLLECTIVE)[0] for path in (a, b)]
    assert timers[0].value("output 0") != timers[1].value("output 0")
    assert timers[0].record.phase is Phase.OPTIMIZER
    assert summary_of(a, b).verdict is Verdict.IDENTICAL


def test_a_killed_rank_is_named(launched):
    summary = summary_of(*(launched("killed") / "killed" / f"{side}.trace" for side in "ab"))
    assert summary.verdict is Verdict.INCONCLUSIVE
    assert "rank 1" in " ".join([summary.headline, *summary.problems]).lower()


def test_one_process_records_none_of_this(recorded):
    step = read(recorded(lambda run: train()), 0, 1)
    kinds = {each.record.kind for each in step}
    assert Kind.GRADIENT in kinds
    assert not kinds & {Kind.LOCAL_GRADIENT, Kind.REDUCTION, Kind.COLLECTIVE}
    assert not any(slot.placement for each in step for slot, *_ in each.slots.values())
