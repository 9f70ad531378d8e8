"""One step against another, with no file and no training."""

from types import SimpleNamespace

import numpy as np

from tests.ui.made_runs import BAD_BLOCK, BAD_STEP, step_of, tensor
from tracetui.comparison.step.place import locate
from tracetui.comparison.step.preparation import diff_steps
from tracetui.trace.metadata import Header
from tracetui.trace.records import Kind, Level, Phase, Record, Role, Slot, Step

SOURCE = SimpleNamespace(header=Header("job", Level.KERNEL), ending=None, get=lambda step: None)


def diff_of(a, b, ignore=()):
    ours, theirs = (
        Step(BAD_STEP, Level.KERNEL, True, tuple(records), np.array(digests, np.uint64))
        for records, digests in (a, b)
    )
    return diff_steps(SOURCE, ours, SOURCE, theirs, ignore, is_first=True)


def test_the_origin_is_the_op_with_equal_inputs():
    diff = diff_of(step_of(BAD_STEP, False), step_of(BAD_STEP, True))
    place = locate(diff, diff.first)
    assert (place.op, place.module, place.inputs_match) == ("aten.mm", f"blocks.{BAD_BLOCK}", True)


def test_equal_steps_have_no_origin():
    diff = diff_of(step_of(BAD_STEP, False), step_of(BAD_STEP, False))
    assert diff.first is None
    assert diff.has_proof


def test_a_users_training_argument_does_not_pair_with_the_recorders_flag():
    def call(*flags):
        slots = (tensor("input 0"), *(Slot(name, Role.VALUE, "bool") for name, _ in flags))
        record = Record(Kind.INPUT, Phase.FORWARD, Level.LAYER, "Net", "Net", "", inputs=slots)
        return [record], [7, *(value for _, value in flags)]

    own = ("training", 1), ("grad enabled", 1)
    (pair,) = diff_of(call(("training", 0), *own), call(*own)).pairs
    assert not pair.differing
    assert [(value.slot.name, value.digest) for value in pair.unshared] == [("training", 0)]
