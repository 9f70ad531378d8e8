"""Causes of a difference in what the runs end with or save."""

import copy
import io

import pytest
import torch

from tests.comparison import test_yields as scripts
from tests.diagnose.jobs import wins
from tests.training import mlp


@wins("final-state")
@pytest.mark.parametrize(
    ("script", "says"),
    [
        (scripts.reloads_another_snapshot, "ends as `load_state_dict` at "),
        (scripts.casts_the_model_at_the_end, "equal when a step last read it"),
        (scripts.fills_a_new_model_after_training, "and never called it"),
        (scripts.counts_in_extra_state, "`get_extra_state`"),
        (scripts.replaces_a_layer_at_the_end, "Only in B"),
    ],
)
def test_a_final_state(cause_of, script, says):
    assert says in cause_of(lambda is_b: script(is_b, None), "step").evidence


@wins("saved-tensor")
def test_a_saved_tensor_that_no_module_holds(cause_of):
    cause = cause_of(lambda is_b: scripts.saves_a_plain_tensor_in_mid_run(is_b, None), "step")
    assert "No module or optimizer differs" in cause.evidence


def test_another_epoch_is_saved_as_the_best(cause_of):
    def script(is_b):
        model, epochs = mlp(), []
        scripts.trained(
            model, before_step=lambda _: epochs.append(copy.deepcopy(model.state_dict()))
        )
        torch.save(epochs[is_b], io.BytesIO())

    assert "B's bits are those of fc1.weight after step 0" in cause_of(script, "step").evidence
