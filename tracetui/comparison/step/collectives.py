"""The collectives of a step: what one rank sent to the others and got from them."""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from tracetui.trace.records import Kind, Phase, Record, Role, Slot
from tracetui.trace.selections import parse_ranks
from tracetui.trace.vocabulary import POINT_TO_POINT, CollectiveName, SlotName

from .align import Pair
from .events import Event

COLLECTIVE_KINDS = frozenset({Kind.COLLECTIVE, Kind.REDUCTION})
FEW_ELEMENTS = 8


class CollectiveId(NamedTuple):
    """Names one collective alike on all of its ranks."""

    group: str
    number: int | None  # None for the gradients' reduce, which is recorded by parameter
    sender: int | None  # of a send or receive, which are counted by direction


def collective_id(event: Event) -> CollectiveId:
    given = {v.slot.name: v for v in event.values if v.slot.role is Role.VALUE and not v.is_output}
    group, number, peer = map(given.get, (SlotName.GROUP, SlotName.NUMBER, SlotName.PEER))
    senders: dict[str, int | None] = {
        CollectiveName.SEND: event.source.header.rank,
        CollectiveName.RECV: peer.digest if peer else None,
    }
    return CollectiveId(
        group.slot.text if group else "",
        number.digest if number else None,
        senders.get(event.record.name) if event.record.kind is Kind.COLLECTIVE else None,
    )


def members(group: str) -> tuple[int, ...]:
    """The ranks of a group. Empty if the trace does not name them."""
    with suppress(ValueError):
        return parse_ranks(group)
    return ()


def differing_collectives(pairs: Iterable[Pair]) -> Iterator[Pair]:
    for pair in pairs:
        if pair.record.kind in COLLECTIVE_KINDS and any(a.is_tensor for a, _ in pair.differing):
            yield pair


def differing_inputs(pairs: Iterable[Pair]) -> dict[CollectiveId, int]:
    """The collectives to which this rank gave different bits, with their first positions."""
    sending = [p for p in differing_collectives(pairs) if p.differing_tensors(outputs=False)]
    return {collective_id(pair.event): pair.position for pair in reversed(sending)}


def payload(record: Record) -> Sequence[Slot]:
    """The tensors that go in, or for a receive those that come out."""
    return [slot for slot in record.inputs if slot.role is not Role.VALUE] or record.outputs


def is_small(record: Record) -> bool:
    """A few numbers or a pickled object, outside the model: a timer as likely as a norm."""
    if record.nested or record.phase is Phase.REDUCE:
        return False
    most = 1 if record.name in POINT_TO_POINT else FEW_ELEMENTS
    return all(slot.dtype == "uint8" or math.prod(slot.shape) <= most for slot in payload(record))


def is_part_of_training(record: Record) -> bool:
    """Inside a module or a backward pass, the gradients' reduce, or a pipeline's hand-over."""
    if record.name in POINT_TO_POINT:
        return not is_small(record)
    return record.nested or record.phase is Phase.REDUCE


def site(record: Record) -> Hashable:
    """The same for this collective in every step."""
    return record.name, record.module, record.source, *(slot.shape for slot in record.outputs)
