"""FSDP1 on two ranks."""

import pytest
import torch

import tracetui.cli
from tests.distributed.launching import read
from tests.stacks.launching import Recordings, needs, record_command
from tracetui.comparison.reshard import WholeState
from tracetui.job.traces import open_trace
from tracetui.trace.records import Kind, Phase

pytestmark = [*needs(), pytest.mark.skipif(torch.__version__ < "2.7", reason="needs torch 2.7")]

STACK, MODULE = "with_fsdp1", "blocks.1.down"
PLAIN = "flat", "original"
WITH_FAULTS = [
    *((name, level) for name in PLAIN for level in ("layer", "kernel")),
    *((name, "layer") for name in ("flat_mixed", "original_mixed", "unsharded")),
]
EVERY = [*WITH_FAULTS, *((name, "step") for name in PLAIN)]


@pytest.fixture(scope="module")
def runs(python, tmp_path_factory):
    return Recordings(python, tmp_path_factory.mktemp("fsdp1"), STACK)


@pytest.mark.parametrize("variant, level", EVERY)
def test_recording_changes_no_bit_and_starts_no_collective(runs, variant, level):
    runs.check_bits_unchanged(variant, level)


@pytest.mark.parametrize("variant, level", EVERY)
def test_an_equal_pair_is_identical_in_all_of_its_steps_and_weights(runs, variant, level):
    runs.check_identical(variant, level)


@pytest.mark.parametrize("variant", PLAIN)
def test_every_third_step_is_enough_to_see_a_fault(runs, variant):
    runs.check_unread_steps(variant)


@pytest.mark.parametrize("side", ["gradient", "weight"])
@pytest.mark.parametrize("variant, level", WITH_FAULTS)
def test_a_fault_on_one_rank_is_named(runs, variant, level, side):
    runs.check_fault_named(variant, side, MODULE, level)


@pytest.mark.parametrize("variant", PLAIN)
def test_step_level_names_the_rank_of_a_gradient_and_the_module_of_a_weight(runs, variant):
    runs.check_fault_named(variant, "gradient", None, "step")
    runs.check_fault_named(variant, "weight", MODULE, "step")


def test_nothing_is_said_while_recording(runs):
    assert "tracetui:" not in runs.output


def test_a_script_with_no_edit_records_the_same(python, runs, tmp_path):
    runs.check_identical("flat", other=record_command(python, tmp_path / "c.trace", STACK, "flat"))


def test_a_model_that_was_freed_ends_as_one_that_was_not(runs):
    freed = runs.trace("collected", "step")
    runs.check_identical("flat", "step", other=freed)
    names = {(each.module, each.name) for each in open_trace(freed).ranks[1].closing().records}
    assert (MODULE, "weight") in names and not any("flat" in name for _, name in names)


@pytest.mark.parametrize("variant", PLAIN)
def test_no_record_has_the_flat_parameters_name(runs, variant):
    records = [each.record for each in read(runs.trace(variant), 1, 1)]
    assert not any("flat" in each.name or "group 0 parameter" in each.name for each in records)
    kinds = {each.kind for each in records if (each.module, each.name) == (MODULE, "weight")}
    assert kinds >= {Kind.LOCAL_GRADIENT, Kind.REDUCTION, Kind.UPDATE, Kind.OPTIMIZER_STATE}
    assert {each.phase for each in records if each.name == "reduce_scatter"} == {Phase.REDUCE}


def whole_state(path, step):
    tensors = WholeState(open_trace(path), step).tensors
    return {(key, n): s.whole_tensors() for key, slots in tensors.items() for n, s in slots.items()}


@pytest.mark.parametrize("variant", [*PLAIN, "unsharded"])
def test_the_pieces_add_up_to_ddps_weights_and_moments(runs, variant):
    """On two ranks both take the same mean, so the runs stay equal as they train."""
    ours, ddp = runs.trace(variant), runs.trace("ddp", "step")
    assert whole_state(ours, 3) == whole_state(ddp, 3)
    summary = tracetui.compare(ours, ddp, guarantee="reshard")
    assert (summary["verdict"], summary["coverage"]["complete"]) == ("identical", True)


@pytest.mark.parametrize("side, code", [("a", 0), ("weight", 1)])
def test_one_unsharded_trace_is_checked_by_its_replicas(runs, side, code):
    assert tracetui.cli.main([str(runs.trace("unsharded", side=side))]) == code
