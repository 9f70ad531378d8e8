"""Which steps and ranks were compared, and how closely."""

import numpy as np

from tracetui.comparison.rank import RankDiff
from tracetui.comparison.resume import Resume
from tracetui.trace.records import Level

from ..summary import Coverage
from ..words import span_words
from .rank_words import ranks_words


def coverage_of(diffs: dict[int, RankDiff], resume: Resume) -> Coverage:
    least = min(diffs.values(), key=lambda diff: len(diff.compared), default=None)
    if least is None or not len(steps := least.compared):
        level = Level.STEP if least is None else min(least.a.header.level, least.b.header.level)
        return Coverage(0, len(diffs), level, None, None, resume.offset, "No complete step.")
    levels = {rank: int(diff.levels.max(initial=0)) for rank, diff in diffs.items()}
    level = Level(max(levels.values()))
    close_ranks = [rank for rank in diffs if levels[rank] == level]
    closest = diffs[close_ranks[0]]
    closely = closest.common[(closest.levels == level) & closest.complete]
    first, last = int(steps[0]), int(steps[-1])
    ranks = f" on {len(diffs):,} ranks" if len(diffs) > 1 else ""
    text = f"{span_words(first, last, len(steps)).capitalize()}{ranks}, at {level.label} level"
    narrowing = []
    if 0 < len(closely) < np.count_nonzero(closest.complete):
        narrowing.append(f"in {span_words(int(closely[0]), int(closely[-1]), len(closely))}")
    if len(close_ranks) < len(diffs):
        narrowing.append(f"on {ranks_words(close_ranks)}")
    only = [*closest.a.header.only, *closest.b.header.only]
    if only and level > Level.STEP:
        narrowing.append(f"for {', '.join(dict.fromkeys(only))}")
    text += f" {' '.join(narrowing)}, and at step level elsewhere." if narrowing else "."
    if resume.offset:
        start = int(least.common[0])
        by = "a guess from its batches" if resume.by_batches else "found by its state"
        text += f" B's step {start - resume.offset} is A's step {start} ({by})."
    return Coverage(len(steps), len(diffs), level, first, last, resume.offset, text)
