"""The verdict on two runs: step by step on every rank, or by their starting state alone."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from tracetui.job.traces import Trace
from tracetui.store.progress import Progress, share
from tracetui.trace.metadata import Guarantee
from tracetui.trace.records import Level
from tracetui.trace.window import Window

from ..notes import Notes
from ..rank import RankDiff
from ..ranks.groups import groups_of_two_runs, mark_receivers, spread_of
from ..ranks.mismatch import collective_mismatch
from ..ranks.origin_rank import Divergence, find_divergence
from ..remarks import Remark, RemarkCode, StepSpan, span_of
from ..replays import replay_mismatches
from ..reshard import Resharding
from ..resume import Resume, find_resume
from ..step.cache import VerdictCache
from ..step.place import locate
from .one_run import blocking, by_rank, capped, missing_ranks, run_notes, unread_tensors
from .problems import problems_of
from .result import ComparisonResult, Coverage, verdict_of

THOROUGH_RANKS = 4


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
    offset, notes, cache = resume.offset, Notes(), VerdictCache()
    diffs: dict[int, RankDiff] = {}
    for at, rank in enumerate(shared):
        progress(at, len(shared))
        diffs[rank] = RankDiff(
            a.ranks[rank],
            b.ranks[rank],
            offset,
            window,
            ignore,
            notes,
            cache,
            thorough=at < THOROUGH_RANKS,
            progress=share(progress, at, len(shared)),
        )
    is_resumed = bool(shared) and diffs[shared[0]].is_resumed

    first, lasting = _divergences(diffs)
    place = first.place if first else None
    problems = problems_of(a, b, diffs, window, has_diverged=first is not None)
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
        _coverage(diffs, resume),
        listed,
        notes=(*run_notes("A", a), *run_notes("B", b, offset), *notes.remarks()),
        waived=tuple(notes.waived(ignore)),
        place=place,
        guarantee=guarantee or (Guarantee.RESUME if is_resumed else Guarantee.RERUN),
        window=window,
        rank_groups=groups_of_two_runs(a, b, diffs, first),
        replay_mismatches=(*replay_mismatches("A", a), *replay_mismatches("B", b, offset)),
        rank_diffs=diffs,
        first=first,
        lasting=lasting,
        spread=spread_of(a, b, first) if first else None,
    )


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
    if least is None or not len(least.compared):
        level = Level.STEP if least is None else min(least.a.header.level, least.b.header.level)
        return Coverage(None, len(diffs), level, offset=resume.offset)
    levels = {rank: int(diff.levels.max(initial=0)) for rank, diff in diffs.items()}
    level = Level(max(levels.values()))
    ranks = tuple(rank for rank in diffs if levels[rank] == level)
    closest = diffs[ranks[0]]
    steps = closest.common[(closest.levels == level) & closest.complete]
    only = (*closest.a.header.only, *closest.b.header.only) if level > Level.STEP else ()
    return Coverage(
        span_of(least.compared),
        len(diffs),
        level,
        close_steps=span_of(steps) if len(steps) < np.count_nonzero(closest.complete) else None,
        close_ranks=ranks if len(ranks) < len(diffs) else (),
        close_modules=tuple(dict.fromkeys(only)),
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
    ranks, offset = max(len(a.ranks), len(b.ranks)), found.a.step - found.b.step
    return ComparisonResult(
        verdict_of(problems, place),
        a,
        b,
        Coverage(StepSpan(diff.number, diff.number, 0), ranks, Level.STEP, offset=offset),
        capped(problems),
        waived=tuple(notes.waived(ignore)),
        place=place,
        guarantee=Guarantee.RESHARD,
        resharding=found,
    )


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
