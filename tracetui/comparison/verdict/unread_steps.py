"""What follows for a verdict from the steps whose state `--every` left unread."""

from collections.abc import Iterator, Mapping, Sequence

from tracetui.store.reading.reader import RankTrace
from tracetui.trace.records import YIELD_KINDS, Level, Phase

from ..coverage.weights import is_weight
from ..rank import RankDiff
from ..ranks.origin_rank import Divergence
from ..result import Remark, RemarkCode, StepSpan
from ..shared_steps import NO_STATE
from ..step.events import Event, events_of, is_end_state, is_starting_state, with_last_state
from ..step.judgement import StepDiff


def earliest_step(diffs: Mapping[int, RankDiff], found: Divergence) -> int | None:
    """From which step on a difference may have gone unseen. None if it began where it shows."""
    rank, diff, origin = found.rank, found.diff, found.origin
    ends = [pair for pair in diff.pairs if pair.is_shared and is_end_state(pair.record)]
    ends_alike = bool(ends) and not any(pair in diff.counted for pair in ends)
    record = origin.pair.record
    if ends_alike or found.healed or record.phase is Phase.INIT:
        return None
    unread = [each for each in diffs.values() if not each.shared.with_state.all()]
    earliest = min((_after_equal_state(each, diff.number) for each in unread), default=diff.number)
    follows_update = is_end_state(record) or record.kind in YIELD_KINDS
    is_unread = follows_update and diffs[rank].is_loss_only(diff.number)
    return earliest if earliest < diff.number or is_unread else None


def _after_equal_state(diff: RankDiff, step: int) -> int:
    read = diff.common[diff.shared.with_state & (diff.common < step)]
    if len(read):
        return int(read[-1]) + 1
    first = int(diff.common[0])
    if diff.both_ran_before and first in diff.compared:
        pairs = diff.step(first).pairs
        if not any(pair.is_shared and is_starting_state(pair.record) for pair in pairs):
            return max(diff.starts)  # --steps begins among the unread steps
    return first


def unread_ending(diff: RankDiff, ignore: Sequence[str]) -> Iterator[Remark]:
    """Equal losses prove nothing of the weights, so `identical` needs the state at the end."""
    if not len(diff.compared):
        return
    first, last = int(diff.compared[0]), int(diff.compared[-1])
    read = diff.common[diff.shared.with_state]
    if (len(read) and read[-1] >= last) or _end_alike(diff, last, ignore):
        return
    yield Remark(RemarkCode.STATE_NOT_COMPARED, step=int(read[-1]) + 1 if len(read) else first)


def steps_with_proof(diff: RankDiff, held: StepSpan) -> StepSpan:
    """The part of them to suggest for --steps, which must end with a state that both read."""
    if (with_state := diff.shared.with_state).all():
        return held
    read = diff.common[with_state & (diff.common <= held.last)]
    last = int(read[-1]) if len(read) else held.last
    return StepSpan(held.first, last, last - held.first + 1)


def _end_alike(diff: RankDiff, last: int, ignore: Sequence[str]) -> bool:
    """A run that learnt too late which step was its last holds that state in what follows it."""
    ours, theirs = _last_state(diff.a, last), _last_state(diff.b, last - diff.offset)
    diff.renaming.apply(last, ours, theirs)
    ends = StepDiff(last, Level.STEP, ours, theirs, whole=False, ignore=ignore, idle_before=_none)
    shared = [pair.is_shared for pair in ends.pairs if is_weight(pair.record)]
    has_finals = diff.shared.closing_step is not None  # which hold the modules that one side lacks
    return ends.first is None and any(shared) and (has_finals or all(shared))


def _none() -> None:
    """The step before is not looked at."""


def _last_state(trace: RankTrace, last: int) -> list[Event]:
    for number in last, last + 1:
        row = trace.row(number)
        if row is not None and row["state"] != NO_STATE and (number == last or not row["complete"]):
            step = trace.get(number)
            return with_last_state(events_of(trace, step, is_end_state)) if step else []
    return []
