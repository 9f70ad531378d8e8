"""Prepares two steps for their judgement: the records that both hold, under the same names."""

from collections.abc import Hashable, Sequence
from itertools import count

from tracetui.trace.records import Kind, Level, Phase, Record, Step
from tracetui.trace.vocabulary import RecordName

from .events import (
    Event,
    StepSource,
    as_starting_state,
    broke_off,
    events_of,
    is_end_state,
    is_loss_only,
    lacks_state,
    read_by_both,
    with_last_state,
)
from .idle import idle_keys
from .judgement import StepDiff, is_selected
from .renaming import Renaming
from .unplaced import comparable_events, lacks_places
from .yields import with_closing

_FOR_OTHERS = RecordName.UNPLACED, RecordName.CHANGED_GRADIENT


def diff_steps(
    a: StepSource,
    step_a: Step,
    b: StepSource,
    step_b: Step,
    ignore: Sequence[str] = (),
    *,
    is_first: bool,
    renaming: Renaming | None = None,
    looks_back: bool = True,
    closings: tuple[Step, Step] | None = None,
) -> StepDiff:
    """Compare two steps in the records that both runs were told to keep.

    In the first step compared, all of the state that the runs start from is compared too.
    In the last, so are their `closings`.
    """
    whole = step_a.complete and step_b.complete
    level = min(step_a.level, step_b.level)
    only = [source.header.only for source in (a, b) if source.header.only]
    # A step that broke off has the state of that moment, which the other run need not have.
    is_cut = (broke_off(a) and not step_a.complete) or (broke_off(b) and not step_b.complete)

    has_every = bool(a.header.every or b.header.every)
    is_read = read_by_both(step_a, step_b) if has_every and is_loss_only(step_a, step_b) else None

    def shared(record: Record) -> bool:
        if is_read is not None and not is_read(record):
            return False
        if record.level is Level.STEP:
            return not (is_cut and is_end_state(record))
        return record.level <= level and is_selected(record.module, only)

    if lacks_places(a, step_a, b, step_b):
        few, level = comparable_events(a, step_a, b, step_b, shared), min(level, Level.LAYER)
        return StepDiff(step_a.number, level, *few, whole=whole, only=only, ignore=ignore)
    wanted = shared if only or is_cut or is_read or step_a.level != step_b.level else None
    ours, theirs = events_of(a, step_a, wanted), events_of(b, step_b, wanted)
    ours, theirs = ([e for e in side if not _is_for_others(e.record)] for side in (ours, theirs))
    ours, theirs = (
        _state_before(a, step_a, ours, theirs, everything=is_first) + ours,
        _state_before(b, step_b, theirs, ours, everything=is_first) + theirs,
    )
    if is_read is not None:
        ours, theirs = with_last_state(ours), with_last_state(theirs)
    if has_every:
        ours, theirs = (
            _paired_start(ours, b, step_b, theirs),
            _paired_start(theirs, a, step_a, ours),
        )
    renaming, number = renaming or Renaming(), step_a.number
    renamed = None if step_a.records is step_b.records else renaming.apply(number, ours, theirs)
    if closings is not None:
        ours, theirs = with_closing(a, ours, closings[0]), with_closing(b, theirs, closings[1])

    def idle_before() -> set[Hashable] | None:
        if not looks_back:
            return None
        keys: set[Hashable] = set()
        for back in count(1):  # as far as the last step whose state was read
            before_a, before_b = a.get(number - back), b.get(step_b.number - back)
            if before_a is None or before_b is None:
                return keys if back == 1 else None
            given = a, before_a, b, before_b, ignore
            diff = diff_steps(*given, is_first=False, renaming=renaming, looks_back=False)
            keys.update(key for value in diff.idle for key in idle_keys(value))
            if not (has_every and lacks_state(before_a, before_b)):
                break
        return keys

    return StepDiff(
        *(number, level, ours, theirs),
        whole=whole,
        only=only,
        ignore=ignore,
        renamed=renamed,
        idle_before=idle_before,
        offset=step_a.number - step_b.number,
    )


def _paired_start(own: list[Event], other: StepSource, step: Step, its: list[Event]) -> list[Event]:
    """Without a starting state that the other run may have had too, in a step left unread."""
    starts = {e.record.kind for e in own if e.record.phase is Phase.INIT}
    starts -= {e.record.kind for e in its if e.record.phase is Phase.INIT}
    if not starts or not lacks_state(*filter(None, (step, other.get(step.number - 1)))):
        return own
    return [e for e in own if e.record.phase is not Phase.INIT or e.record.kind not in starts]


def _is_for_others(record: Record) -> bool:
    """Whether it is there for a trace of the first release, or for a comparison within rounding."""
    return record.kind is Kind.CONTEXT and record.name in _FOR_OTHERS


def _state_before(
    source: StepSource, step: Step, own: list[Event], other: list[Event], *, everything: bool
) -> list[Event]:
    """Where the other run starts, this one's starting state is how its previous step ended."""
    has, other_has = (
        {(e.record.kind, e.record.model) for e in events if e.record.phase is Phase.INIT}
        for events in (own, other)
    )
    needed = other_has - has
    if not (needed or everything) or (before := source.get(step.number - 1)) is None:
        return []
    state = ((e, (e.record.kind, e.record.model)) for e in as_starting_state(source, before))
    return [event for event, key in state if key in needed or (everything and key not in has)]
