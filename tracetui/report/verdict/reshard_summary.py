"""The verdict under the `reshard` guarantee, which promises the starting state alone."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from tracetui.comparison.reshard import Resharding, first_step
from tracetui.comparison.result import Verdict
from tracetui.diagnose.fingerprint import setting_differences
from tracetui.diagnose.result import CauseKind, Confidence
from tracetui.trace.metadata import CaveatKind, Guarantee
from tracetui.trace.records import Level

from ..summary import Cause, Coverage, Summary
from ..words import count
from . import headline, proof
from .finding import finding
from .notes import Notes
from .rank_words import folded, ranks_words
from .runs import capped, run_of


def summarise_resharding(found: Resharding, ignore: Sequence[str]) -> Summary:
    a, b, diff = found.a.trace, found.b.trace, found.diff
    notes = Notes()
    notes.take(diff)
    problems = list(_problems(found))
    sides = [
        f"{side} on {count(state.trace.world_size, 'rank')}"
        + (f" before step {state.step}" if state.step != first_step(state.trace) else "")
        for side, state in (("A", found.a), ("B", found.b))
    ]
    what = f"{count(found.compared, 'tensor')} of {sides[0]} and of {sides[1]}"
    description = f"The starting state alone: {what}."
    offset = found.a.step - found.b.step
    ranks = max(len(a.ranks), len(b.ranks))
    apart = ", apart from what --ignore waived" if notes.has_waived else ""
    summary = Summary(
        verdict=Verdict.IDENTICAL,
        headline=f"The starting state is identical in {what}{apart}.",
        first=None,
        lasting=None,
        cause=None,
        fingerprint=setting_differences(a.first_rank, b.first_rank, Guarantee.RESHARD),
        compared=Coverage(0, ranks, Level.STEP, diff.number, diff.number, offset, description),
        runs=(run_of(a), run_of(b)),
        problems=capped(problems),
        notes=(),
        waived=tuple(notes.waived(ignore)),
        guarantee=Guarantee.RESHARD,
    )
    if diff.first is not None:
        first = finding(diff, diff.first, None, healed=False)
        sentence = headline.diverged(first, diff.first.birth, 1)
        return replace(
            summary, verdict=Verdict.DIVERGED, headline=sentence, first=first, cause=_cause(found)
        )
    if problems:
        sentence = headline.inconclusive(problems[0], 0)
        return replace(summary, verdict=Verdict.INCONCLUSIVE, headline=sentence)
    return summary


def _problems(found: Resharding) -> Iterator[str]:
    for side, state in ("A", found.a), ("B", found.b):
        trace = state.trace
        yield from proof.missing_ranks(side, trace)
        if state.unread:
            yield f"{side} has no readable starting state on {ranks_words(state.unread)}."
        unread = partial(proof.caveats, kind=CaveatKind.UNREAD)
        yield from folded(side, trace.ranks, trace.world_size, unread)
    for reason, tensors in found.unproven.items():
        names = list(dict.fromkeys(tensors))
        more = f", like {count(len(names) - 1, 'other')}," if len(names) > 1 else ""
        yield f"Tensor {names[0]}{more} could not be compared: {reason}."
    if not found.diff.has_proof:
        yield "A and B have no tensor in common."


def _cause(found: Resharding) -> Cause:
    differing, records = len(found.diff.counted), count(len(found.diff.pairs), "state record")
    return Cause(
        CauseKind.STATE,
        Confidence.SHOWN,
        f"Put together from their shards, {differing:,} of "
        f"{records} {'differs' if differing == 1 else 'differ'}.",
        "Load the checkpoint whole, without casting, and let nothing change it before training. "
        "If all differ, check that both runs load the same checkpoint.",
    )
