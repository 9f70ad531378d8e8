"""What is said of each run by itself, whatever the verdict."""

import shlex
from collections.abc import Iterator

import numpy as np

from tracetui.comparison.ranks.rank_progress import whereabouts
from tracetui.job.traces import Trace
from tracetui.store.reading.reader import RankTrace
from tracetui.trace.groups import spell_ranks
from tracetui.trace.metadata import CaveatKind, EndKind
from tracetui.trace.window import spell_window

from ..summary import Run
from ..words import count
from . import proof
from .nans import first_nan
from .rank_words import folded, label
from .replays import skipped_note

_NOTED_ENDINGS = (EndKind.EXCEPTION, EndKind.SIGNAL, EndKind.FINISHED)
MOST_LINES = 12
MOST_RANKS_READ_FOR_NANS = 16


def run_of(trace: Trace) -> Run:
    ranks = list(trace.ranks.values())
    worst = next((each for each in ranks if each.ending is None), ranks[0])
    closest = max(ranks, key=lambda each: each.header.level)
    return Run(
        trace.path,
        min(int(np.count_nonzero(each.index["complete"])) for each in ranks),
        len(ranks),
        closest.header.level,
        proof.ending_words(worst),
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


def capped(problems: list[str]) -> tuple[str, ...]:
    rest = len(problems) - MOST_LINES
    return (*problems[:MOST_LINES], *([f"{count(rest, 'more problem')}."] if rest > 0 else []))


def remarks(side: str, trace: Trace, offset: int = 0) -> tuple[str, ...]:
    lines = skipped_note(side, trace)
    if trace.attempts > 1:
        lines.append(
            f"{side} is attempt {trace.attempt} of {trace.attempts}; TRACE@N names another."
        )
    lines += folded(side, trace.ranks, trace.world_size, _how_it_ended)
    for rank, each in list(trace.ranks.items())[:MOST_RANKS_READ_FOR_NANS]:
        lines += first_nan(label(side, trace.world_size, [rank]), each, offset)
    for each in trace.ranks.values():
        lines += proof.caveats(side, each, CaveatKind.UNSEEN)
    return tuple(dict.fromkeys(lines))[:MOST_LINES]


def _how_it_ended(side: str, trace: RankTrace) -> Iterator[str]:
    ending = trace.ending
    if ending is not None and ending.detail and ending.kind in _NOTED_ENDINGS:
        yield f"{side} {proof.ending_words(trace)}."
    yield from whereabouts(side, trace)
