"""Put the ranks' results together into one verdict."""

from collections.abc import Iterable, Sequence

from tracetui.store.metadata import CaveatKind, EndKind, Guarantee
from tracetui.store.records import Level
from tracetui.store.trace import Trace
from tracetui.store.window import Window

from . import headline, proof
from .causes import Case, name_cause
from .finding import finding
from .fingerprint import setting_differences
from .nans import first_nan
from .notes import Notes
from .origin import Origin
from .rank import RankDiff, steps_of
from .replays import proven_race, replayed_calls, skipped_note, unstable_ops
from .result import Coverage, Finding, Run, Summary, Verdict
from .resume import Resume
from .step import StepDiff
from .words import count, steps_words

MOST_PROBLEMS = 12

Located = tuple[int, StepDiff, Origin]  # with its rank


def summarise(
    a: Trace,
    b: Trace,
    diffs: dict[int, RankDiff],
    resume: Resume,
    window: Window | None,
    notes: Notes,
    ignore: Sequence[str],
    guarantee: Guarantee,
) -> Summary:
    blocking, other = _problems(a, b, diffs, window)
    coverage = _coverage(diffs, resume)
    born = _earliest((rank, diff.first) for rank, diff in diffs.items())
    example = diffs[born[0]] if born else next(iter(diffs.values()), None)
    fingerprint = setting_differences(example.a, example.b, guarantee) if example else ()
    unstable = (*unstable_ops("A", a), *unstable_ops("B", b, resume.offset))
    first = lasting = cause = None
    if born is not None:
        rank, diff, origin = born
        lasted = _earliest((rank, diff.lasting) for rank, diff in diffs.items())
        first, lasting = _findings(born, lasted, a.world_size)
        starts = diffs[rank].a.index["step"][0], diffs[rank].b.index["step"][0] + resume.offset
        resumed = bool(starts[0] != starts[1])
        skipped = bool(max(starts) < diffs[rank].common[0] == diff.number)
        cause = name_cause(
            Case(
                diffs[rank], diff, origin, first, resumed, skipped, fingerprint, unstable, guarantee
            )
        )
        verdict, sentence = Verdict.DIVERGED, headline.diverged(first, origin.birth, a.world_size)
        if diffs[rank].has_hole_before(diff.number):
            other.insert(0, "A step before this one could not be read, and may hold the origin.")
    elif blocking:
        verdict = Verdict.INCONCLUSIVE
        sentence = headline.inconclusive(blocking[0], coverage.steps)
    else:
        verdict = Verdict.IDENTICAL
        apart = ", apart from what --ignore waived" if notes.has_waived else ""
        steps = steps_words(range(coverage.first_step or 0, (coverage.last_step or 0) + 1))
        only = dict.fromkeys(
            glob for t in (a, b) for r in t.ranks.values() for glob in r.header.only
        )
        narrowed = f" for {', '.join(only)}" if only and coverage.level > Level.STEP else ""
        level = f"at {coverage.level.label} level{narrowed}"
        sentence = f"The runs are identical in {steps}, {level}{apart}."
    return Summary(
        verdict=verdict,
        headline=sentence,
        first=first,
        lasting=lasting,
        cause=cause,
        fingerprint=fingerprint,
        compared=coverage,
        runs=(_run(a), _run(b)),
        problems=_capped(blocking + other),
        notes=(*_remarks("A", a), *_remarks("B", b, resume.offset), *notes.lines()),
        waived=tuple(notes.waived(ignore)),
        guarantee=guarantee,
        unstable=unstable,
    )


def summarise_alone(trace: Trace, window: Window | None) -> Summary:
    run = _run(trace)
    problems = list(proof.missing_ranks("A", trace))
    for rank, each in trace.ranks.items():
        problems += proof.losses(proof.label("A", trace, rank), each)
    rows = steps_of(next(iter(trace.ranks.values())), window)
    steps = rows["step"][rows["complete"]].tolist()
    holds = f"{count(len(steps), 'step')} at {run.level.label} level"
    first, last = (steps[0], steps[-1]) if steps else (None, None)
    unstable = tuple(unstable_ops("A", trace))
    calls = replayed_calls(trace)
    checked = f"{count(calls, 'op call')}, each with its replay" if calls else "Nothing"
    if unstable:
        verdict, sentence = Verdict.DIVERGED, headline.self_disagreement(unstable)
    elif calls and steps and not problems:
        verdict = Verdict.IDENTICAL
        sentence = f"All {count(calls, 'replayed op call')} gave identical results twice"
        sentence += "; some ops were not replayed." if skipped_note("A", trace) else "."
    else:
        verdict = Verdict.INCONCLUSIVE
        sentence = f"One trace alone is inconclusive. This one holds {holds}."
    description = f"{checked}; the trace holds {holds}."
    return Summary(
        verdict=verdict,
        headline=sentence,
        first=unstable[0].finding if unstable else None,
        lasting=None,
        cause=proven_race(unstable[0]) if unstable else None,
        fingerprint=(),
        compared=Coverage(len(steps), run.ranks, run.level, first, last, 0, description),
        runs=(run,),
        problems=_capped(problems),
        notes=_remarks("A", trace),
        waived=(),
        unstable=unstable,
    )


def _earliest(steps: Iterable[tuple[int, StepDiff | None]]) -> Located | None:
    """Ranks share no order; within a step, the one that differs soonest is taken."""
    found = [(rank, diff, diff.first) for rank, diff in steps if diff and diff.first]
    return min(found, key=lambda each: (each[1].number, each[2].pair.position), default=None)


def _findings(born: Located, lasted: Located | None, ranks: int) -> tuple[Finding, Finding | None]:
    rank, diff, origin = born
    healed = diff.healed or diff.lasting is not None
    first = finding(diff, origin, rank, ranks, healed=healed)
    if not healed or lasted is None:
        return first, None
    rank, diff, origin = lasted
    return first, finding(diff, diff.lasting or origin, rank, ranks, healed=False)


def _problems(
    a: Trace, b: Trace, diffs: dict[int, RankDiff], window: Window | None
) -> tuple[list[str], list[str]]:
    """Those that rule out `identical`, and those that are only worth knowing."""
    blocking = [*proof.missing_ranks("A", a), *proof.missing_ranks("B", b)]
    other: list[str] = []
    if a.world_size != b.world_size:
        blocking.append(f"A ran on {count(a.world_size, 'rank')} and B on {b.world_size}.")
    for rank, diff in diffs.items():
        names = proof.label("A", a, rank), proof.label("B", b, rank)
        whole = proof.holds_whole(diff, window) and diff.has_proof
        for name, trace in zip(names, (diff.a, diff.b), strict=True):
            (other if whole else blocking).extend(proof.losses(name, trace))
            blocking += proof.caveats(name, trace, CaveatKind.UNREAD)
            other += proof.caveats(name, trace, CaveatKind.PERTURBED)
        if not whole:
            blocking += proof.gaps(diff, *names, window)
    return blocking, other


def _capped(problems: list[str]) -> tuple[str, ...]:
    rest = len(problems) - MOST_PROBLEMS
    return (*problems[:MOST_PROBLEMS], *([f"{count(rest, 'more problem')}."] if rest > 0 else []))


def _coverage(diffs: dict[int, RankDiff], resume: Resume) -> Coverage:
    least = min(diffs.values(), key=lambda diff: len(diff.compared), default=None)
    if least is None or not len(least.compared):
        level = Level.STEP if least is None else min(least.a.header.level, least.b.header.level)
        return Coverage(0, len(diffs), level, None, None, resume.offset, "No complete step.")
    steps = least.compared.tolist()
    level = Level(int(least.levels.max()))
    closely = least.common[(least.levels == level) & least.complete].tolist()
    ranks = f" on {len(diffs):,} ranks" if len(diffs) > 1 else ""
    text = f"{steps_words(steps).capitalize()}{ranks}, at {level.label} level"
    only = [*least.a.header.only, *least.b.header.only]
    narrowing = [f"in {steps_words(closely)}"] if 0 < len(closely) < len(steps) else []
    if only and level > Level.STEP:
        narrowing.append(f"for {', '.join(dict.fromkeys(only))}")
    text += f" {' '.join(narrowing)}, and at step level elsewhere." if narrowing else "."
    if resume.offset:
        start = int(least.common[0])
        by = "a guess from its batches" if resume.by_batches else "found by its state"
        text += f" B's step {start - resume.offset} is A's step {start} ({by})."
    return Coverage(len(steps), len(diffs), level, steps[0], steps[-1], resume.offset, text)


def _run(trace: Trace) -> Run:
    ranks = list(trace.ranks.values())
    worst = next((each for each in ranks if each.ending is None), ranks[0])
    steps = min(int(each.index["complete"].sum()) for each in ranks)
    return Run(trace.path, steps, len(ranks), ranks[0].header.level, proof.ending_words(worst))


def _remarks(side: str, trace: Trace, offset: int = 0) -> tuple[str, ...]:
    remarks = skipped_note(side, trace)
    if trace.attempts > 1:
        remarks.append(
            f"{side} is attempt {trace.attempt} of {trace.attempts}; TRACE@N names another."
        )
    for rank, each in trace.ranks.items():
        remarks += first_nan(proof.label(side, trace, rank), each, offset)
        if each.ending is not None and each.ending.kind is EndKind.EXCEPTION:
            remarks.append(f"{side} {proof.ending_words(each)}.")
        remarks += proof.caveats(side, each, CaveatKind.UNSEEN)
    return tuple(dict.fromkeys(remarks))[:MOST_PROBLEMS]
