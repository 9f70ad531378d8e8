"""Groups the ranks by their part in a difference."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

from tracetui.job.traces import Trace

from ..rank import RankDiff
from ..result import RankRole, Status
from ..step.cache import DifferingStep
from ..step.place import Place, locate
from .origin_rank import Divergence
from .replicas import ReplicaMismatch

MOST_ORIGINS_LOCATED = 16


class Lag(NamedTuple):
    """A rank's trace ends before the others', or at the same step and with no footer."""

    side: str
    last_step: int | None
    furthest_step: int | None


@dataclass(frozen=True)
class RankGroup:
    """Ranks that show the same thing."""

    role: RankRole
    step: int | None = None  # at which they first differ
    place: Place | None = None  # of their origin
    is_guess: bool = False  # that they received the difference through a collective
    missing_in: tuple[str, ...] = ()  # the runs that have no trace of them
    lags: tuple[Lag, ...] = ()
    ranks: tuple[int, ...] = ()
    hosts: tuple[str, ...] = ()


class OriginSpread(Enum):
    """Which ranks show the origin."""

    NO_RANK = auto()
    EVERY_RANK = auto()
    EVERY_RANK_COMPARED = auto()
    ONE_RANK = auto()
    ONE_HOST = auto()
    ALL_BUT_RANK_0 = auto()
    SOME_RANKS = auto()


def hosts_of(ranks: Collection[int], *traces: Trace) -> tuple[str, ...]:
    found = (t.ranks[rank].header.host for t in traces for rank in ranks if rank in t.ranks)
    return tuple(sorted(set(found) - {""}))


def spread_of(a: Trace, b: Trace, first: Divergence) -> OriginSpread | None:
    ranks, world_size = first.origin_ranks, max(a.world_size, b.world_size)
    if world_size == 1 or first.unread_ranks:
        return None
    if not ranks:
        return OriginSpread.NO_RANK
    if len(ranks) == len(a.ranks.keys() & b.ranks.keys()):
        return (
            OriginSpread.EVERY_RANK
            if len(ranks) == world_size
            else OriginSpread.EVERY_RANK_COMPARED
        )
    if len(ranks) == 1:
        return OriginSpread.ONE_RANK
    if any(len(hosts_of(ranks, t)) == 1 < len(hosts_of(t.ranks, t)) for t in (a, b)):
        return OriginSpread.ONE_HOST
    if len(ranks) == world_size - 1 and 0 not in ranks:
        return OriginSpread.ALL_BUT_RANK_0
    return OriginSpread.SOME_RANKS


def mark_receivers(diffs: Mapping[int, RankDiff], lasting: Divergence) -> None:
    """On its own, each rank takes its first differing step for the origin."""
    step = lasting.diff.number
    for rank, diff in diffs.items():
        own = diff.lasting_difference
        if rank in lasting.origin_ranks:
            if diff.first_difference is None:
                diff.relabel(step, Status.ORIGIN)
        elif own and own.step == step and not (lasting.is_collective and rank == lasting.rank):
            diff.relabel(step, Status.RECEIVED)
        elif own and own.step > step and not lasting.diff.healed:
            diff.relabel(own.step, Status.DOWNSTREAM)


def groups_of_two_runs(
    a: Trace, b: Trace, diffs: Mapping[int, RankDiff], first: Divergence | None
) -> tuple[RankGroup, ...]:
    world_size = max(a.world_size, b.world_size)
    if world_size == 1:
        return ()
    lags = _lags("A", a), _lags("B", b)
    origins = set(first.origin_ranks if first else ())
    alike: dict[tuple[RankGroup, Hashable], list[int]] = defaultdict(list)
    for rank in range(world_size):
        own = diffs[rank].first_difference if rank in diffs else None
        if rank not in diffs:
            sides = tuple(side for side, trace in (("A", a), ("B", b)) if rank not in trace.ranks)
            group = RankGroup(RankRole.MISSING, missing_in=sides)
        elif rank in origins:
            group = RankGroup(RankRole.ORIGIN)
        elif own is not None and first is not None:
            group = _after_origin(own, first)
        else:
            late = tuple(each[rank] for each in lags if rank in each)
            group = RankGroup(RankRole.LAGGING if late else RankRole.EQUAL, lags=late)
        alike[group, own.key if own and group.role is RankRole.ORIGIN else None].append(rank)

    groups = [replace(g, ranks=tuple(r), hosts=hosts_of(r, a, b)) for (g, _), r in alike.items()]
    groups.sort(key=lambda group: (_order(group), first is None or first.rank not in group.ranks))
    for at, group in enumerate(groups[:MOST_ORIGINS_LOCATED]):
        if first is not None and group.role is RankRole.ORIGIN:
            place = _own_place(diffs[group.ranks[0]]) if at else first.place
            groups[at] = replace(group, place=place)
    return tuple(groups)


def groups_of_one_run(trace: Trace, mismatch: ReplicaMismatch | None) -> tuple[RankGroup, ...]:
    if trace.world_size == 1:
        return ()
    lags = _lags("A", trace)
    origins = set((mismatch.minority or mismatch.copies) if mismatch else ())
    alike: dict[RankGroup, list[int]] = defaultdict(list)
    for rank in range(trace.world_size):
        if rank not in trace.ranks:
            group = RankGroup(RankRole.MISSING, missing_in=("A",))
        elif mismatch is not None and rank in origins:
            group = RankGroup(RankRole.ORIGIN, mismatch.step)
        elif rank in lags:
            group = RankGroup(RankRole.LAGGING, lags=(lags[rank],))
        else:
            group = RankGroup(RankRole.EQUAL)
        alike[group].append(rank)
    groups = (replace(g, ranks=tuple(r), hosts=hosts_of(r, trace)) for g, r in alike.items())
    return tuple(sorted(groups, key=_order))


def _order(group: RankGroup) -> int:
    return list(RankRole).index(group.role)


def _after_origin(own: DifferingStep, first: Divergence) -> RankGroup:
    is_later = own.step > first.diff.number
    if is_later and first.healed and not own.received:
        return RankGroup(RankRole.ORIGIN)
    return RankGroup(RankRole.RECEIVED, own.step, is_guess=not (is_later or own.surely_received))


def _own_place(rank: RankDiff) -> Place | None:
    diff = rank.first
    return locate(diff, diff.first) if diff and diff.first else None


def _lags(side: str, trace: Trace) -> dict[int, Lag]:
    ends = {rank: each.last_step for rank, each in trace.ranks.items()}
    furthest = max((end for end in ends.values() if end is not None), default=None)
    some_closed = any(each.ending for each in trace.ranks.values())
    return {
        rank: Lag(side, end, furthest)
        for rank, end in ends.items()
        if end != furthest or (some_closed and trace.ranks[rank].ending is None)
    }
