"""The verdict on one trace alone, by its self-checks: replayed ops, and replicas of a weight."""

from tracetui.job.traces import Trace
from tracetui.trace.window import Window

from ..ranks.groups import groups_of_one_run
from ..ranks.mismatch import collective_mismatch
from ..ranks.replicas import ReplicaCheck
from ..replays import replay_mismatches, replayed_calls
from ..shared_steps import held_by
from .per_run import (
    blocking,
    by_rank,
    capped,
    missing_data,
    missing_ranks,
    perturbations,
    run_notes,
    unread_tensors,
)
from .problems import span_of
from .result import ComparisonResult, Coverage, verdict_of


def check_run(trace: Trace, window: Window | None) -> ComparisonResult:
    replays, replicas = replay_mismatches("A", trace), ReplicaCheck(trace, window)
    problems = blocking([*collective_mismatch("A", trace), *missing_ranks("A", trace)])
    problems += blocking(by_rank("A", trace.ranks, missing_data))
    # What was not read may be the very weight in which the ranks differ.
    unread = by_rank("A", trace.ranks, unread_tensors)
    problems += blocking(unread) if replicas.has_replicas else unread
    problems += by_rank("A", trace.ranks, perturbations)

    mismatch = replicas.mismatch
    coverage = Coverage(
        span_of(held_by(trace.first_rank, window).complete_steps),
        len(trace.ranks),
        max(each.header.level for each in trace.ranks.values()),
        replayed_calls=replayed_calls(trace),
        replica_steps=replicas.steps if replicas.has_replicas else 0,
        replica_steps_skipped=0 if mismatch else replicas.steps - replicas.checked,
    )
    if mismatch and replays and replays[0].place.step < mismatch.step:
        mismatch = None
    place = mismatch.place if mismatch else replays[0].place if replays else None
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
    )
