"""Find the rank on which a difference was born. Order holds inside a rank only."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from tracetui.report.verdict.rank_words import members
from tracetui.trace.errors import DamagedStep
from tracetui.trace.records import BUCKETS, Kind

from ..rank import RankDiff
from ..step.exchanges import EXCHANGE_KINDS, Exchange, differing_exchanges, exchange_of
from ..step.judgement import StepDiff
from ..step.origin import Origin, OriginKind
from ..step.sighting import Sighting, sent_in

_SAME_FOR_ALL = frozenset({"all_reduce", "all_gather"})


@dataclass(frozen=True)
class OriginRank:
    rank: int  # whose step shows it: the first of `born`, or else one that received it
    diff: StepDiff
    origin: Origin
    born: tuple[int, ...]  # empty if it came out of a collective
    unheard: tuple[int, ...] = ()  # that collective's ranks whose inputs are not in both traces
    spared: tuple[int, ...] = ()  # those whose result is equal, though all should get the same

    @property
    def is_collective(self) -> bool:
        return not self.born and not self.unheard


def find_origin_rank(
    diffs: Mapping[int, RankDiff], sightings: Mapping[int, Sighting | None]
) -> OriginRank | None:
    step = min((seen.step for seen in sightings.values() if seen), default=None)
    if step is None:
        return None
    here = {rank: seen for rank, seen in sightings.items() if seen and seen.step == step}
    born = [rank for rank, seen in here.items() if not seen.arrivals]
    # A reduce outside torch.distributed leaves no record, but it comes before the optimizer.
    born = [rank for rank in born if not here[rank].is_past_reduce] or born
    return _on_ranks(diffs, here, born) if born else _Inquiry(diffs, here, step).result()


def _on_ranks(
    diffs: Mapping[int, RankDiff], here: dict[int, Sighting], born: list[int]
) -> OriginRank:
    rank = min(born, key=lambda each: here[each].position)
    diff = diffs[rank].step(here[rank].step)
    assert diff.first is not None
    return OriginRank(rank, diff, diff.first, tuple(born))


class _Part(NamedTuple):
    """One rank's part in a collective."""

    step: int
    differs_at: int | None  # its position, if the rank's input differs
    is_equal: bool = False  # in what it gave and got


@dataclass
class _Inquiry:
    """Every rank that differs got it through a collective: look at what went into those."""

    diffs: Mapping[int, RankDiff]
    here: dict[int, Sighting]
    step: int
    _parts: dict[tuple[int, int], dict[Exchange, _Part]] = field(default_factory=dict)

    def result(self) -> OriginRank:
        receivers: dict[Exchange, tuple[int, int]] = {}
        for rank, seen in self.here.items():
            for exchange, position in seen.arrivals.items():
                receivers.setdefault(exchange, (position, rank))
        in_order = sorted(receivers, key=receivers.__getitem__)
        for exchange in in_order:
            if members(exchange.group) and not (self._senders(exchange) or self._unheard(exchange)):
                return self._at_collective(*receivers[exchange], ())
        for exchange in in_order:
            # A sender that nothing else gave away, as when the difference healed further on.
            quiet = [rank for rank in self._senders(exchange) if rank not in self.here]
            if quiet and any(
                s.surely_arrived and exchange in s.arrivals for s in self.here.values()
            ):
                return self._at_sender(exchange, quiet)
        for exchange in in_order:
            if unheard := self._unheard(exchange):
                return self._at_collective(*receivers[exchange], unheard)
        # The collectives that these ranks saw first carried something else, such as the time.
        born = [rank for rank, seen in self.here.items() if not seen.surely_arrived]
        senders = [rank for exchange in in_order for rank in self._senders(exchange)]
        return _on_ranks(self.diffs, self.here, born or senders[:1] or list(self.here))

    def _part_in(self, exchange: Exchange, rank: int) -> _Part | None:
        seen = self.here.get(rank)
        if seen is not None and (exchange in seen.sent or exchange in seen.arrivals):
            return _Part(self.step, seen.sent.get(exchange))
        # Ranks need not end a step between the same two collectives.
        for step in (self.step, self.step - 1, self.step + 1)[
            : 1 if exchange.number is None else 3
        ]:
            if (rank, step) not in self._parts:
                self._parts[rank, step] = {}
                with suppress(KeyError, DamagedStep):
                    self._parts[rank, step] = _parts_of(self.diffs[rank].step(step))
            if exchange in self._parts[rank, step]:
                return self._parts[rank, step][exchange]
        return None

    def _senders(self, exchange: Exchange) -> list[int]:
        parts = {rank: self._part_in(exchange, rank) for rank in members(exchange.group)}
        return [rank for rank, part in parts.items() if part and part.differs_at is not None]

    def _unheard(self, exchange: Exchange) -> tuple[int, ...]:
        return tuple(r for r in members(exchange.group) if self._part_in(exchange, r) is None)

    def _at_collective(self, position: int, rank: int, unheard: tuple[int, ...]) -> OriginRank:
        diff = self.diffs[rank].step(self.step)
        pair = diff.pairs[position]
        value = next(a for a, _ in pair.differing if a.is_tensor)
        exchange, record = exchange_of(pair.event), pair.record
        is_ddps = record.kind is Kind.REDUCTION and diff.context(BUCKETS) is not None
        alike = members(exchange.group) if is_ddps or record.name in _SAME_FOR_ALL else ()
        spared = tuple(r for r in alike if (part := self._part_in(exchange, r)) and part.is_equal)
        return OriginRank(rank, diff, Origin(pair, OriginKind.RECEIVED, value), (), unheard, spared)

    def _at_sender(self, exchange: Exchange, ranks: list[int]) -> OriginRank:
        part = self._part_in(exchange, ranks[0])
        assert part is not None and part.differs_at is not None
        diff = self.diffs[ranks[0]].step(part.step)
        return OriginRank(ranks[0], diff, diff.adopt(diff.pairs[part.differs_at]), tuple(ranks))


def _parts_of(diff: StepDiff) -> dict[Exchange, _Part]:
    sent = sent_in(diff)
    shared = (p for p in diff.pairs if p.is_shared and p.record.kind in EXCHANGE_KINDS)
    found = {exchange_of(pair.event) for pair in shared}
    unequal = {exchange_of(pair.event) for pair in differing_exchanges(diff.pairs)}
    return {each: _Part(diff.number, sent.get(each), each not in unequal) for each in found}
