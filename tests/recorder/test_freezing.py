"""A step reuses the records of the step before it only if every field of them is the same."""

import pytest

from recorder.buffer.entries import Entry, Reading
from recorder.buffer.freezing import Freezer
from tracetui.trace.records import Kind, Launch, Level, Phase, Placement, Record, Role, Slot

OTHER_RECORD = {
    "kind": Kind.LOSS,
    "phase": Phase.BACKWARD,
    "level": Level.LAYER,
    "name": "other",
    "model": "other",
    "module": "other",
    "caller": "other",
    "source": "other.py:1",
    "nested": True,
    "kernels": (Launch("other"),),
}
OTHER_SLOT = {
    "name": "other",
    "role": Role.HELD,
    "dtype": "int8",
    "shape": (3,),
    "device": "cuda:0",
    "strides": (2,),
    "text": "other",
    "placement": Placement((4,), (2,), "0-1"),
}


def entries(digest=1):
    """An op, and a mark of its result."""
    made, marked = (Reading("x", Role.TENSOR, "float32", (2,), digest=digest) for _ in range(2))
    op = Entry(Kind.OP, Phase.FORWARD, Level.KERNEL, "aten.ones", outputs=[made])
    mark = Entry(Kind.MARK, Phase.FORWARD, Level.STEP, "mark", outputs=[marked])
    made.entry, marked.entry, marked.writer = op, mark, made
    return [op, mark]


def after_a_plain_step(changed):
    freezer = Freezer()
    freezer.freeze(entries(), Level.KERNEL)
    return freezer.freeze(changed, Level.KERNEL).records


def test_new_digests_keep_the_records():
    freezer = Freezer()
    first, second = (freezer.freeze(entries(digest), Level.KERNEL) for digest in (1, 2))
    assert second.records is first.records
    assert (first.digests().tolist(), second.digests().tolist()) == ([1, 1], [2, 2])
    assert (first.records[0].live, first.records[1].outputs[0].writer) == (True, 1)


@pytest.mark.parametrize("field", sorted(set(Record._fields) - {"live", "inputs", "outputs"}))
def test_a_change_in_a_record_is_kept(field):
    changed = entries()
    setattr(changed[1], field, OTHER_RECORD[field])
    assert getattr(after_a_plain_step(changed)[1], field) == OTHER_RECORD[field]


@pytest.mark.parametrize("field", sorted(set(Slot._fields) - {"writer", "seen"}))
def test_a_change_in_a_slot_is_kept(field):
    changed = entries()
    setattr(changed[1].outputs[0], field, OTHER_SLOT[field])
    assert getattr(after_a_plain_step(changed)[1].outputs[0], field) == OTHER_SLOT[field]


def test_a_change_in_the_links_is_kept():
    changed = entries()
    marked = changed[1].outputs[0]
    marked.writer, marked.seen = None, marked.writer
    op, mark = after_a_plain_step(changed)
    assert (op.live, mark.outputs[0].writer, mark.outputs[0].seen) == (False, 0, 1)


def test_a_slot_that_changes_sides_is_kept():
    changed = entries()
    changed[1].inputs, changed[1].outputs = changed[1].outputs, []
    mark = after_a_plain_step(changed)[1]
    assert (len(mark.inputs), len(mark.outputs)) == (1, 0)
