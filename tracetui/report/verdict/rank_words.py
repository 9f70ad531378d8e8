"""Ranks in sentences, and one sentence for all the ranks that share it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress

from tracetui.store.reading.reader import RankTrace
from tracetui.trace.groups import parse_ranks, runs_of, spell_run

MOST_RUNS = 6


def members(group: str) -> tuple[int, ...]:
    with suppress(ValueError):
        return parse_ranks(group)
    return ()


def rank_ranges(ranks: Iterable[int], most: int = 8, *, strided: bool = False) -> str:
    """Such as "0-2, 5", with at most `most` ranges."""
    runs = runs_of(ranks, strided=strided)
    text, rest = ", ".join(map(spell_run, runs[:most])), sum(map(len, runs[most:]))
    return f"{text} and {rest:,} more" if rest else text


def ranks_words(ranks: Collection[int]) -> str:
    return f"rank{'' if len(ranks) == 1 else 's'} {rank_ranges(ranks, MOST_RUNS, strided=True)}"


def label(side: str, world_size: int, ranks: Collection[int]) -> str:
    if world_size == 1:
        return side
    return f"{side} ({'every rank' if len(ranks) == world_size else ranks_words(ranks)})"


def folded(
    side: str,
    ranks: Mapping[int, RankTrace],
    world_size: int,
    tell: Callable[[str, RankTrace], Iterable[str]],
) -> list[str]:
    """What `tell` says of each rank, once for each distinct story, the rarest first."""
    alike: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for rank, trace in ranks.items():
        alike[tuple(tell(side, trace))].append(rank)
    # A rank with no footer was killed; those with one only failed after it.
    groups = sorted(alike.values(), key=lambda some: (ranks[some[0]].ending is not None, len(some)))
    return [line for some in groups for line in tell(label(side, world_size, some), ranks[some[0]])]
