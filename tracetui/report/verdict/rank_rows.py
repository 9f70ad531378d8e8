"""Fold the ranks into one row for each finding, and say what their spread suggests."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping

from tracetui.comparison.rank import RankDiff
from tracetui.comparison.ranks.origin_rank import OriginRank
from tracetui.comparison.ranks.rank_progress import lagging
from tracetui.comparison.result import RankRole, Status
from tracetui.comparison.step.sighting import Sighting
from tracetui.job.traces import Trace
from tracetui.trace.records import Phase

from ..summary import Finding, RankRow
from ..words import count
from .finding import finding
from .headline import place_words
from .rank_words import ranks_words

MOST_DESCRIBED = 16


def hosts_of(ranks: Collection[int], *traces: Trace) -> tuple[str, ...]:
    found = (t.ranks[rank].header.host for t in traces for rank in ranks if rank in t.ranks)
    return tuple(sorted(set(found) - {""}))


def mark_receivers(diffs: Mapping[int, RankDiff], places: Collection[OriginRank]) -> None:
    """On its own, each rank takes its first differing step for the origin."""
    for place in places:
        step = place.diff.number
        for rank, diff in diffs.items():
            lasting = diff.lasting_seen
            if lasting is None or rank in place.born:
                continue
            if lasting.step == step and not (place.is_collective and rank == place.rank):
                diff.relabel(step, Status.RECEIVED)
            elif lasting.step > step and not place.diff.healed:
                diff.relabel(lasting.step, Status.DOWNSTREAM)
        for rank in place.born:
            if diffs[rank].first_seen is None:
                diffs[rank].relabel(step, Status.ORIGIN)


def rank_rows(
    a: Trace,
    b: Trace,
    diffs: Mapping[int, RankDiff],
    place: OriginRank | None,
    first: Finding | None,
) -> tuple[RankRow, ...]:
    world_size = max(a.world_size, b.world_size)
    if world_size == 1:
        return ()
    behind = {"A": lagging(a), "B": lagging(b)}
    born = set(place.born) if place else set()
    groups: dict[tuple[RankRole, Hashable], list[int]] = defaultdict(list)
    for rank in range(world_size):
        seen = diffs[rank].first_seen if rank in diffs else None
        late = "; ".join(f"in {side} {ends[rank]}" for side, ends in behind.items() if rank in ends)
        if rank not in diffs:
            sides = " or ".join(side for side, t in (("A", a), ("B", b)) if rank not in t.ranks)
            groups[RankRole.MISSING, f"There is no trace in {sides}."].append(rank)
        elif rank in born:
            groups[RankRole.ORIGIN, seen and seen.place].append(rank)
        elif seen is not None and place is not None:
            is_own = seen.step > place.diff.number and first is not None and first.healed
            if is_own and not seen.arrivals:
                groups[RankRole.ORIGIN, seen.place].append(rank)
            else:
                groups[RankRole.RECEIVED, _reception(seen, place)].append(rank)
        elif late:
            groups[RankRole.LAGGING, f"{late[0].upper()}{late[1:]}."].append(rank)
        else:
            groups[RankRole.EQUAL, "No difference in the steps compared."].append(rank)

    def order(key: tuple[RankRole, Hashable]) -> tuple[int, bool]:
        return list(RankRole).index(key[0]), place is None or place.rank not in groups[key]

    rows = []
    for at, (role, key) in enumerate(sorted(groups, key=order)):
        ranks, text = groups[role, key], str(key)
        if role is RankRole.ORIGIN:
            own = (
                first if at == 0 else _finding_on(diffs[ranks[0]]) if at < MOST_DESCRIBED else None
            )
            text = f"Born at step {own.step}{place_words(own)}." if own else "Born here too."
        rows.append(RankRow(tuple(ranks), role, hosts_of(ranks, a, b), text))
    return tuple(rows)


def _reception(seen: Sighting, place: OriginRank) -> str:
    if seen.step > place.diff.number:
        return f"First differs at step {seen.step}, after the origin."
    guess = "" if seen.surely_arrived else "most likely "
    return f"Received at step {seen.step}, {guess}through a collective."


def _finding_on(rank: RankDiff) -> Finding | None:
    diff = rank.first
    return finding(diff, diff.first, None, healed=False) if diff and diff.first else None


def spread(a: Trace, b: Trace, place: OriginRank, first: Finding) -> str:
    born, world_size = place.born, max(a.world_size, b.world_size)
    if world_size == 1 or place.unheard:
        return ""
    if not born:
        return "No rank shows the origin by itself, which points to the communication between them."
    if len(born) == len(a.ranks.keys() & b.ranks.keys()):
        which = "Every rank" if len(born) == world_size else "Every rank that was compared"
        return (
            f"{which} shows the origin, which suggests something that they share: "
            "the code, a setting, a seed or the checkpoint."
        )
    hosts = hosts_of(born, a, b)
    where = f" on {' and '.join(hosts)}" if 0 < len(hosts) <= 2 else ""
    is_input = first.phase in (Phase.INIT, Phase.DATA)
    if len(born) == 1:
        suspects = "a setting or code that only it has, its device, or a rare race"
        suspects = "its part of the data or the checkpoint, or its seed" if is_input else suspects
        return f"Only {ranks_words(born)}{where} shows the origin, which suggests {suspects}."
    if any(len(hosts_of(born, t)) == 1 < len(hosts_of(t.ranks, t)) for t in (a, b)):
        return (
            f"Only {ranks_words(born)}{where} show the origin. They share one host, which suggests "
            "that machine: its hardware, driver or environment."
        )
    if len(born) == world_size - 1 and 0 not in born:
        return (
            "Every rank but rank 0 shows the origin, which suggests a checkpoint that holds only "
            "rank 0's state, or code that only rank 0 runs."
        )
    suspects = "their seeds or settings, a layer or data that only they hold, or a race"
    suspects = "their part of the data or the checkpoint, or their seeds" if is_input else suspects
    return (
        f"{len(born):,} of {count(world_size, 'rank')} show the origin, which suggests {suspects}."
    )
