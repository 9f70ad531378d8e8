"""Puts the worded parts of a result together."""

import shlex
from collections.abc import Iterator

import numpy as np

from tracetui.comparison.verdict.result import ComparisonResult
from tracetui.job.traces import Trace
from tracetui.store.reading.reader import RankTrace
from tracetui.trace.groups import spell_ranks
from tracetui.trace.metadata import EndKind
from tracetui.trace.window import spell_window

from ..summary import Cause, Coverage, Finding, Run, SettingDifference, Summary
from ..words import ending_words
from .finding import divergence_finding, origin_finding, replica_finding, unstable_op
from .headline import coverage_words, headline
from .messages import message, short_form
from .ranks import rank_row, spread_words


def summarise(
    result: ComparisonResult,
    cause: Cause | None,
    settings: tuple[SettingDifference, ...],
    compared_with: str,
) -> Summary:
    problems, notes, waived = (
        tuple(message(remark, result) for remark in remarks)
        for remarks in (result.problems, result.notes, result.waived)
    )
    coverage, steps = result.coverage, result.coverage.steps
    return Summary(
        verdict=result.verdict,
        headline=headline(result),
        first=_first_finding(result),
        lasting=divergence_finding(result.lasting) if result.lasting else None,
        cause=cause,
        fingerprint=settings,
        compared=Coverage(
            coverage.step_count,
            coverage.ranks,
            coverage.level,
            steps.first if steps else None,
            steps.last if steps else None,
            coverage.offset,
            coverage_words(result),
        ),
        runs=tuple(_run(trace) for trace in (result.a, result.b) if trace),
        problems=tuple(each.text for each in problems),
        notes=tuple(each.text for each in notes),
        waived=tuple(each.text for each in waived),
        unstable=tuple(map(unstable_op, result.replay_mismatches)),
        guarantee=result.guarantee,
        ranks=tuple(rank_row(group, result) for group in result.rank_groups),
        compared_with=compared_with,
        spread=spread_words(result),
        problem_details=problems,
        note_details=notes,
        waived_details=waived,
        problem_in_headline=_problem_in_headline(result),
    )


def _first_finding(result: ComparisonResult) -> Finding | None:
    if result.place is None:
        return None
    if result.first is not None:
        return divergence_finding(result.first)
    if result.resharding is not None and (origin := result.resharding.diff.first):
        return origin_finding(result.resharding.diff, origin, result.place)
    if result.replica_mismatch is not None:
        return replica_finding(result.replica_mismatch)
    return unstable_op(result.replay_mismatches[0]).finding


def _problem_in_headline(result: ComparisonResult) -> str:
    if result.b is None or (problem := result.reason) is None:
        return ""
    text = message(problem, result).text
    return text if text == f"{short_form(problem, result)}." else ""


def _run(trace: Trace) -> Run:
    ranks = list(trace.ranks.values())
    worst = next((each for each in ranks if each.ending is None), ranks[0])
    closest = max(ranks, key=lambda each: each.header.level)
    return Run(
        trace.path,
        min(int(np.count_nonzero(each.index["complete"])) for each in ranks),
        len(ranks),
        closest.header.level,
        ending_words(worst.ending),
        command=str(ranks[0].fingerprint.get("command") or ""),
        recorded_with=shlex.join(_flags(trace, closest)),
    )


def _flags(trace: Trace, closest: RankTrace) -> Iterator[str]:
    header = closest.header
    close_ranks = [rank for rank, each in trace.ranks.items() if each.header.level == header.level]
    stopped = closest.ending is not None and closest.ending.kind is EndKind.MAX_STEPS
    valued = [
        ("--level", header.level.label),
        ("--steps", header.steps and spell_window(header.steps)),
        ("--first-step", header.first_step),
        ("--max-steps", np.count_nonzero(closest.index["complete"]) if stopped else None),
        ("--ranks", spell_ranks(close_ranks) if len(close_ranks) < len(trace.ranks) else None),
        ("--guarantee", header.guarantee and header.guarantee.value),
        *(("--only", glob) for glob in header.only),
        *(("--keep", glob) for glob in header.keep),
    ]
    for flag, value in valued:
        yield from () if value is None else (flag, str(value))
    yield from (flag for flag, on in (("--stats", header.stats), ("--replay", header.replay)) if on)
