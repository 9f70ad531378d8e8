"""Finds the ranks on which a difference began, and the others' parts in it.

Records of different ranks have no order, so only collectives link them.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from tracetui.job.traces import Trace
from tracetui.trace.errors import DamagedStep
from tracetui.trace.records import Kind
from tracetui.trace.vocabulary import CollectiveName, RecordName

from ..patterns import DifferingStep
from ..rank import RankDiff
from ..result import RankRole, Status
from ..step.collectives import (
    COLLECTIVE_KINDS,
    CollectiveId,
    collective_id,
    differing_collectives,
    differing_inputs,
    members,
)
from ..step.judgement import StepDiff
from ..step.origin import Origin, OriginKind
from ..step.place import Place, locate
from .replicas import ReplicaMismatch

MOST_ORIGINS_LOCATED = 16
_SAME_RESULT_FOR_ALL = frozenset({CollectiveName.ALL_REDUCE, CollectiveName.ALL_GATHER})


@dataclass(frozen=True)
class Divergence:
    """An origin, with the step and the ranks that show it."""

    rank: int  # whose step `diff` is: one of `origin_ranks`, or else one that received it
    diff: StepDiff
    origin: Origin
    origin_ranks: tuple[int, ...]  # empty if it came out of a collective
    unread_ranks: tuple[int, ...] = ()  # that collective's, whose inputs are not in both traces
    unaffected_ranks: tuple[int, ...] = ()  # their result is equal, though all should get the same
    healed: bool = False
    earliest_step: int | None = None  # of the unread steps before it
    is_unplaced: bool = False  # `origin` may only show a difference that was born in those

    @property
    def is_collective(self) -> bool:
        """Whether every rank's input is known to be equal, so that the collective is the origin."""
        return not self.origin_ranks and not self.unread_ranks

    @cached_property
    def place(self) -> Place:
        place = locate(self.diff, self.origin, self.rank, healed=self.healed)
        if self.is_unplaced:
            place = Place(place.step, None, None, None, None, None)
        place = replace(place, earliest_step=self.earliest_step)
        if self.origin_ranks or self.is_unplaced:
            return place
        return replace(place, rank=None, inputs_match=self.is_collective or None)


def find_divergence(
    diffs: Mapping[int, RankDiff], by_rank: Mapping[int, DifferingStep | None]
) -> Divergence | None:
    """The origin of the earliest of these steps."""
    step = min((each.step for each in by_rank.values() if each), default=None)
    if step is None:
        return None
    differing = {rank: each for rank, each in by_rank.items() if each and each.step == step}
    ranks = [rank for rank, each in differing.items() if not each.received]
    # A reduce outside torch.distributed leaves no record, but it comes before the optimizer.
    ranks = [rank for rank in ranks if not differing[rank].is_past_reduce] or ranks
    search = _Search(diffs, differing, step)
    return search.on_ranks(ranks) if ranks else search.through_collectives()


class _Participation(NamedTuple):
    """One rank's part in a collective."""

    step: int
    differs_at: int | None  # the collective's position, if the rank's input differs
    is_equal: bool = False  # in what it gave and got


@dataclass
class _Search:
    """Looks for the origin among the ranks that differ in one step."""

    diffs: Mapping[int, RankDiff]
    differing: dict[int, DifferingStep]  # the ranks that differ in `step`
    step: int
    _parts: dict[tuple[int, int], dict[CollectiveId, _Participation]] = field(default_factory=dict)

    def on_ranks(self, ranks: list[int]) -> Divergence:
        rank = min(ranks, key=lambda each: self.differing[each].position)
        diff = self.diffs[rank].step(self.step)
        assert diff.first is not None
        return Divergence(rank, diff, diff.first, tuple(ranks))

    def through_collectives(self) -> Divergence:
        """Every rank that differs got it through a collective: look at what went into those."""
        receivers: dict[CollectiveId, tuple[int, int]] = {}
        for rank, step in self.differing.items():
            for collective, position in step.received.items():
                receivers.setdefault(collective, (position, rank))
        in_order = sorted(receivers, key=receivers.__getitem__)
        for each in in_order:
            if members(each.group) and not (self._senders(each) or self._unread(each)):
                return self._at_collective(*receivers[each], ())
        for each in in_order:
            # A sender with no difference that counts, as when it healed further on.
            senders = [rank for rank in self._senders(each) if rank not in self.differing]
            steps = self.differing.values()
            if senders and any(step.surely_received and each in step.received for step in steps):
                return self._at_sender(each, senders)
        for each in in_order:
            if unread := self._unread(each):
                return self._at_collective(*receivers[each], unread)
        # The collectives that these ranks saw first carried something else, such as the time.
        ranks = [rank for rank, step in self.differing.items() if not step.surely_received]
        senders = [rank for each in in_order for rank in self._senders(each)]
        return self.on_ranks(ranks or senders[:1] or list(self.differing))

    def _part_in(self, collective: CollectiveId, rank: int) -> _Participation | None:
        known = self.differing.get(rank)
        if known is not None and (collective in known.sent or collective in known.received):
            return _Participation(self.step, known.sent.get(collective))
        # Ranks need not end a step between the same two collectives.
        neighbours = () if collective.number is None else (self.step - 1, self.step + 1)
        for step in self.step, *neighbours:
            if (rank, step) not in self._parts:
                self._parts[rank, step] = {}
                with suppress(KeyError, DamagedStep):
                    self._parts[rank, step] = _parts_of(self.diffs[rank].step(step))
            if collective in self._parts[rank, step]:
                return self._parts[rank, step][collective]
        return None

    def _senders(self, collective: CollectiveId) -> list[int]:
        parts = {rank: self._part_in(collective, rank) for rank in members(collective.group)}
        return [rank for rank, part in parts.items() if part and part.differs_at is not None]

    def _unread(self, collective: CollectiveId) -> tuple[int, ...]:
        return tuple(r for r in members(collective.group) if self._part_in(collective, r) is None)

    def _at_collective(self, position: int, rank: int, unread: tuple[int, ...]) -> Divergence:
        diff = self.diffs[rank].step(self.step)
        pair = diff.pairs[position]
        value = next(a for a, _ in pair.differing if a.is_tensor)
        collective, record = collective_id(pair.event), pair.record
        is_ddp = record.kind is Kind.REDUCTION and diff.context(RecordName.BUCKETS) is not None
        alike = members(collective.group) if is_ddp or record.name in _SAME_RESULT_FOR_ALL else ()
        equal = tuple(r for r in alike if (part := self._part_in(collective, r)) and part.is_equal)
        return Divergence(rank, diff, Origin(pair, OriginKind.RECEIVED, value), (), unread, equal)

    def _at_sender(self, collective: CollectiveId, ranks: list[int]) -> Divergence:
        part = self._part_in(collective, ranks[0])
        assert part is not None and part.differs_at is not None
        diff = self.diffs[ranks[0]].step(part.step)
        origin = diff.start_at_collective(diff.pairs[part.differs_at])
        return Divergence(ranks[0], diff, origin, tuple(ranks))


def _parts_of(diff: StepDiff) -> dict[CollectiveId, _Participation]:
    sent = differing_inputs(diff.pairs)
    shared = (p for p in diff.pairs if p.is_shared and p.record.kind in COLLECTIVE_KINDS)
    found = {collective_id(pair.event) for pair in shared}
    unequal = {collective_id(pair.event) for pair in differing_collectives(diff.pairs)}
    return {key: _Participation(diff.number, sent.get(key), key not in unequal) for key in found}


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
    origin_key: Hashable = None  # sets apart ranks whose origins are not the same
    is_guess: bool = False  # that they received the difference through a collective
    missing_in: tuple[str, ...] = ()  # the runs that have no trace of them
    lags: tuple[Lag, ...] = ()
    ranks: tuple[int, ...] = ()
    hosts: tuple[str, ...] = ()


def hosts_of(ranks: Collection[int], *traces: Trace) -> tuple[str, ...]:
    found = (t.ranks[rank].header.host for t in traces for rank in ranks if rank in t.ranks)
    return tuple(sorted(set(found) - {""}))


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
    if first is None:
        return _grouped({"A": a, "B": b}, {})
    origins, differing = set(first.origin_ranks), {}
    for rank, diff in diffs.items():
        own = diff.first_difference
        is_later = own is not None and own.step > first.diff.number
        if rank in origins or (own and is_later and first.healed and not own.received):
            differing[rank] = RankGroup(RankRole.ORIGIN, origin_key=own and own.key)
        elif own is not None:
            is_guess = not (is_later or own.surely_received)
            differing[rank] = RankGroup(RankRole.RECEIVED, own.step, is_guess=is_guess)

    groups = list(_grouped({"A": a, "B": b}, differing, first.rank))
    if first.is_unplaced:  # any rank that differs may have passed it to the others
        return tuple(g for g in groups if g.role not in (RankRole.ORIGIN, RankRole.RECEIVED))
    for at, group in enumerate(groups[:MOST_ORIGINS_LOCATED]):
        if group.role is RankRole.ORIGIN:
            step = diffs[group.ranks[0]].first if at else None
            place = locate(step, step.first) if step and step.first else None
            groups[at] = replace(group, place=place if at else first.place)
    return tuple(groups)


def groups_of_one_run(trace: Trace, mismatch: ReplicaMismatch | None) -> tuple[RankGroup, ...]:
    if mismatch is None:
        return _grouped({"A": trace}, {})
    origin = RankGroup(RankRole.ORIGIN, mismatch.step)
    return _grouped({"A": trace}, dict.fromkeys(mismatch.minority or mismatch.copies, origin))


def _grouped(
    runs: Mapping[str, Trace], differing: Mapping[int, RankGroup], leading_rank: int | None = None
) -> tuple[RankGroup, ...]:
    """Every rank of a distributed run, ordered by role, and within one the leading rank first."""
    world_size = max(trace.world_size for trace in runs.values())
    if world_size == 1:
        return ()
    lags = [_lags(side, trace) for side, trace in runs.items()]
    alike: dict[RankGroup, list[int]] = defaultdict(list)
    for rank in range(world_size):
        if sides := tuple(side for side, trace in runs.items() if rank not in trace.ranks):
            group = RankGroup(RankRole.MISSING, missing_in=sides)
        elif rank in differing:
            group = differing[rank]
        else:
            late = tuple(each[rank] for each in lags if rank in each)
            group = RankGroup(RankRole.LAGGING if late else RankRole.EQUAL, lags=late)
        alike[group].append(rank)
    roles, traces = list(RankRole), runs.values()
    groups = (replace(g, ranks=tuple(r), hosts=hosts_of(r, *traces)) for g, r in alike.items())
    return tuple(sorted(groups, key=lambda g: (roles.index(g.role), leading_rank not in g.ranks)))


def _lags(side: str, trace: Trace) -> dict[int, Lag]:
    ends = {rank: each.last_step for rank, each in trace.ranks.items()}
    furthest = max((end for end in ends.values() if end is not None), default=None)
    some_closed = any(each.ending for each in trace.ranks.values())
    return {
        rank: Lag(side, end, furthest)
        for rank, end in ends.items()
        if end != furthest or (some_closed and trace.ranks[rank].ending is None)
    }
