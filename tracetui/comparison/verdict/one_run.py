"""The problems and notes of one run, and the verdict on a trace that is checked alone."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from tracetui.job.traces import Trace
from tracetui.store.reading.reader import RankTrace
from tracetui.trace.changes import EXPERIMENT_KEY
from tracetui.trace.metadata import CaveatKind, EndKind
from tracetui.trace.records import STATISTICS, Step
from tracetui.trace.selections import Window

from ..coverage.gaps import coverage_of_copies, coverage_problems
from ..ranks.origin_rank import groups_of_one_run
from ..ranks.replicas import ReplicaCheck, collective_mismatch
from ..recomputation import first_mismatch
from ..replays import replay_mismatches, replayed_calls, skipped_ops
from ..result import Remark, RemarkCode
from ..shared_steps import held_by
from ..step.events import broke_off, events_of
from .result import ComparisonResult, Coverage, verdict_of

MOST_REMARKS = 12
MOST_RANKS_READ_FOR_NANS = 16
MOST_SLOTS_READ_FOR_NANS = 500_000
MOST_STEPS_READ_FOR_NANS = 2_000
_NANS = STATISTICS.index("nans")
_NOTED_ENDINGS = (EndKind.EXCEPTION, EndKind.SIGNAL, EndKind.FINISHED)


def check_run(trace: Trace, window: Window | None) -> ComparisonResult:
    """One trace alone is judged by its self-checks: replays, replicas and recomputations."""
    replays, replicas = replay_mismatches("A", trace), ReplicaCheck(trace, window)
    recomputed = first_mismatch(trace, window)
    # After the checks, since damage is only found by reading.
    problems = blocking([*collective_mismatch("A", trace), *missing_ranks("A", trace)])
    problems += blocking(by_rank("A", trace.ranks, missing_data))
    # What was not read may be the very weight in which the ranks differ.
    unread = by_rank("A", trace.ranks, unread_tensors)
    problems += blocking(unread) if replicas.has_replicas else unread
    problems += by_rank("A", trace.ranks, perturbations)

    mismatch, steps = replicas.mismatch, held_by(trace.first_rank, window).complete_steps
    last = trace.first_rank.get(int(steps[-1])) if replicas.has_replicas and len(steps) else None
    tensors = coverage_of_copies(replicas.copies, last.records if last else ())
    if replicas.has_replicas and mismatch is None:
        problems += blocking(coverage_problems(tensors))
    coverage = Coverage(
        len(steps),
        len(trace.ranks),
        max(each.level for each in trace.ranks.values()),
        *steps[:1].tolist(),
        *steps[-1:].tolist(),
        tensors=tensors,
        replayed_calls=replayed_calls(trace),
        replica_steps=replicas.steps if replicas.has_replicas else 0,
        replica_steps_skipped=0 if mismatch else replicas.steps - replicas.checked,
    )
    if mismatch and replays and replays[0].place.step < mismatch.step:
        mismatch = None
    place = mismatch.place if mismatch else replays[0].place if replays else None
    if recomputed and (place is None or recomputed.place.step < place.step):
        place, mismatch = recomputed.place, None
    else:
        recomputed = None
    has_proof = bool(coverage.steps and (coverage.replayed_calls or coverage.replica_steps))
    return ComparisonResult(
        verdict_of(problems, place, has_proof=has_proof),
        trace,
        None,
        coverage,
        capped(problems),
        notes=run_notes("A", trace),
        place=place,
        window=window,
        rank_groups=groups_of_one_run(trace, replicas.mismatch),
        replay_mismatches=tuple(replays),
        replica_mismatch=mismatch,
        recomputation=recomputed,
    )


def blocking(problems: Iterable[Remark]) -> list[Remark]:
    return [replace(problem, blocks_identical=True) for problem in problems]


def capped(problems: list[Remark]) -> tuple[Remark, ...]:
    rest = problems[MOST_REMARKS:]
    blocks = any(problem.blocks_identical for problem in rest)
    more = Remark(RemarkCode.MORE_PROBLEMS, count=len(rest), blocks_identical=blocks)
    return (*problems[:MOST_REMARKS], more) if rest else tuple(problems)


def by_rank(
    side: str, ranks: Mapping[int, RankTrace], check: Callable[[RankTrace], Iterable[Remark]]
) -> list[Remark]:
    """What `check` finds on each rank, once for ranks with equal results, the rarest first."""
    alike: dict[tuple[Remark, ...], list[int]] = defaultdict(list)
    for rank, trace in ranks.items():
        alike[tuple(check(trace))].append(rank)
    # A rank with no footer was killed; those with one only failed after it.
    order = sorted(alike, key=lambda k: (ranks[alike[k][0]].ending is not None, len(alike[k])))
    return [replace(each, side=side, ranks=tuple(alike[key])) for key in order for each in key]


def missing_ranks(side: str, trace: Trace) -> Iterator[Remark]:
    for text in trace.damage:
        yield Remark(RemarkCode.UNUSABLE_FILE, side, detail=text)
    if absent := tuple(rank for rank in range(trace.world_size) if rank not in trace.ranks):
        yield Remark(RemarkCode.RANK_MISSING, side, absent)


def missing_data(trace: RankTrace) -> Iterator[Remark]:
    for text in trace.damage:
        yield Remark(RemarkCode.DAMAGED, detail=text)
    if trace.ending is None:
        yield Remark(RemarkCode.CUT_SHORT, step=trace.last_step)
    elif trace.ending.kind is EndKind.RECORDER_FAILED:
        yield Remark(RemarkCode.RECORDING_FAILED, step=trace.last_step, detail=trace.ending.detail)


def unread_tensors(trace: RankTrace) -> list[Remark]:
    return _caveats(trace, CaveatKind.UNREAD, RemarkCode.TENSORS_UNREAD)


def perturbations(trace: RankTrace) -> list[Remark]:
    return _caveats(trace, CaveatKind.PERTURBED, RemarkCode.PERTURBED)


def _caveats(trace: RankTrace, kind: CaveatKind, code: RemarkCode) -> list[Remark]:
    return [Remark(code, detail=caveat.text) for caveat in trace.caveats if caveat.kind is kind]


def run_notes(side: str, trace: Trace, offset: int = 0) -> tuple[Remark, ...]:
    skipped = skipped_ops(trace)
    notes = [Remark(RemarkCode.NOT_REPLAYED, names=skipped)] if skipped else []
    if trace.attempts > 1:
        notes.append(Remark(RemarkCode.OTHER_ATTEMPTS, count=trace.attempts))
    notes += by_rank(side, trace.ranks, _how_it_ended)
    for rank, each in list(trace.ranks.items())[:MOST_RANKS_READ_FOR_NANS]:
        if each.header.stats and (note := _first_nan(each, offset)):
            notes.append(replace(note, ranks=(rank,)))
    for each in trace.ranks.values():
        if changes := each.fingerprint.get(EXPERIMENT_KEY):
            notes.insert(0, Remark(RemarkCode.CHANGED_BY_EXPERIMENT, detail=str(changes)))
        notes += _caveats(each, CaveatKind.UNSEEN, RemarkCode.NOT_SEEN)
    return tuple(replace(note, side=side) for note in list(dict.fromkeys(notes))[:MOST_REMARKS])


def _how_it_ended(trace: RankTrace) -> Iterator[Remark]:
    ending = trace.ending
    if ending is not None and ending.detail and ending.kind in _NOTED_ENDINGS:
        yield Remark(RemarkCode.ENDING, about=ending)
    if trace.last_position is not None and broke_off(trace):
        yield Remark(RemarkCode.LAST_POSITION, about=trace.last_position)


def _first_nan(trace: RankTrace, offset: int) -> Remark | None:
    """Infinities are left alone: attention masks are full of them."""
    numbers, slots, at = trace.index["step"], 0, 0
    while at < min(len(numbers), MOST_STEPS_READ_FOR_NANS) and slots < MOST_SLOTS_READ_FOR_NANS:
        if (step := trace.get(int(numbers[at]))) and _has_nan(step):
            return _nan_in(RemarkCode.FIRST_NAN, trace, step, offset)
        at, slots = at + 1, slots + (len(step.digests) if step else 0)
    # The rest is bisected, which finds the NaNs that last.
    rest = range(at, len(numbers))
    found = bisect_left(rest, True, key=lambda each: _has_nan(trace.get(int(numbers[each]))))
    step = trace.get(int(numbers[rest[found]])) if found < len(rest) else None
    return _nan_in(RemarkCode.LASTING_NAN, trace, step, offset) if step else None


def _has_nan(step: Step | None) -> bool:
    return step is not None and step.stats is not None and bool(np.any(step.stats[:, _NANS] > 0))


def _nan_in(code: RemarkCode, trace: RankTrace, step: Step, offset: int) -> Remark:
    values = (value for event in events_of(trace, step) for value in event.values)
    value = next(each for each in values if each.stats is not None and each.stats[_NANS] > 0)
    record, names = value.event.record, (value.slot.name,)
    return Remark(code, step=step.number + offset, names=names, source=record.source, about=record)
