"""Where the ranks of one run stopped, and whether their collectives matched up to there."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from tracetui.job.traces import Trace
from tracetui.report.verdict.rank_words import members, ranks_words
from tracetui.report.words import type_words
from tracetui.store.reading.reader import RankTrace
from tracetui.trace.errors import DamagedStep
from tracetui.trace.metadata import EndKind
from tracetui.trace.records import Kind, Record, Role

from ..shared_steps import broke_off
from ..step.events import events_of
from ..step.exchanges import POINT_TO_POINT, Exchange, exchange_of

LAST_STEPS_READ = 3
MOST_RANKS_READ_IF_FINISHED = 64
# The others may take tensors of different sizes on different ranks.
_SAME_SIZE = frozenset({"all_reduce", "broadcast", "reduce", "send", "recv"})


class _Call(NamedTuple):
    step: int
    name: str
    tensors: str | None  # None where ranks may differ, or the trace does not say
    source: str | None


def lagging(trace: Trace) -> dict[int, str]:
    """The ranks that end before the others, or alone without a footer."""
    ends = {rank: each.last_step for rank, each in trace.ranks.items()}
    furthest = max((end for end in ends.values() if end is not None), default=None)
    some_closed = any(each.ending for each in trace.ranks.values())
    found = {}
    for rank, end in ends.items():
        after = "before any step was written" if end is None else f"after step {end}"
        if end != furthest:
            found[rank] = f"it ends {after}, and others reach step {furthest}"
        elif some_closed and trace.ranks[rank].ending is None:
            found[rank] = f"it is cut short {after}"
    return found


def whereabouts(side: str, trace: RankTrace) -> Iterator[str]:
    place = trace.whereabouts
    if place is not None and broke_off(trace):
        inside = f", in {place.module}" if place.module else ""
        launched = f"; its last collective was {place.collective}" if place.collective else ""
        launched += f" {place.number}" if launched and place.number is not None else ""
        launched += f" of ranks {place.group}" if launched and place.group else ""
        yield f"{side} was last seen in step {place.step}, {place.phase.value}{inside}{launched}."


def first_mismatch(side: str, trace: Trace, also: Iterable[int] = ()) -> list[str]:
    """A mismatch ends or hangs a job at once, so its last steps are searched, and `also` these."""
    ranks = trace.ranks
    is_sound = not any(map(broke_off, ranks.values()))
    if len(ranks) < 2 or (is_sound and len(ranks) > MOST_RANKS_READ_IF_FINISHED):
        return []
    end = min((each.last_step or 0) for each in ranks.values())
    steps = sorted({*also, *range(end - LAST_STEPS_READ + 2, end + 3)})
    calls: dict[Exchange, dict[int, _Call]] = defaultdict(dict)
    for rank, each in ranks.items():
        for exchange, call in _calls(each, steps):
            calls[exchange].setdefault(rank, call)
    launched: dict[tuple[int, str, int | None], int] = defaultdict(int)
    for (group, number, sender), by_rank in calls.items():
        for rank in by_rank:
            launched[rank, group, sender] = max(launched[rank, group, sender], (number or 0) + 1)

    for exchange in sorted(calls, key=lambda each: min(c.step for c in calls[each].values())):
        group, number, sender = exchange
        by_rank = calls[exchange]
        step = min(call.step for call in by_rank.values())
        absent = [
            rank
            for rank in members(group)
            if rank in ranks and rank not in by_rank and step >= end and not is_sound
            if launched[rank, group, sender] <= (number or 0) and _finished(ranks[rank])
        ]
        if absent or _disagree(by_rank.values()):
            lead = f"Collectives do not match up in {side}, first at step {step}"
            return [f"{lead}, at number {number} of ranks {group}: {_story(by_rank, absent)}."]
    return []


def _finished(trace: RankTrace) -> bool:
    """Of any other rank, a missing collective only says that it died first."""
    return not trace.damage and trace.ending is not None and trace.ending.kind is EndKind.FINISHED


def _calls(trace: RankTrace, steps: list[int]) -> Iterator[tuple[Exchange, _Call]]:
    for number in steps:
        with suppress(KeyError, DamagedStep):
            step = trace.read(number)
            if any(record.kind is Kind.COLLECTIVE for record in step.records):
                for event in events_of(trace, step, lambda r: r.kind is Kind.COLLECTIVE):
                    record = event.record
                    call = _Call(number, record.name, _tensors(record), record.source)
                    yield exchange_of(event), call
    place = trace.whereabouts
    if place is None or place.collective in POINT_TO_POINT:  # their direction is not noted
        return
    if place.collective and place.group and place.number is not None:
        call = _Call(place.step, place.collective, None, None)
        yield Exchange(place.group, place.number, None), call


def _tensors(record: Record) -> str | None:
    slots = [slot for slot in record.inputs if slot.role is not Role.VALUE] or record.outputs
    if record.name not in _SAME_SIZE or not slots:
        return None
    return ", ".join(type_words(slot.dtype, slot.shape) for slot in slots)


def _disagree(calls: Iterable[_Call]) -> bool:
    names, tensors = set(), set()
    for call in calls:
        names.add("send" if call.name == "recv" else call.name)
        tensors.add(call.tensors)
    return len(names) > 1 or len(tensors - {None}) > 1


def _story(by_rank: dict[int, _Call], absent: list[int]) -> str:
    alike: dict[str, list[int]] = defaultdict(list)
    for rank, call in by_rank.items():
        of = f" of {call.tensors}" if call.tensors else ""
        alike[f"{call.name}{of}{f' at {call.source}' if call.source else ''}"].append(rank)
    parts = [f"{ranks_words(ranks)} launched {what}" for what, ranks in alike.items()]
    return "; ".join(parts[:4] + ([f"{ranks_words(absent)} never did"] if absent else []))
