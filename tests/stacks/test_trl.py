"""TRL's SFTTrainer with PEFT's LoRA on two ranks."""

import pytest

import tracetui
from tests.stacks.launching import Recordings, needs

pytestmark = needs("trl", "peft")

MODULE = "base_model.model.model.layers.0.self_attn.v_proj.lora_B.default"
LEVELS = "step", "layer", "kernel"


@pytest.fixture(scope="module")
def runs(python, tmp_path_factory):
    return Recordings(python, tmp_path_factory.mktemp("trl"), "with_trl")


@pytest.mark.parametrize("level", LEVELS)
def test_recording_changes_no_bit_and_starts_no_collective(runs, level):
    runs.check_bits_unchanged("lora", level)


@pytest.mark.parametrize("level", LEVELS)
def test_an_equal_pair_is_identical_in_all_of_its_steps_and_weights(runs, level):
    runs.check_identical("lora", level)


@pytest.mark.parametrize("side", ["gradient", "weight"])
@pytest.mark.parametrize("level", LEVELS)
def test_a_fault_on_one_rank_is_named(runs, level, side):
    module = None if (level, side) == ("step", "gradient") else MODULE
    runs.check_fault_named("lora", side, module, level)


def test_only_the_adapters_count_as_trained(runs):
    coverage = tracetui.compare(runs.trace("lora"), runs.trace("lora", side="b"))["coverage"]
    assert (coverage["trained_weights"], coverage["weights"]) == (4, 16)
