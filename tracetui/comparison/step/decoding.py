"""Decode one step of each side, cut down to what the two can be compared in."""

from collections.abc import Sequence

from tracetui.store.reading.reader import RankTrace
from tracetui.trace.records import Kind, Level, Phase, Record, Step
from tracetui.trace.window import name_matches

from ..shared_steps import broke_off
from .events import Event, as_starting_state, events_of, is_end_state
from .judgement import StepDiff


def diff_step(
    a: RankTrace, b: RankTrace, number: int, offset: int, ignore: Sequence[str], *, is_first: bool
) -> StepDiff:
    step_a, step_b = a.read(number), b.read(number - offset)
    level = min(step_a.level, step_b.level)
    only = [trace.header.only for trace in (a, b) if trace.header.only]
    # A step that broke off has the state of that moment, which the other run need not have.
    is_torn = (broke_off(a) and not step_a.complete) or (broke_off(b) and not step_b.complete)

    def shared(record: Record) -> bool:
        if record.level is Level.STEP:
            return not (is_torn and is_end_state(record))
        return record.level <= level and all(
            record.module is not None and name_matches(record.module, globs) for globs in only
        )

    wanted = shared if only or is_torn or step_a.level != step_b.level else None
    ours, theirs = events_of(a, step_a, wanted), events_of(b, step_b, wanted)
    ours, theirs = (
        _carried_in(a, step_a, ours, theirs, everything=is_first) + ours,
        _carried_in(b, step_b, theirs, ours, everything=is_first) + theirs,
    )
    whole = step_a.complete and step_b.complete
    return StepDiff(number, level, ours, theirs, whole=whole, only=only, ignore=ignore)


def _starting(events: list[Event]) -> set[tuple[Kind, str | None]]:
    return {(e.record.kind, e.record.model) for e in events if e.record.phase is Phase.INIT}


def _carried_in(
    trace: RankTrace, step: Step, own: list[Event], other: list[Event], *, everything: bool
) -> list[Event]:
    """Where the other run starts, this one's starting state is how its last step ended."""
    has = _starting(own)
    needed = _starting(other) - has
    if not (needed or everything):
        return []
    if (before := trace.get(step.number - 1)) is None:
        return []
    return [
        event
        for event in as_starting_state(trace, before)
        for key in [(event.record.kind, event.record.model)]
        if key in needed or (everything and key not in has)
    ]
