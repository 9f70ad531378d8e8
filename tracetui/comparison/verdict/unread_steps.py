"""What follows for a verdict from the steps whose state `--every` left unread."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tracetui.store.reading.reader import RankTrace
from tracetui.trace.records import YIELD_KINDS, Kind, Level, Phase

from ..coverage.weights import is_weight
from ..rank import RankDiff
from ..ranks.origin_rank import Divergence
from ..result import Remark, RemarkCode, Status, StepSpan
from ..shared_steps import NO_STATE
from ..step.events import Event, events_of, is_end_state, is_starting_state, with_last_state
from ..step.judgement import StepDiff


def with_window(diffs: Mapping[int, RankDiff], found: Divergence) -> Divergence:
    if (earliest := _earliest_step(diffs, found)) is None:
        return found
    is_unplaced = not _is_in_given_data(diffs[found.rank].a, found)
    return replace(found, earliest_step=earliest, is_unplaced=is_unplaced)


def mark_first_seen(diffs: Mapping[int, RankDiff], found: Divergence) -> None:
    """No rank's step is known to hold the origin, or to have only received the difference."""
    step = found.diff.number
    for rank, diff in diffs.items():
        own = diff.lasting_difference
        if rank in found.origin_ranks or (own and own.step == step):
            diff.relabel(step, Status.FIRST_SEEN)


def _is_in_given_data(trace: RankTrace, found: Divergence) -> bool:
    """Whether what differs is data that weights which differ unseen cannot have made."""
    pair, value = found.origin.pair, found.origin.value
    if pair.record.kind is Kind.BATCH:
        return True
    earlier = (each.record.kind for each in found.diff.pairs[: pair.position])
    # An earlier pass or another rank may have computed it, as for a pipeline's stage.
    if pair.record.phase is not Phase.DATA or trace.header.world_size > 1 or Kind.INPUT in earlier:
        return False
    # Under torch.func, weights are arguments.
    start = trace.get(int(trace.index["step"][0]))
    weights = filter(is_weight, start.records if start else ())
    shapes = {slot.shape for record in weights for slot in record.outputs}
    return value is not None and value.slot.shape not in shapes


def _earliest_step(diffs: Mapping[int, RankDiff], found: Divergence) -> int | None:
    """From which step on a difference may have gone unseen. None if it began where it shows."""
    step, record, own = found.diff.number, found.origin.pair.record, diffs[found.rank]
    if found.healed or not (own.a.header.every or own.b.header.every):
        return None
    unread = [each for each in diffs.values() if not each.shared.with_state.all()]
    earliest = min((_after_equal_state(each, step) for each in unread), default=step)
    follows_update = is_end_state(record) or record.kind in YIELD_KINDS
    is_unread = earliest < step or (follows_update and own.is_loss_only(step))
    # Under a pipeline, this rank's state may stay equal while another's does not.
    differing = [each for each in diffs.values() if each.first_difference is not None]
    if not is_unread or all(each.next_state_is_equal(step) for each in (own, *differing)):
        return None
    return earliest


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
