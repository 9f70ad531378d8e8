"""Small runs, written with the real writer."""

from pathlib import Path

import numpy as np

from tracetui.job.traces import open_trace
from tracetui.store.reading.reader import RankTrace
from tracetui.store.writing.writer import StepEnd, TraceWriter
from tracetui.trace.metadata import Ending, EndKind, Header
from tracetui.trace.records import Kind, Level, Phase, Record, Role, Slot, Step

HEADER = Header("job", Level.KERNEL)
FINISHED = Ending(EndKind.FINISHED)
TENSOR = Slot("0", Role.TENSOR, "float32", (2, 3), "cpu")


def op(name="aten.mm", **fields):
    fields = {"inputs": (TENSOR,), "outputs": (TENSOR,), **fields}
    return Record(Kind.OP, Phase.FORWARD, Level.KERNEL, name, "Net", "fc", **fields)


ONE_OP = (op(),)


def step(number, records=ONE_OP, *, complete=True):
    slots = sum(len(record.inputs) + len(record.outputs) for record in records)
    digests = np.random.default_rng(abs(number)).integers(0, 1 << 64, slots, dtype=np.uint64)
    return Step(number, Level.KERNEL, complete, tuple(records), digests)


def put(writer: TraceWriter, whole: Step, cuts=()) -> None:
    """Write a step, in parts that begin at these records."""
    used = 0
    edges = [0, *cuts, len(whole.records)]
    for number in range(1, len(edges)):
        records = whole.records[edges[number - 1] : edges[number]]
        slots = sum(len(record.inputs) + len(record.outputs) for record in records)
        end = StepEnd.COMPLETE if whole.complete else StepEnd.PARTIAL
        if number < len(edges) - 1:
            end = StepEnd.MORE
        writer.write(whole.number, whole.level, records, whole.digests[used : used + slots], end)
        used += slots


def write(file: Path, steps, header=HEADER, cuts=()) -> Path:
    writer = TraceWriter(file, header)
    for each in steps:
        put(writer, each, cuts)
    writer.close(FINISHED)
    return file


def rank_of(path) -> RankTrace:
    (rank,) = open_trace(path).ranks.values()
    return rank


def facts(whole: Step):
    return whole.number, whole.level, whole.complete, whole.records, whole.digests.tolist()
