"""Compares one step of each run, cut down to the records that both runs were told to keep."""

from collections.abc import Sequence

from tracetui.trace.records import Kind, Level, Phase, Record, Step
from tracetui.trace.window import name_matches

from .events import Event, StepSource, as_starting_state, broke_off, events_of, is_end_state
from .judgement import StepDiff


def diff_steps(
    a: StepSource,
    step_a: Step,
    b: StepSource,
    step_b: Step,
    ignore: Sequence[str] = (),
    *,
    is_first: bool,
) -> StepDiff:
    """In the first step compared, all of the state that the runs start from is compared too."""
    level = min(step_a.level, step_b.level)
    only = [source.header.only for source in (a, b) if source.header.only]
    # A step that broke off has the state of that moment, which the other run need not have.
    is_cut = (broke_off(a) and not step_a.complete) or (broke_off(b) and not step_b.complete)

    def shared(record: Record) -> bool:
        if record.level is Level.STEP:
            return not (is_cut and is_end_state(record))
        return record.level <= level and all(
            record.module is not None and name_matches(record.module, globs) for globs in only
        )

    wanted = shared if only or is_cut or step_a.level != step_b.level else None
    ours, theirs = events_of(a, step_a, wanted), events_of(b, step_b, wanted)
    ours, theirs = (
        _state_before(a, step_a, ours, theirs, everything=is_first) + ours,
        _state_before(b, step_b, theirs, ours, everything=is_first) + theirs,
    )
    whole = step_a.complete and step_b.complete
    return StepDiff(step_a.number, level, ours, theirs, whole=whole, only=only, ignore=ignore)


def _starting(events: list[Event]) -> set[tuple[Kind, str | None]]:
    return {(e.record.kind, e.record.model) for e in events if e.record.phase is Phase.INIT}


def _state_before(
    source: StepSource, step: Step, own: list[Event], other: list[Event], *, everything: bool
) -> list[Event]:
    """Where the other run starts, this one's starting state is how its previous step ended."""
    has = _starting(own)
    needed = _starting(other) - has
    if not (needed or everything):
        return []
    if (before := source.get(step.number - 1)) is None:
        return []
    return [
        event
        for event in as_starting_state(source, before)
        for key in [(event.record.kind, event.record.model)]
        if key in needed or (everything and key not in has)
    ]
