"""torchtitan's debug model on two ranks."""

import sys

import pytest

from tests.stacks.launching import Recordings, needs

pytestmark = needs("torchtitan")

VARIANTS = "fsdp", "tensor_parallel"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    # It imports Triton, which the fork server shuts out.
    return Recordings(sys.executable, tmp_path_factory.mktemp("torchtitan"), "with_torchtitan")


@pytest.mark.parametrize("variant", VARIANTS)
def test_recording_changes_no_bit_and_starts_no_collective(runs, variant):
    runs.check_bits_unchanged(variant)


@pytest.mark.parametrize("variant", VARIANTS)
def test_an_equal_pair_is_identical_in_all_of_its_steps_and_weights(runs, variant):
    runs.check_identical(variant)


@pytest.mark.parametrize("side", ["gradient", "weight"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_fault_on_one_rank_is_named(runs, variant, side):
    runs.check_fault_named(variant, side, "layers.1.feed_forward.w2")
