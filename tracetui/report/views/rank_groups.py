"""Ranks by steps, with the ranks that show the same thing folded into one row."""

from collections.abc import Callable
from dataclasses import dataclass

from tracetui.comparison.result import Stretch

from ..comparison import Comparison
from ..summary import RankRow, Summary
from .timeline import Steps


@dataclass(frozen=True, eq=False)
class RankGroup:
    ranks: tuple[int, ...]
    steps: Steps  # empty for ranks that neither side recorded
    finding: RankRow | None


def rank_groups(
    comparison: Comparison, check: Callable[[], None] = lambda: None
) -> list[RankGroup]:
    """In the summary's order, so origins first. `check` may raise, to cancel."""
    rows = comparison.summary.ranks
    row_of = {rank: index for index, row in enumerate(rows) for rank in row.ranks}
    recorded = set(comparison.ranks)
    groups: dict[tuple[int, tuple[Stretch, ...]], list[int]] = {}
    for rank in sorted({*recorded, *row_of}):
        check()
        stretches = comparison.stretches(rank) if rank in recorded else ()
        groups.setdefault((row_of.get(rank, len(rows)), stretches), []).append(rank)
    return [
        RankGroup(tuple(ranks), Steps(stretches), rows[index] if index < len(rows) else None)
        for (index, stretches), ranks in sorted(groups.items(), key=lambda each: each[0][0])
    ]


def leading_rank(summary: Summary, ranks: tuple[int, ...]) -> int:
    """The one to show first: where the difference was born, or else one that shows it."""
    named = [summary.first.rank] if summary.first else []
    listed = [rank for row in summary.ranks for rank in row.ranks]
    return next(rank for rank in (*named, *listed, *ranks) if rank is not None and rank in ranks)
