"""Megatron-Core on two ranks."""

import pytest

import tracetui.cli
from tests.distributed.launching import read
from tests.stacks.job import FAULTY_RANK, FAULTY_STEP, STEPS
from tests.stacks.launching import Recordings, needs, record_command
from tracetui.trace.records import Kind

pytestmark = needs("megatron")

STACK, MODULE = "with_megatron", "decoder.layers.0.mlp.linear_fc1"
NAMES = "data_parallel", "distributed", "overlapped", "tensor_parallel", "master_weights"
WITH_FAULTS = [
    *((name, "layer") for name in NAMES),
    *((name, "kernel") for name in ("overlapped", "tensor_parallel")),
]
EVERY = [
    *WITH_FAULTS,
    ("distributed", "step"),
    ("tensor_parallel", "step"),
    ("overflowing", "layer"),
]


@pytest.fixture(scope="module")
def runs(python, tmp_path_factory):
    return Recordings(python, tmp_path_factory.mktemp("megatron"), STACK)


def resharded(a, b):
    return tracetui.compare(a, b, guarantee="reshard")


@pytest.mark.parametrize("variant, level", [*EVERY, ("pipeline", "layer")])
def test_recording_changes_no_bit_and_starts_no_collective(runs, variant, level):
    runs.check_bits_unchanged(variant, level)


@pytest.mark.parametrize("variant, level", EVERY)
def test_an_equal_pair_is_identical_in_all_of_its_steps_and_weights(runs, variant, level):
    runs.check_identical(variant, level)


@pytest.mark.parametrize("variant", ["distributed", "overlapped"])
def test_every_third_step_is_enough_to_see_a_fault(runs, variant):
    runs.check_unread_steps(variant)


@pytest.mark.parametrize("side", ["gradient", "weight"])
@pytest.mark.parametrize("variant, level", WITH_FAULTS)
def test_a_fault_on_one_rank_is_named(runs, variant, level, side):
    runs.check_fault_named(variant, side, MODULE, level)


@pytest.mark.parametrize("variant", ["distributed", "tensor_parallel"])
def test_step_level_names_the_rank_of_a_gradient_and_the_module_of_a_weight(runs, variant):
    runs.check_fault_named(variant, "gradient", None, "step")
    runs.check_fault_named(variant, "weight", MODULE, "step")


def test_nothing_is_said_while_recording(runs):
    assert "tracetui:" not in runs.output


def test_a_script_with_no_edit_records_the_same(python, runs, tmp_path):
    path = record_command(python, tmp_path / "c.trace", STACK, "overlapped")
    runs.check_identical("overlapped", other=path)


def test_a_step_that_overflows_has_no_update_and_lowers_the_scale(runs):
    steps = [read(runs.trace("overflowing"), 0, step) for step in (0, 3)]
    assert [any(e.record.kind is Kind.UPDATE for e in step) for step in steps] == [False, True]
    scales = [[e.value("value") for e in step if e.record.name == "scale"] for step in steps]
    assert scales[0][-1] != scales[1][-1]


@pytest.mark.parametrize("variant", [*NAMES, "pipeline"])
def test_one_trace_finds_no_copies_that_disagree(runs, variant):
    assert tracetui.cli.main([str(runs.trace(variant))]) != 1


def test_one_trace_finds_a_copy_that_was_changed(runs, capsys):
    assert tracetui.cli.main([str(runs.trace("data_parallel", side="weight"))]) == 1
    said = capsys.readouterr().out
    assert MODULE in said and f"step {FAULTY_STEP}" in said


@pytest.mark.parametrize("variant", ["tensor_parallel", "unmarked"])
def test_the_boxes_of_two_ranks_add_up_to_the_weights_of_one(runs, variant):
    summary = resharded(runs.trace("data_parallel"), runs.trace(variant, "step"))
    assert (summary["verdict"], summary["coverage"]["complete"]) == ("identical", True)


def test_a_gated_weight_that_was_cut_wrongly_is_named(runs):
    first = resharded(runs.trace("data_parallel"), runs.trace("swapped", "step"))["first"]
    assert (first["module"], first["tensor"]) == ("decoder.layers.1.mlp.linear_fc1", "weight")


@pytest.mark.parametrize("layout", ["resumed", "tp2", "overlapped"])
def test_a_checkpoint_is_the_same_however_it_is_cut(runs, layout):
    summary = resharded(runs.directory / "saved.trace", runs.directory / f"{layout}.trace")
    assert summary["verdict"] == "identical", summary
    assert (summary["compared"]["first_step"], summary["coverage"]["complete"]) == (2, True)


def test_a_master_weight_that_was_rounded_on_the_way_is_named(runs):
    first = resharded(runs.directory / "saved.trace", runs.directory / "rounded.trace")["first"]
    assert first["module"] == "decoder.layers.1.mlp.linear_fc2"
    assert first["tensor"] == "weight master weight"


def test_a_resumed_run_is_identical(runs):
    summary = tracetui.compare(runs.directory / "saved.trace", runs.directory / "resumed.trace")
    assert (summary["verdict"], summary["compared"]["steps"]) == ("identical", 2), summary


def test_a_pipeline_is_compared_with_itself_but_not_with_one_stage(runs):
    summary = tracetui.compare(runs.trace("pipeline"), runs.trace("pipeline", side="b"))
    assert (summary["verdict"], summary["coverage"]["complete"]) == ("identical", True)
    summary = resharded(runs.directory / "saved.trace", runs.directory / "pp2.trace")
    assert summary["verdict"] == "inconclusive", summary


@pytest.mark.parametrize("variant", ["data_parallel", "master_weights"])
def test_the_first_releases_trace_still_compares(runs, variant):
    summary = runs.against_release(variant)
    assert (summary["verdict"], summary["compared"]["steps"]) == ("identical", STEPS)
    first = runs.against_release(variant, "weight")["first"]
    assert (first["step"], first["rank"]) == (FAULTY_STEP, FAULTY_RANK)
