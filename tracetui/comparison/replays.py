"""What --replay found: ops that gave two results for the same inputs."""

from dataclasses import dataclass

from tracetui.job.traces import Trace
from tracetui.store.reading.reader import RankTrace
from tracetui.trace.metadata import TensorKey, UnstableOp
from tracetui.trace.records import Level, Record
from tracetui.trace.vocabulary import SlotName

from .step.place import Place

MOST_STEPS_READ = 200


@dataclass(frozen=True)
class ReplayMismatch:
    side: str  # the run that caught it: "A" or "B"
    place: Place  # the first time
    calls: int
    mismatches: int
    trace: RankTrace
    results: tuple[TensorKey, TensorKey] | None  # of the run and of the replay, if they were kept


def replay_mismatches(side: str, trace: Trace, offset: int = 0) -> list[ReplayMismatch]:
    found = [
        ReplayMismatch(side, _place(t, op, rank, offset), op.calls, op.mismatches, t, op.results)
        for rank, t in trace.ranks.items()
        for op in (t.replays.unstable if t.replays else ())
    ]
    return sorted(found, key=lambda each: each.place.step)


def replayed_calls(trace: Trace) -> int:
    """0 unless every rank replayed something."""
    calls = [each.replays.calls if each.replays else 0 for each in trace.ranks.values()]
    return sum(calls) if all(calls) else 0


def skipped_ops(trace: Trace) -> tuple[str, ...]:
    """The names of the ops that ran and could not be replayed."""
    return tuple(sorted({n for t in trace.ranks.values() if t.replays for n in t.replays.skipped}))


def disagreed(record: Record) -> bool:
    return any(slot.name == SlotName.REPLAY for slot in record.outputs)


def steps_with_mismatches(trace: RankTrace) -> list[int]:
    unstable = trace.replays.unstable if trace.replays else ()
    steps = {each.first_step for each in unstable}
    replayed = trace.index["step"][trace.index["level"] == Level.KERNEL]
    for number in replayed[:MOST_STEPS_READ].tolist() if unstable else ():
        if (step := trace.get(number)) and any(map(disagreed, step.records)):
            steps.add(number)
    return sorted(steps)


def _place(trace: RankTrace, op: UnstableOp, rank: int, offset: int) -> Place:
    records = step.records if (step := trace.get(op.first_step)) else ()
    calls = (record for record in records if (record.name, record.module) == (op.op, op.module))
    launches = (record.kernels for record in calls if disagreed(record))
    return Place(
        step=op.first_step + offset,
        rank=rank,
        phase=op.phase,
        model=op.model,
        module=op.module,
        tensor=op.tensor,
        op=op.op,
        kernels=tuple(kernel.name for kernel in next(launches, ())),
        source=op.source,
        inputs_match=True,
    )
