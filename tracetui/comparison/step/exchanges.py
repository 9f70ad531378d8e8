"""What one rank's step sent to the others and got from them."""

import math
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from tracetui.trace.records import GROUP, NUMBER, PEER, Kind, Phase, Record, Role

from .align import Pair
from .events import Event

EXCHANGE_KINDS = frozenset({Kind.COLLECTIVE, Kind.REDUCTION})
POINT_TO_POINT = frozenset({"send", "recv"})
FEW_ELEMENTS = 8


class Exchange(NamedTuple):
    """Names one collective alike on all of its ranks."""

    group: str
    number: int | None  # None for the gradients' reduce, which is recorded by parameter
    sender: int | None  # of a send or receive, which are counted by direction


def exchange_of(event: Event) -> Exchange:
    given = {v.slot.name: v for v in event.values if v.slot.role is Role.VALUE and not v.is_output}
    senders = {"send": event.trace.header.rank, "recv": None}
    if PEER in given:
        senders["recv"] = given[PEER].digest
    return Exchange(
        given[GROUP].slot.text if GROUP in given else "",
        given[NUMBER].digest if NUMBER in given else None,
        senders.get(event.record.name) if event.record.kind is Kind.COLLECTIVE else None,
    )


def sends_other_bits(pair: Pair) -> bool:
    return bool(pair.differing_tensors(outputs=False))


def differing_exchanges(pairs: Iterable[Pair]) -> Iterator[Pair]:
    for pair in pairs:
        if pair.record.kind in EXCHANGE_KINDS and any(a.is_tensor for a, _ in pair.differing):
            yield pair


def is_small(record: Record) -> bool:
    """A few numbers or a pickled object, outside the model: a timer as likely as a norm."""
    if record.nested or record.phase is Phase.REDUCE:
        return False
    tensors = [slot for slot in record.inputs if slot.role is not Role.VALUE] or record.outputs
    most = 1 if record.name in POINT_TO_POINT else FEW_ELEMENTS
    return all(slot.dtype == "uint8" or math.prod(slot.shape) <= most for slot in tensors)


def is_part_of_training(record: Record) -> bool:
    """Inside a module or a backward pass, the gradients' reduce, or a pipeline's hand-over."""
    if record.name in POINT_TO_POINT:
        return not is_small(record)
    return record.nested or record.phase is Phase.REDUCE


def site(record: Record) -> Hashable:
    """The same for this collective in every step."""
    return record.name, record.module, record.source, *(slot.shape for slot in record.outputs)
