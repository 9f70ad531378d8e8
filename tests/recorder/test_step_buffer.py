"""The step buffer's columns, and its rules for phases and steps, with no training."""

import gc
import itertools
import sys
import threading

import pytest
import torch

from recorder.buffer import records
from recorder.buffer.records import OpenRecord, OpenSlot, Payload, value_slot
from recorder.buffer.step_buffer import StepBuffer
from recorder.output.freezing import Freezer
from recorder.tensors import slots as reading
from tracetui.trace.records import Kind, Launch, Level, Phase, Role, Slot


def slot(digest=1, writer=None):
    made = OpenSlot(Slot("x", Role.TENSOR, "float32"), digest)
    made.writer = writer.outputs[0].id if writer else 0
    return made


def record(name, *writers, kind=Kind.OP, phase=Phase.OPTIMIZER, **fields):
    """It has an input from each writer, and one output."""
    level = Level.KERNEL if kind is Kind.OP else Level.STEP
    inputs = [slot(writer=each) for each in writers]
    return OpenRecord(kind, phase, level, name, inputs=inputs, outputs=[slot()], **fields)


def buffer_of(*added):
    buffer = StepBuffer()
    for each in added:
        buffer.add(each)
    return buffer


def names(buffer):
    return [site.name for site in buffer.sites]


def frozen(buffer, level=Level.KERNEL):
    return Freezer().freeze(buffer, level)


def test_a_link_into_a_written_part_leads_nowhere():
    first = record("first")
    second = record("second", first)
    buffer = buffer_of(first, second, record("third", first, second))
    assert buffer.holds_slot(first.outputs[0].id)
    assert names(buffer.take(1)) == ["first"]
    assert not buffer.holds_slot(first.outputs[0].id)
    assert (buffer.position(first.id), buffer.position(second.id)) == (None, 0)
    assert [[each.writer for each in r.inputs] for r in frozen(buffer).records] == [[0], [0, 2]]


def test_ops_after_an_update_stay_if_they_write_state_or_look_at_results():
    update, average, draw = record("update"), record("average"), record("draw", module="fc")
    received = record("received", kind=Kind.COLLECTIVE, brings_data=True)
    tail = draw, record("scale", draw), received, average, record("log", update)
    buffer = buffer_of(update, *tail, record("state", average, kind=Kind.STATE))
    assert buffer.split_tail(1) == 4
    assert names(buffer) == ["update", "average", "log", "state", "draw", "scale", "received"]
    assert {(site.phase, site.module) for site in buffer.sites[4:]} == {(Phase.DATA, None)}
    assert [each.live for each in frozen(buffer.take(4)).records] == [False, True, False, True]
    assert frozen(buffer).records[1].inputs[0].writer == 1


def test_only_ops_that_lead_up_to_a_batch_become_data():
    output = record("output", kind=Kind.OUTPUT, phase=Phase.FORWARD, nested=True)
    noise, other = (record(name, phase=Phase.FORWARD) for name in ("noise", "other"))
    mixed = record("mixed", output, noise, phase=Phase.FORWARD)
    buffer = buffer_of(output, noise, other, mixed)
    buffer.relabel_data(record("batch", mixed, kind=Kind.BATCH))
    assert [site.name for site in buffer.sites if site.phase is Phase.DATA] == ["noise"]


def test_ops_before_a_backward_pass_with_no_module_are_the_forward_pass():
    buffer = buffer_of(record("early"), record("batch", kind=Kind.BATCH), record("late"))
    buffer.relabel_forward()
    assert [site.name for site in buffer.sites if site.phase is Phase.FORWARD] == ["late"]


def test_a_restart_keeps_batches_and_the_setup_ops_that_feed_them():
    used = record("used")
    batch = record("batch", used, kind=Kind.BATCH)
    buffer = buffer_of(used, record("unused"), batch, record("trial", nested=True))
    buffer.restart()
    assert names(buffer) == ["used", "unused", "batch"]
    assert [each.name for each in frozen(buffer).records] == ["used", "batch"]
    buffer.forget_setup_ops(1)
    assert names(buffer) == ["unused", "batch"]


def test_outputs_that_come_late_keep_the_links_to_them():
    collective = record("all_reduce", kind=Kind.COLLECTIVE)
    user = record("mark", collective, kind=Kind.MARK)
    buffer = buffer_of(collective, user)
    assert buffer.holds_slot(user.outputs[0].id)
    collective.outputs[0].fill_from(slot(7))
    collective.outputs.append(slot(8))
    buffer.replace_slots(collective)
    step = frozen(buffer.take(2))
    assert step.digests().tolist() == [7, 8, 1, 1]
    assert step.records[1].inputs[0].writer == 2
    buffer.replace_slots(collective)
    assert not buffer.slots.ids


def test_a_record_can_gain_kernels_and_lose_its_bits():
    op = record("op")
    buffer = buffer_of(op)
    for name in "ab":
        buffer.add_kernels(op.id, (Launch(name),))
    buffer.mark_unread(0)
    step = frozen(buffer)
    assert [each.name for each in step.records[0].kernels] == ["a", "b"]
    assert (step.records[0].outputs[0].role, step.digests().tolist()) == (Role.UNREAD, [0])


def test_digests_and_payloads_follow_their_slots_when_records_are_left_out_or_moved():
    op, mark = record("op"), record("mark", kind=Kind.MARK)
    start = record("start", kind=Kind.STATE, phase=Phase.INIT)
    start.outputs[0].digest, start.outputs[0].payload = 5, Payload([1.0, 2.0, 0.0, 0.0], None)
    step = frozen(buffer_of(op, mark, start), Level.STEP)
    assert [each.name for each in step.records] == ["start", "mark"]
    assert step.digests().tolist() == [5, 1]
    assert str(step.stats[:, 1].tolist()) == "[2.0, nan]"


def test_a_snapshot_is_refused_while_rows_move():
    buffer = buffer_of(record("a"), record("b"))
    during = []

    def positions():
        during.append(buffer.snapshot())
        yield 1

    before = buffer.snapshot()
    buffer.rearrange(0, positions())
    assert (names(before), during, names(buffer.snapshot())) == (["a", "b"], [None], ["b"])


def test_threads_that_add_at_once_keep_each_records_slots_together():
    buffer = StepBuffer()

    def add(number):
        for _ in range(500):
            slots = [value_slot(str(number), "int", number) for _ in range(8)]
            buffer.add(OpenRecord(Kind.MARK, Phase.DATA, Level.STEP, str(number), outputs=slots))

    threads = [threading.Thread(target=add, args=(number,)) for number in range(3)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    step = frozen(buffer)
    assert step.digests().tolist() == [int(each.name) for each in step.records for _ in range(8)]
    assert all([s.name for s in each.outputs] == [each.name] * 8 for each in step.records)


def test_the_buffer_holds_no_object_for_a_known_record_or_slot():
    buffer, tensor = StepBuffer(), torch.ones(2)

    def add():
        slots = [reading.read_dense("x", tensor, Role.TENSOR)]
        buffer.add(OpenRecord(Kind.MARK, Phase.DATA, Level.STEP, "mark", outputs=slots))

    add()
    before = len(gc.get_objects())
    for _ in range(1000):
        add()
    assert len(gc.get_objects()) - before < 100
    assert len({*map(id, buffer.sites), *map(id, buffer.slots.sites)}) == 2


def test_sites_are_bounded_and_one_that_was_dropped_is_still_the_same_structure():
    # The extension, whose table has a fixed size, remembers no complex tensor.
    freezer, tensor = Freezer(), torch.ones(1, dtype=torch.complex64)

    def step():
        slots = [reading.describe("x", tensor)]
        mark = OpenRecord(Kind.MARK, Phase.DATA, Level.STEP, "mark", outputs=slots)
        return freezer.freeze(buffer_of(mark), Level.STEP).records

    first, site = step(), reading.describe("x", tensor).site
    for size in range(2, records.MOST_SLOT_SITES + 2):
        reading.describe("x", tensor.expand(size))
    assert reading.describe("x", tensor).site is not site
    assert step() is first


def test_taking_what_another_thread_has_taken_gives_the_rest():
    buffer = buffer_of(record("a"), record("b"), record("c"))
    buffer.take(2)
    assert (names(buffer.take(2)), names(buffer)) == (["c"], [])


@pytest.mark.parametrize("change", ["add", "take", "replace_slots"])
def test_a_record_added_at_any_line_of_a_change_keeps_every_slot_with_its_record(change):
    """As by a signal handler that saves a checkpoint."""
    for moment in itertools.count():
        first = record("first")
        second, third, handler = (record(name, first) for name in ("second", "third", "handler"))
        buffer, lines = buffer_of(first, second), itertools.count()
        second.outputs += [slot()] * (change == "replace_slots")

        def trace(frame, event, _, buffer=buffer, lines=lines, handler=handler, moment=moment):
            if event == "line" and next(lines) == moment:
                buffer.add(handler)
            return trace

        earlier = sys.gettrace()
        sys.settrace(trace)
        try:
            getattr(buffer, change)({"add": third, "take": 1, "replace_slots": second}[change])
        finally:
            sys.settrace(earlier)
        if next(lines) <= moment:
            break
        for each in second, handler:
            rows = buffer.rows_of(buffer.position(each.id))
            assert [buffer.slots.ids[row] for row in rows] == [it.id for it in each.slots()], moment
    assert moment > 5
