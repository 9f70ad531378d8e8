"""Put the ranks' results together into one verdict."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from tracetui.comparison.rank import RankDiff
from tracetui.comparison.ranks.origin_rank import OriginRank, find_origin_rank
from tracetui.comparison.ranks.rank_progress import first_mismatch
from tracetui.comparison.result import Verdict
from tracetui.comparison.resume import Resume
from tracetui.diagnose.causes import Case, name_cause
from tracetui.diagnose.causes.collective import collective_cause
from tracetui.diagnose.fingerprint import setting_differences
from tracetui.diagnose.result import Relevance
from tracetui.job.traces import Trace
from tracetui.trace.metadata import CaveatKind, EndKind, Guarantee
from tracetui.trace.records import Level
from tracetui.trace.window import Window

from ..summary import Cause, Coverage, Finding, SettingDifference, Summary
from ..words import count, span_words
from . import headline, proof
from .coverage import coverage_of
from .finding import finding
from .notes import Notes
from .rank_rows import mark_receivers, rank_rows, spread
from .rank_words import folded, label, ranks_words
from .replays import unstable_ops
from .runs import capped, remarks, run_of


@dataclass(frozen=True)
class Evidence:
    a: Trace
    b: Trace
    diffs: dict[int, RankDiff]
    resume: Resume
    window: Window | None
    notes: Notes
    ignore: Sequence[str]
    guarantee: Guarantee


def summarise(evidence: Evidence) -> Summary:
    a, b, diffs, offset = evidence.a, evidence.b, evidence.diffs, evidence.resume.offset
    born = find_origin_rank(diffs, {rank: diff.first_seen for rank, diff in diffs.items()})
    blocking, other = _problems(evidence, has_diverged=born is not None)
    suspects = [born.diff.number] if born else []
    mismatches = first_mismatch("A", a, suspects)
    mismatches += first_mismatch("B", b, [step - offset for step in suspects])
    coverage = coverage_of(diffs, evidence.resume)
    summary = Summary(
        verdict=Verdict.INCONCLUSIVE,
        headline="",
        first=None,
        lasting=None,
        cause=None,
        fingerprint=_settings(evidence, born),
        compared=coverage,
        runs=(run_of(a), run_of(b)),
        problems=capped(mismatches + blocking + other),
        notes=(*remarks("A", a), *remarks("B", b, offset), *evidence.notes.lines()),
        waived=tuple(evidence.notes.waived(evidence.ignore)),
        unstable=(*unstable_ops("A", a), *unstable_ops("B", b, offset)),
        guarantee=evidence.guarantee,
    )
    if born is not None:
        return _diverged(summary, evidence, born)
    summary = replace(summary, ranks=rank_rows(a, b, diffs, None, None))
    if blocking:
        return replace(summary, headline=headline.inconclusive(blocking[0], coverage.steps))
    return replace(summary, verdict=Verdict.IDENTICAL, headline=_identical(evidence, coverage))


def _settings(evidence: Evidence, born: OriginRank | None) -> tuple[SettingDifference, ...]:
    """Those of the origin's rank, and those that the first rank alone holds, such as git's."""
    ranks = dict.fromkeys([*([born.rank] if born else []), *list(evidence.diffs)[:1]])
    found: dict[str, SettingDifference] = {}
    known: set[str] = set()
    for diff in (evidence.diffs[rank] for rank in ranks):
        differences = setting_differences(diff.a, diff.b, evidence.guarantee)
        found |= {each.key: each for each in differences if each.key not in known}
        known = {*diff.a.fingerprint, *diff.b.fingerprint}
    return tuple(sorted(found.values(), key=lambda each: list(Relevance).index(each.relevance)))


def _identical(evidence: Evidence, coverage: Coverage) -> str:
    apart = ", apart from what --ignore waived" if evidence.notes.has_waived else ""
    steps = span_words(coverage.first_step or 0, coverage.last_step or 0)
    traces = (each for trace in (evidence.a, evidence.b) for each in trace.ranks.values())
    only = dict.fromkeys(glob for each in traces for glob in each.header.only)
    narrowed = f" for {', '.join(only)}" if only and coverage.level > Level.STEP else ""
    ranks = f" on {coverage.ranks:,} ranks" if coverage.ranks > 1 else ""
    level = f"at {coverage.level.label} level{narrowed}"
    return f"The runs are identical in {steps}{ranks}, {level}{apart}."


def _diverged(summary: Summary, evidence: Evidence, born: OriginRank) -> Summary:
    a, b, diffs, step = evidence.a, evidence.b, evidence.diffs, born.diff.number
    lastings = {rank: diff.lasting_seen for rank, diff in diffs.items()}
    lasts_at_once = any(seen and seen.step == step for seen in lastings.values())
    lasted = born if lasts_at_once else find_origin_rank(diffs, lastings)
    mark_receivers(diffs, [lasted] if lasted else [])

    healed = not lasts_at_once or born.diff.lasting is not None
    first, lasting = _finding(born, healed=healed), None
    if healed and lasted is not None:
        lasting = _finding(
            replace(lasted, origin=lasted.diff.lasting or lasted.origin), healed=False
        )
    hole = "A step before this one could not be read, and may hold the origin."
    return replace(
        summary,
        verdict=Verdict.DIVERGED,
        headline=headline.diverged(first, born.origin.birth, a.world_size),
        first=first,
        lasting=lasting,
        cause=_cause(summary, evidence, born, first),
        problems=(*summary.problems, *([hole] if diffs[born.rank].has_hole_before(step) else [])),
        ranks=rank_rows(a, b, diffs, born, first),
        spread=spread(a, b, born, first),
    )


def _finding(place: OriginRank, *, healed: bool) -> Finding:
    found = finding(place.diff, place.origin, place.rank if place.born else None, healed=healed)
    if place.born:
        return found
    if place.is_collective:
        text = f"{found.explanation} No rank's input differs."
        return replace(found, explanation=text, inputs_match=True)
    text = f"{found.explanation} It may have come from {ranks_words(place.unheard)}."
    return replace(found, explanation=text, inputs_match=None)


def _cause(summary: Summary, evidence: Evidence, born: OriginRank, first: Finding) -> Cause:
    if not born.born:
        return collective_cause(born, summary.fingerprint)
    rank = evidence.diffs[born.rank]
    case = Case(
        rank=rank,
        diff=born.diff,
        origin=born.origin,
        finding=first,
        resumed=rank.is_resumed,
        both_ran_before=rank.both_ran_before and first.step == int(rank.common[0]),
        fingerprint=summary.fingerprint,
        unstable=summary.unstable,
        guarantee=evidence.guarantee,
    )
    return name_cause(case)


def _problems(evidence: Evidence, *, has_diverged: bool) -> tuple[list[str], list[str]]:
    """Those that rule out `identical`, and those that are only worth knowing."""
    a, b, window = evidence.a, evidence.b, evidence.window
    blocking = [*proof.missing_ranks("A", a), *proof.missing_ranks("B", b)]
    other: list[str] = []
    if a.world_size != b.world_size:
        blocking.append(
            f"A ran on {count(a.world_size, 'rank')} and B on {b.world_size}; "
            "`--guarantee reshard` compares the state that they start from."
        )
    whole = {r for r, d in evidence.diffs.items() if proof.holds_whole(d, window) and d.has_proof}
    for side, trace in ("A", a), ("B", b):
        shared = {rank: trace.ranks[rank] for rank in evidence.diffs}
        for lines, is_whole in (blocking, False), (other, True):
            some = {rank: each for rank, each in shared.items() if (rank in whole) == is_whole}
            lines += folded(side, some, trace.world_size, proof.losses)
        for lines, kind in (blocking, CaveatKind.UNREAD), (other, CaveatKind.PERTURBED):
            lines += folded(side, shared, trace.world_size, partial(proof.caveats, kind=kind))

    endings = (each.ending for trace in (a, b) for each in trace.ranks.values())
    if has_diverged and any(ending and ending.kind is EndKind.DIVERGED for ending in endings):
        return blocking, other  # one run is shorter because it was stopped there
    alike: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for rank, diff in evidence.diffs.items():
        if rank not in whole:
            alike[tuple(proof.gaps(diff, "A", "B", window))].append(rank)
    for story, ranks in sorted(alike.items(), key=lambda item: len(item[1])):
        names = label("A", a.world_size, ranks), label("B", b.world_size, ranks)
        blocking += proof.gaps(evidence.diffs[ranks[0]], *names, window) if story else ()
    return blocking, other
