"""DeepSpeed on two ranks, by its own engine and under Hugging Face's Trainer."""

import json

import pytest
import torch

import recorder
import tracetui.cli
from tests.distributed.launching import read
from tests.stacks.job import FAULTY_RANK, FAULTY_STEP, STEPS
from tests.stacks.launching import RELEASE, Recordings, needs, record_command, torchrun
from tests.stacks.odd_network import CLIPPING, adamw, loss_of, microbatch, network
from tracetui.comparison.live import LiveComparison
from tracetui.comparison.reshard import WholeState
from tracetui.job.traces import open_trace
from tracetui.trace.records import Kind, Phase, Role

pytestmark = needs("deepspeed")

STACK = "with_deepspeed"
MODULES = {
    **{f"zero{stage}{dtype}": "fc2" for stage in "123" for dtype in ("", "-bf16")},
    **{f"trainer{stage}": "transformer.h.0.mlp.c_fc" for stage in "123"},
}
WITH_FAULTS = [*((name, "layer") for name in MODULES), ("zero2", "kernel"), ("zero3", "kernel")]
EVERY = [
    *WITH_FAULTS,
    *((name, "step") for name in ("zero2", "zero3")),
    *((name, "layer") for name in ("zero0-bf16", "zero1-fp32-sums", "zero2-fp16", "zero3-init")),
    *((name, "layer") for name in ("zero0-fused", "zero3-recomputed", "pipeline")),
]


@pytest.fixture(scope="module")
def runs(python, tmp_path_factory):
    return Recordings(python, tmp_path_factory.mktemp("deepspeed"), STACK)


@pytest.fixture(scope="module")
def trace(runs):
    return lambda name: runs.directory / f"{name}.trace"


@pytest.fixture(scope="module")
def on_three_ranks(python, runs):
    torchrun(python, STACK, runs.directory, "load_elsewhere", ranks=3)


@pytest.mark.parametrize("variant, level", EVERY)
def test_recording_changes_no_bit_and_starts_no_collective(runs, variant, level):
    runs.check_bits_unchanged(variant, level)


@pytest.mark.parametrize("variant, level", EVERY)
def test_an_equal_pair_is_identical_in_all_of_its_steps_and_weights(runs, variant, level):
    runs.check_identical(variant, level)


@pytest.mark.parametrize("variant", ["zero2", "zero3"])
def test_every_third_step_is_enough_to_see_a_fault(runs, variant):
    runs.check_unread_steps(variant)


@pytest.mark.parametrize("side", ["gradient", "weight"])
@pytest.mark.parametrize("variant, level", WITH_FAULTS)
def test_a_fault_on_one_rank_is_named(runs, variant, level, side):
    runs.check_fault_named(variant, side, MODULES[variant], level)


@pytest.mark.parametrize("variant", ["zero2", "zero3"])
def test_step_level_names_the_rank_of_a_gradient_and_the_module_of_a_weight(runs, variant):
    runs.check_fault_named(variant, "gradient", None, "step")
    runs.check_fault_named(variant, "weight", "fc2", "step")


@pytest.mark.parametrize("variant", ["zero1", "zero2", "zero3"])
def test_a_difference_that_reaches_the_weights_is_not_called_healed(runs, variant):
    assert not runs.check_fault_named(variant, "gradient", "fc2")["first"]["healed"]


def test_nothing_is_said_while_recording(runs):
    assert "tracetui:" not in runs.output


def test_a_script_with_no_edit_records_the_same(python, runs, tmp_path):
    path = record_command(python, tmp_path / "c.trace", STACK, "trainer3")
    runs.check_identical("trainer3", other=path)


@pytest.mark.parametrize("variant", ["zero1", "zero2", "zero3", "zero0-bf16"])
def test_gradients_are_read_by_name_once_they_are_clipped(runs, variant):
    records = [each.record for each in read(runs.trace(variant), 1, 1)]
    gradients = [(r.module, r.name) for r in records if r.kind is Kind.GRADIENT]
    layers = "fc1", "norm", "fc2", "head"
    assert sorted(gradients) == sorted((m, name) for m in layers for name in ("weight", "bias"))
    assert all(r.module is not None for r in records if r.kind is Kind.OPTIMIZER_STATE)
    if variant != "zero0-bf16":  # ZeRO sums the squares for its clipping over the ranks
        kinds = [r.kind for r in records if r.phase is Phase.OPTIMIZER]
        assert kinds.index(Kind.COLLECTIVE) < kinds.index(Kind.GRADIENT)


@pytest.mark.parametrize("stage", ["zero1", "zero2", "zero3"])
def test_the_pieces_add_up_to_what_deepspeed_gathers(runs, trace, stage):
    state = WholeState(open_trace(trace(f"gather-{stage}")), 2)
    found = {
        f"{module}.{name} {slot.name}": digest
        for (_, _, module, name), slots in state.tensors.items()
        for shards in slots.values()
        for slot, digest in shards.whole_tensors()
        if slot.name != "step"
    }
    assert found == json.loads((runs.directory / f"gather-{stage}.json").read_text())


@pytest.mark.parametrize("variant", ["zero2", "zero3"])
def test_a_local_gradient_is_read_before_it_is_moved_to_a_bucket(runs, variant):
    """On a GPU that copy runs on another stream."""
    records = [each.record for each in read(runs.trace(variant, "kernel"), 1, 1)]
    for at, record in enumerate(records):
        if record.kind is Kind.GRAD_PARAMETER:
            later = (r for r in records[at:] if r.kind is Kind.LOCAL_GRADIENT or "copy" in r.name)
            assert next(later).kind is Kind.LOCAL_GRADIENT


def test_the_padding_of_zero_3_is_not_read(runs):
    seen = read(runs.trace("zero3"), 1, 1, Kind.COLLECTIVE)
    reduces = [each.record for each in seen if each.record.name == "reduce_scatter"]
    assert {slot.role for each in reduces for slot in each.outputs} == {Role.UNREAD}
    assert {each.phase for each in reduces} == {Phase.REDUCE}


@pytest.mark.parametrize(
    "change, module, tensor",
    [
        ("frozen", "fc1", "weight"),
        ("kept-gathered", "fc2", "bias gathered weight"),
        ("master", "fc2", "weight master weight"),
        ("edited", "head", "weight"),
    ],
)
def test_a_change_that_no_pass_reads_is_found(trace, change, module, tensor):
    first = tracetui.compare(trace("hidden-none"), trace(f"hidden-{change}"))["first"]
    place = first["step"], first["rank"], first["module"], first["tensor"]
    assert place == (FAULTY_STEP, FAULTY_RANK, module, tensor)


@pytest.mark.parametrize("variant", ["zero2", "zero3"])
def test_one_trace_is_checked_by_its_replicas(runs, variant):
    assert tracetui.cli.main([str(runs.trace(variant))]) == 0


@pytest.mark.parametrize("stage", [1, 3])
def test_a_resumed_run_is_identical(trace, stage):
    summary = tracetui.compare(trace(f"saved{stage}"), trace(f"resumed{stage}-2"))
    assert (summary["verdict"], summary["compared"]["steps"]) == ("identical", STEPS - 2)


def resharded(a, b):
    return tracetui.compare(a, b, guarantee="reshard")


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_every_stage_starts_from_the_weights_of_a_plain_run(runs, trace, stage):
    summary = resharded(trace("alone"), runs.trace(f"zero{stage}"))
    assert (summary["verdict"], summary["coverage"]["complete"]) == ("identical", True)


def test_master_weights_that_one_run_lacks_prove_nothing(runs, trace):
    summary = resharded(trace("alone-bf16"), runs.trace("zero3-bf16"))
    assert summary["verdict"] == "inconclusive"
    assert [each["code"] for each in summary["problem_details"]] == ["optimizer-state-unpaired"]


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("saved, loaded", [(1, 2), (1, 3), (3, 3)])
def test_a_checkpoint_is_the_same_however_it_is_cut(trace, on_three_ranks, saved, loaded, ranks):
    summary = resharded(trace(f"saved{saved}"), trace(f"{saved}-as-{loaded}-{ranks}"))
    assert summary["verdict"] == "identical", summary
    assert summary["compared"]["first_step"] == 2
    assert summary["coverage"]["complete"]


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_master_weight_that_was_rounded_on_the_way_is_named(trace, on_three_ranks, ranks):
    first = resharded(trace("saved1"), trace(f"rounded-{ranks}"))["first"]
    assert (first["module"], first["tensor"]) == ("fc2", "weight master weight")


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    """All four microbatches of a step as one batch: a trace, and three with jitter."""
    paths = [tmp_path_factory.mktemp("alone") / "a.trace" for _ in range(4)]
    for seed, path in enumerate(paths):
        torch.manual_seed(0)
        options = {"jitter": True, "jitter_seed": seed} if seed else {"sketch": True}
        with recorder.record(path, **options):
            optimizer = adamw(model := network())
            for step in range(3):
                parts = [microbatch(step, part, rank) for part in range(2) for rank in range(2)]
                optimizer.zero_grad()
                loss_of(model, torch.cat(parts)).backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), CLIPPING)
                optimizer.step()
    return paths


@pytest.mark.parametrize(
    "name, verdict, module",
    [("zero2", "equivalent", None), ("zero3", "equivalent", None), ("bug", "diverged", "norm")],
)
def test_two_ranks_against_one_process(trace, one_process, name, verdict, module):
    a, *noise = one_process
    summary = tracetui.compare(a, trace(f"sketched-{name}"), guarantee="equivalent", noise=noise)
    assert summary["verdict"] == verdict, summary
    assert (summary["first"] and summary["first"]["module"]) == module


@pytest.mark.parametrize("variant", ["zero1", "zero2-bf16"])
def test_the_first_releases_trace_still_compares(runs, variant):
    summary = runs.against_release(variant)
    assert (summary["verdict"], summary["compared"]["steps"]) == ("identical", STEPS)
    first = runs.against_release(variant, "weight")["first"]
    assert (first["step"], first["rank"]) == (FAULTY_STEP, FAULTY_RANK)


def test_the_first_releases_trace_of_zero_3_has_to_be_recorded_again(runs):
    summary = runs.against_release("zero3")
    assert summary["verdict"] == "inconclusive" and "record A again" in summary["problems"][0]


def test_a_running_job_is_compared_with_the_first_releases_steps_joined(runs):
    runs.against_release("zero2-bf16")  # which may skip
    golden = open_trace(RELEASE / f"{STACK}-zero2-bf16.trace").ranks[FAULTY_RANK]
    running = open_trace(runs.trace("zero2-bf16", side="weight")).ranks[FAULTY_RANK]
    live = LiveComparison(golden, running.header)
    found = (live.add(running.read(step)) for step in range(STEPS))
    assert next(filter(None, found)).step == FAULTY_STEP
