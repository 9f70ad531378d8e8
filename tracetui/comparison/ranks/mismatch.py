"""Checks within one run that the ranks launched the same collectives."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

from tracetui.job.traces import Trace
from tracetui.store.reading.reader import RankTrace
from tracetui.trace.errors import DamagedStep
from tracetui.trace.metadata import EndKind
from tracetui.trace.records import Kind, Record
from tracetui.trace.vocabulary import POINT_TO_POINT, CollectiveName

from ..result import LaunchedCollective, Remark, RemarkCode
from ..step.events import broke_off, events_of
from ..step.exchanges import CollectiveId, exchange_of, members, payload

LAST_STEPS_READ = 3
MOST_RANKS_READ_IF_FINISHED = 64
# The others may take tensors of different sizes on different ranks.
_SAME_SIZE = POINT_TO_POINT | {
    CollectiveName.ALL_REDUCE,
    CollectiveName.BROADCAST,
    CollectiveName.REDUCE,
}


def collective_mismatch(side: str, trace: Trace, also: Iterable[int] = ()) -> list[Remark]:
    """A mismatch ends or hangs a job at once, so its last steps are searched, and `also` these."""
    ranks = trace.ranks
    ended_well = not any(map(broke_off, ranks.values()))
    if len(ranks) < 2 or (ended_well and len(ranks) > MOST_RANKS_READ_IF_FINISHED):
        return []
    end = min((each.last_step or 0) for each in ranks.values())
    steps = sorted({*also, *range(end - LAST_STEPS_READ + 2, end + 3)})
    calls: dict[CollectiveId, dict[int, LaunchedCollective]] = defaultdict(dict)
    first_steps: dict[CollectiveId, int] = {}
    launched: dict[tuple[int, str, int | None], int] = defaultdict(int)
    for rank, each in ranks.items():
        for step, collective, call in _calls(each, steps):
            calls[collective].setdefault(rank, call)
            first_steps[collective] = min(step, first_steps.get(collective, step))
            key = rank, collective.group, collective.sender
            launched[key] = max(launched[key], (collective.number or 0) + 1)

    for collective, step in sorted(first_steps.items(), key=lambda item: item[1]):
        (group, number, sender), by_rank = collective, calls[collective]
        absent = tuple(
            rank
            for rank in members(group)
            if rank in ranks and rank not in by_rank and step >= end and not ended_well
            if launched[rank, group, sender] <= (number or 0) and _finished(ranks[rank])
        )
        if absent or _disagree(by_rank.values()):
            found = Remark(RemarkCode.COLLECTIVE_MISMATCH, side, absent, step, detail=group)
            return [replace(found, count=number, calls=_grouped(by_rank))]
    return []


def _finished(trace: RankTrace) -> bool:
    """Of any other rank, a missing collective only says that it died first."""
    return not trace.damage and trace.ending is not None and trace.ending.kind is EndKind.FINISHED


def _calls(
    trace: RankTrace, steps: list[int]
) -> Iterator[tuple[int, CollectiveId, LaunchedCollective]]:
    for number in steps:
        with suppress(KeyError, DamagedStep):
            step = trace.read(number)
            if any(record.kind is Kind.COLLECTIVE for record in step.records):
                for event in events_of(trace, step, lambda r: r.kind is Kind.COLLECTIVE):
                    yield number, exchange_of(event), _call(event.record)
    last = trace.last_position
    if last is None or last.collective in POINT_TO_POINT:  # their direction is not noted
        return
    if last.collective and last.group and last.number is not None:
        collective = CollectiveId(last.group, last.number, None)
        yield last.step, collective, LaunchedCollective(last.collective, (), None)


def _call(record: Record) -> LaunchedCollective:
    slots = payload(record) if record.name in _SAME_SIZE else ()
    return LaunchedCollective(record.name, tuple((s.dtype, s.shape) for s in slots), record.source)


def _disagree(calls: Iterable[LaunchedCollective]) -> bool:
    names, tensors = set(), set()
    for call in calls:
        names.add(CollectiveName.SEND if call.name == CollectiveName.RECV else call.name)
        tensors.add(call.tensors)
    return len(names) > 1 or len(tensors - {()}) > 1


def _grouped(by_rank: dict[int, LaunchedCollective]) -> tuple[LaunchedCollective, ...]:
    alike: dict[LaunchedCollective, list[int]] = defaultdict(list)
    for rank, call in by_rank.items():
        alike[call].append(rank)
    return tuple(replace(call, ranks=tuple(ranks)) for call, ranks in alike.items())
