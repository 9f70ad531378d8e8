"""The verdict on two runs: step by step on every rank, or by their starting state alone."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from tracetui.job.traces import Trace
from tracetui.store.progress import Progress, share
from tracetui.store.reading.reader import RankTrace
from tracetui.trace.metadata import EndKind, Guarantee
from tracetui.trace.records import Kind, Level, Step
from tracetui.trace.selections import Window
from tracetui.trace.vocabulary import SlotName

from ..coverage.gaps import coverage_problems
from ..coverage.tally import Tally
from ..notes import Notes
from ..patterns import VerdictCache
from ..rank import RankDiff
from ..ranks.origin_rank import Divergence, find_divergence, groups_of_two_runs, mark_receivers
from ..ranks.replicas import collective_mismatch
from ..replays import replay_mismatches
from ..reshard import Resharding
from ..result import (
    Omission,
    OmissionReason,
    Remark,
    RemarkCode,
    StepSpan,
    TensorCoverage,
    Verdict,
    span_of,
)
from ..resume import Resume, find_resume
from ..step.align import align
from ..step.events import as_starting_state, broke_off
from ..step.place import locate
from ..step.unplaced import lacks_places, older_side
from .endings import doubtful_endings
from .one_run import (
    blocking,
    by_rank,
    capped,
    missing_data,
    missing_ranks,
    perturbations,
    run_notes,
    unread_tensors,
)
from .result import ComparisonResult, Coverage, verdict_of
from .unread_steps import mark_first_seen, steps_with_proof, unread_ending, with_window

THOROUGH_RANKS = 4
# Beside a trace of format 1 these would be false: its run may have saved the same.
_EXTRA_YIELDS = (RemarkCode.EXTRA_SAVE, RemarkCode.EXTRA_FINAL_STATE)


def compare_runs(
    a: Trace,
    b: Trace,
    window: Window | None,
    ignore: Sequence[str],
    guarantee: Guarantee | None,
    progress: Progress,
) -> ComparisonResult:
    shared = sorted(a.ranks.keys() & b.ranks.keys())
    resume = find_resume(a.ranks[shared[0]], b.ranks[shared[0]]) if shared else Resume()
    offset, notes, tally, cache = resume.offset, Notes(), Tally(), VerdictCache()
    diffs: dict[int, RankDiff] = {}
    for at, rank in enumerate(shared):
        progress(at, len(shared))
        given = a.ranks[rank], b.ranks[rank], offset, window, ignore, notes, tally, cache
        part = share(progress, at, len(shared))
        diffs[rank] = RankDiff(*given, thorough=at < THOROUGH_RANKS, progress=part)
    is_resumed = bool(shared) and diffs[shared[0]].is_resumed

    first, lasting = (each and with_window(diffs, each) for each in _divergences(diffs))
    if (last := lasting or first) and last.is_unplaced:
        mark_first_seen(diffs, last)
    place = first.place if first else None
    problems = _problems(a, b, diffs, window, ignore, has_diverged=first is not None)
    older = tuple(_no_closing(diffs))
    released = older_side(a.first_rank, b.first_rank)
    tensors = tally.result(ignore, older[0].side if older else released)
    coverage = replace(_coverage(diffs, resume), tensors=tensors)
    waived: list[Remark] = []
    if coverage.steps and first is None:
        gaps = blocking(coverage_problems(coverage.tensors, released))
        # Whatever else is amiss with such a trace, it has to be recorded again.
        is_outdated = any(each.code is RemarkCode.WEIGHTS_NOT_RECORDED for each in gaps)
        problems = gaps + problems if is_outdated else problems + gaps
        ends = dict.fromkeys(e for diff in diffs.values() for e in doubtful_endings(diff, ignore))
        problems += blocking(each for each in ends if each.code is not RemarkCode.WAIVED)
        waived = [each for each in ends if each.code is RemarkCode.WAIVED]
    used = {Remark(RemarkCode.WAIVED_NOTHING, detail=each.detail) for each in waived}
    for diff in diffs.values() if verdict_of(problems, place) is not Verdict.IDENTICAL else ():
        diff.mark_unchecked()
    steps = [place.step] if place else []
    mismatches = collective_mismatch("A", a, steps)
    mismatches += collective_mismatch("B", b, [step - offset for step in steps])
    listed = capped(mismatches + problems)
    if first and diffs[first.rank].has_hole_before(first.diff.number):
        listed += (Remark(RemarkCode.UNREADABLE_BEFORE_ORIGIN, blocks_identical=True),)
    return ComparisonResult(
        verdict_of(problems, place),
        a,
        b,
        coverage,
        listed,
        notes=(
            *run_notes("A", a),
            *run_notes("B", b, offset),
            *(each for each in notes.remarks() if not (older and each.code in _EXTRA_YIELDS)),
            *older,
            *(_without_places(diffs[shared[0]], released) if shared and released else ()),
        ),
        waived=(*(each for each in notes.waived(ignore) if each not in used), *waived),
        place=place,
        guarantee=guarantee or (Guarantee.RESUME if is_resumed else Guarantee.RERUN),
        window=window,
        rank_groups=groups_of_two_runs(a, b, diffs, first),
        replay_mismatches=(*replay_mismatches("A", a), *replay_mismatches("B", b, offset)),
        rank_diffs=diffs,
        first=first,
        lasting=lasting,
    )


def _no_closing(diffs: Mapping[int, RankDiff]) -> Iterator[Remark]:
    """A run that finished has closing records, unless its trace is of format 1."""
    for side in "AB":
        for trace in (diff.a if side == "A" else diff.b for diff in diffs.values()):
            has_finished = trace.ending is not None and trace.ending.kind is EndKind.FINISHED
            others = (diff.b if side == "A" else diff.a for diff in diffs.values())
            if has_finished and trace.closing_row is None:
                if any(other.closing_row is not None for other in others):
                    yield Remark(RemarkCode.YIELDS_NOT_RECORDED, side)
                break


def _without_places(diff: RankDiff, side: str) -> Iterator[Remark]:
    for number in diff.compared[:1].tolist():
        ours, theirs = diff.a.get(number), diff.b.get(number - diff.offset)
        if ours and theirs and lacks_places(diff.a, ours, diff.b, theirs):
            yield Remark(RemarkCode.GRADIENTS_NOT_COMPARED, side)


def _divergences(diffs: Mapping[int, RankDiff]) -> tuple[Divergence | None, Divergence | None]:
    """The first difference and, if that healed, the first that lasts."""
    first = find_divergence(diffs, {rank: diff.first_difference for rank, diff in diffs.items()})
    if first is None:
        return None, None
    steps = {rank: diff.lasting_difference for rank, diff in diffs.items()}
    step_lasts = any(each and each.step == first.diff.number for each in steps.values())
    lasting = first if step_lasts else find_divergence(diffs, steps)
    if lasting is not None:
        mark_receivers(diffs, lasting)
        lasting = replace(lasting, origin=lasting.diff.lasting or lasting.origin)
    if step_lasts and first.diff.lasting is None:
        return first, None
    return replace(first, healed=True), lasting


def _coverage(diffs: Mapping[int, RankDiff], resume: Resume) -> Coverage:
    least = min(diffs.values(), key=lambda diff: len(diff.compared), default=None)
    if least is None or not len(compared := least.compared):
        level = Level.STEP if least is None else min(least.a.header.level, least.b.header.level)
        return Coverage(0, len(diffs), level, offset=resume.offset)
    levels = {rank: int(diff.levels.max(initial=0)) for rank, diff in diffs.items()}
    level = Level(max(levels.values()))
    ranks = tuple(rank for rank in diffs if levels[rank] == level)
    closest = diffs[ranks[0]]
    steps = closest.common[(closest.levels == level) & closest.complete]
    only = (*closest.a.header.only, *closest.b.header.only) if level > Level.STEP else ()
    return Coverage(
        len(compared),
        len(diffs),
        level,
        int(compared[0]),
        int(compared[-1]),
        close_steps=span_of(steps) if len(steps) < np.count_nonzero(closest.complete) else None,
        close_ranks=ranks if len(ranks) < len(diffs) else (),
        close_modules=tuple(dict.fromkeys(only)),
        loss_only_steps=max(
            int(np.count_nonzero(each.complete & ~each.shared.with_state))
            for each in diffs.values()
        ),
        ends_loss_only=not least.shared.with_state[least.shared.position(int(compared[-1]))],
        offset=resume.offset,
        resumed_at=int(least.common[0]) if resume.offset else None,
        offset_is_guess=resume.by_batches,
    )


def compare_starting_states(a: Trace, b: Trace, ignore: Sequence[str]) -> ComparisonResult:
    """The `reshard` guarantee promises no more than the state that the runs start from."""
    found = Resharding(a, b, ignore)
    diff, notes, problems = found.diff, Notes(), blocking(_resharding_problems(found))
    notes.add(diff)
    place = locate(diff, diff.first) if diff.first else None
    tensors = _starting_tensors(found, ignore)
    if place is None and not problems:
        problems = blocking(coverage_problems(tensors))
    ranks, offset = max(len(a.ranks), len(b.ranks)), found.a.step - found.b.step
    return ComparisonResult(
        verdict_of(problems, place),
        a,
        b,
        Coverage(0, ranks, Level.STEP, diff.number, diff.number, offset, tensors=tensors),
        capped(problems),
        waived=tuple(notes.waived(ignore)),
        place=place,
        guarantee=Guarantee.RESHARD,
        resharding=found,
    )


def _starting_tensors(found: Resharding, ignore: Sequence[str]) -> TensorCoverage:
    tally = Tally()
    tally.add(found.diff.number, found.diff.pairs, whole=True)
    tally.end_rank()
    tensors = tally.result(ignore, needs_steps=False)
    unproven = (
        Omission(OmissionReason.UNPAIRED if side else OmissionReason.UNREAD, side, True, names)
        for (_, side), listed in found.unproven.items()
        for names in [tuple(dict.fromkeys(listed))]
    )
    return replace(tensors, not_compared=(*unproven, *tensors.not_compared))


def _resharding_problems(found: Resharding) -> Iterator[Remark]:
    for side, state in ("A", found.a), ("B", found.b):
        yield from missing_ranks(side, state.trace)
        if state.unread:
            yield Remark(RemarkCode.START_UNREADABLE, side, tuple(state.unread))
        yield from by_rank(side, state.trace.ranks, unread_tensors)
    for (code, owner), tensors in found.unproven.items():
        yield Remark(code, owner, names=tuple(dict.fromkeys(tensors)))
    if not found.diff.has_proof:
        yield Remark(RemarkCode.NO_SHARED_TENSORS)


def _problems(
    a: Trace,
    b: Trace,
    diffs: Mapping[int, RankDiff],
    window: Window | None,
    ignore: Sequence[str],
    *,
    has_diverged: bool,
) -> list[Remark]:
    """Those that rule out `identical`, and then those that are only worth knowing."""
    decisive, other = [*missing_ranks("A", a), *missing_ranks("B", b)], []
    if a.world_size != b.world_size:
        decisive.append(Remark(RemarkCode.WORLD_SIZES_DIFFER, a=a.world_size, b=b.world_size))
    whole = {rank for rank, diff in diffs.items() if _holds_whole(diff, window)}
    for side, trace in ("A", a), ("B", b):
        shared = {rank: trace.ranks[rank] for rank in diffs}
        decisive += by_rank(side, {r: t for r, t in shared.items() if r not in whole}, missing_data)
        other += by_rank(side, {r: t for r, t in shared.items() if r in whole}, missing_data)
        decisive += by_rank(side, shared, unread_tensors)
        other += by_rank(side, shared, perturbations)

    endings = (each.ending for trace in (a, b) for each in trace.ranks.values())
    if has_diverged and any(ending and ending.kind is EndKind.DIVERGED for ending in endings):
        return blocking(decisive) + other  # one run is shorter because it was stopped there
    alike: dict[tuple[Remark, ...], list[int]] = defaultdict(list)
    for rank, diff in diffs.items():
        missing = () if rank in whole else tuple(_missing_steps(diff, window))
        alike[missing or (() if has_diverged else tuple(unread_ending(diff, ignore)))].append(rank)
    for found, ranks in sorted(alike.items(), key=lambda item: len(item[1])):
        decisive += [replace(each, ranks=tuple(ranks)) for each in found]
    return blocking(decisive) + other


def _holds_whole(diff: RankDiff, window: Window | None) -> bool:
    """Whether --steps names a range that both sides hold, so that nothing outside it matters."""
    start, stop = window or (0, None)
    return stop is not None and diff.has_proof and len(diff.compared) == stop - start


def _missing_steps(diff: RankDiff, window: Window | None) -> Iterator[Remark]:
    """Steps that a proof needs, and that one side lacks."""
    a, b = span_of(diff.shared.a.complete_steps), span_of(diff.shared.b.complete_steps)
    if a is None or b is None:
        yield Remark(RemarkCode.NO_STEPS, "A" if b else "B" if a else None)
        return
    first, last = max(a.first, b.first), min(a.last, b.last)
    if first > last:
        yield Remark(RemarkCode.NO_SHARED_STEPS, a=a, b=b)
        return
    both = StepSpan(first, last, last - first + 1)
    provable = steps_with_proof(diff, both)
    if a.last != b.last:
        yield Remark(RemarkCode.LAST_STEPS_DIFFER, steps=provable, a=a.last, b=b.last)
    elif window is None or window[1] is None or window[1] > diff.compared.max(initial=0) + 1:
        yield from _after_last_step("A", diff.a, diff.b, provable)
        yield from _after_last_step("B", diff.b, diff.a, provable)
    if lost := both.count - int(np.count_nonzero(diff.compared <= last)):
        yield Remark(RemarkCode.STEPS_NOT_COMPARED, count=lost)
    elif not diff.has_proof:
        yield Remark(RemarkCode.NO_SHARED_TENSORS)


def _after_last_step(
    side: str, trace: RankTrace, other: RankTrace, both: StepSpan
) -> Iterator[Remark]:
    """After the last update, an eval pass on one side is a note. Anything more is unmatched."""
    if trace.ending is not None and broke_off(trace):
        yield Remark(RemarkCode.FAILED_AFTER_LAST_STEP, side, steps=both, about=trace.ending)
    elif _backward_passes_left(trace) > _backward_passes_left(other):
        yield Remark(RemarkCode.TRAINED_AFTER_LAST_STEP, side)
    elif other.index["complete"][-1] and _changed_state_after_its_steps(trace):
        yield Remark(RemarkCode.CHANGED_AFTER_LAST_STEP, side)


def _from_end(trace: RankTrace, back: int) -> Step | None:
    """None unless the trace ends with an incomplete step."""
    if trace.index["complete"][-1] or len(trace.index) < back:
        return None
    return trace.get(int(trace.index["step"][-back]))


def _backward_passes_left(trace: RankTrace) -> int:
    step = _from_end(trace, 1)
    return sum(record.kind is Kind.LOSS for record in step.records) if step else 0


def _changed_state_after_its_steps(trace: RankTrace) -> bool:
    after, before = _from_end(trace, 1), _from_end(trace, 2)
    if after is None or before is None:
        return False
    pairs = align(as_starting_state(trace, before), as_starting_state(trace, after))
    return any(a.slot.name != SlotName.UNSAVED_BUFFER for p in pairs for a, _ in p.differing)
