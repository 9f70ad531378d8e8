"""What the writer keeps of a run that stalls or is interrupted."""

import threading

import pytest

from tests.store.building import FINISHED, HEADER, facts, op, put, rank_of, step, write
from tests.store.test_writer import wait_for
from tracetui.store.writing.writer import StepEnd, TraceWriter
from tracetui.trace.metadata import Ending, EndKind, LastPosition
from tracetui.trace.records import Level, Phase

PLACE = LastPosition(1, Phase.REDUCE, "blocks.0", "all_reduce", "0-7", 12)
TERMINATED = Ending(EndKind.SIGNAL, "SIGTERM")


@pytest.fixture
def writer(tmp_path):
    writer = TraceWriter(tmp_path / "a", HEADER)
    put(writer, step(0))
    yield writer
    writer.close(FINISHED)


@pytest.mark.parametrize(("ending", "expected"), [(FINISHED, None), (TERMINATED, PLACE)])
def test_the_last_note_stands_unless_the_run_finished(writer, ending, expected):
    writer.last_position(LastPosition(1, Phase.DATA))
    writer.last_position(PLACE)
    assert rank_of(writer.file).last_position == PLACE
    writer.close(ending)
    assert rank_of(writer.file).last_position == expected


def test_a_note_lapses_when_its_step_is_over(writer):
    writer.last_position(PLACE)
    put(writer, step(1))
    writer.close(TERMINATED)
    assert rank_of(writer.file).last_position is None


def test_a_hung_device_keeps_out_neither_notes_nor_the_ending(writer):
    waiting, never = threading.Event(), threading.Event()

    def digests():
        waiting.set()
        never.wait()
        return step(1).digests

    writer.write(1, Level.KERNEL, (op(),), digests, StepEnd.COMPLETE)
    waiting.wait()
    writer.last_position(PLACE)
    writer.interrupt(TERMINATED, step(2))
    never.set()
    rank = rank_of(writer.file)
    rank.verify()
    assert (rank.last_position, rank.ending, rank.damage) == (PLACE, TERMINATED, [])
    assert rank.index["step"].tolist() == [0]


def test_a_draft_continues_the_open_step_and_vanishes_when_that_goes_on(writer, tmp_path):
    whole = step(1, [op("a"), op("b"), op("c")])
    writer.write(1, Level.KERNEL, whole.records[:1], whole.digests[:2], StepEnd.MORE)
    writer.draft(step(1, [op("outdated")]), lambda: False)
    writer.draft(step(1, [op("draft")]), lambda: True)

    def open_step():
        rank = rank_of(writer.file)
        return len(rank.index) == 2 and [record.name for record in rank.read(1).records]

    wait_for(lambda: open_step() == ["a", "draft"])
    writer.write(1, Level.KERNEL, whole.records[1:], whole.digests[2:], StepEnd.COMPLETE)
    writer.close(FINISHED)
    rank, plain = rank_of(writer.file), rank_of(write(tmp_path / "b", [step(0), whole]))
    assert facts(rank.read(1)) == facts(whole)
    assert rank.index["everything"].tolist() == plain.index["everything"].tolist()
