"""A step reuses the records of the step before it only if every field of them is the same."""

import pytest

from recorder.buffer.records import OpenRecord, OpenSlot
from recorder.buffer.step_buffer import StepBuffer
from recorder.output.freezing import Freezer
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


def op_and_mark(digest=1):
    """An op, and a mark of its result."""
    made, marked = (OpenSlot(Slot("x", Role.TENSOR, "float32", (2,)), digest) for _ in range(2))
    op = OpenRecord(Kind.OP, Phase.FORWARD, Level.KERNEL, "aten.ones", outputs=[made])
    mark = OpenRecord(Kind.MARK, Phase.FORWARD, Level.STEP, "mark", outputs=[marked])
    marked.writer = made.id
    return [op, mark]


def freeze(freezer, records):
    buffer = StepBuffer()
    for record in records:
        buffer.add(record)
    return freezer.freeze(buffer, Level.KERNEL)


def after_a_plain_step(changed):
    freezer = Freezer()
    freeze(freezer, op_and_mark())
    return freeze(freezer, changed).records


def test_new_digests_keep_the_records():
    freezer = Freezer()
    first, second = (freeze(freezer, op_and_mark(digest)) for digest in (1, 2))
    assert second.records is first.records
    assert (first.digests().tolist(), second.digests().tolist()) == ([1, 1], [2, 2])
    assert (first.records[0].live, first.records[1].outputs[0].writer) == (True, 1)


@pytest.mark.parametrize("field", sorted(set(Record._fields) - {"live", "inputs", "outputs"}))
def test_a_change_in_a_record_is_kept(field):
    changed = op_and_mark()
    setattr(changed[1], field, OTHER_RECORD[field])
    assert getattr(after_a_plain_step(changed)[1], field) == OTHER_RECORD[field]


@pytest.mark.parametrize("field", sorted(set(Slot._fields) - {"writer", "seen"}))
def test_a_change_in_a_slot_is_kept(field):
    changed = op_and_mark()
    slot = changed[1].outputs[0]
    slot.site = slot.site._replace(**{field: OTHER_SLOT[field]})
    assert getattr(after_a_plain_step(changed)[1].outputs[0], field) == OTHER_SLOT[field]


def test_a_change_in_the_links_is_kept():
    changed = op_and_mark()
    marked = changed[1].outputs[0]
    marked.writer, marked.seen = 0, marked.writer
    op, mark = after_a_plain_step(changed)
    assert (op.live, mark.outputs[0].writer, mark.outputs[0].seen) == (False, 0, 1)


def test_a_slot_that_changes_sides_is_kept():
    changed = op_and_mark()
    changed[1].inputs, changed[1].outputs = changed[1].outputs, []
    mark = after_a_plain_step(changed)[1]
    assert (len(mark.inputs), len(mark.outputs)) == (1, 0)
