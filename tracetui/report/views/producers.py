"""Where a record's tensors came from."""

from typing import NamedTuple

from tracetui.comparison.step.align import Pair
from tracetui.comparison.step.events import Event, Value
from tracetui.trace.records import Kind, Role

from ..summary import Node
from .record_node import RecordNode
from .search import Path, walk


class Input(NamedTuple):
    name: str
    differs: bool
    value: Value
    producer: Event | None  # by the recorder's own links, which do not leave the step


def inputs_of(pair: Pair) -> list[Input]:
    """The tensors that a record got from elsewhere, those that differ first."""
    differing = {a for a, _ in pair.differing}
    found = [
        Input(value.slot.name, value in differing, value, _producer(value))
        for value in pair.event.values
        if value.slot.role is not Role.VALUE
        and (not value.is_output or (pair.record.kind is not Kind.OP and _producer(value)))
    ]
    return sorted(found, key=lambda each: (not each.differs, each.producer is None))


def path_of(event: Event, step: Node) -> Path | None:
    for path, node in walk(step):
        if isinstance(node, RecordNode) and event in (node.pair.a, node.pair.b):
            return path
    return None


def first_with_the_bits(value: Value, step: Node) -> Path | None:
    """The first row that puts out a tensor with the same bits. Any zeros would match zeros."""
    if not (value.is_tensor and value.digest):
        return None
    for path, node in walk(step):
        if not isinstance(node, RecordNode):
            continue
        if node.pair.event is value.event:
            break
        outputs = (each for each in node.pair.event.values if each.is_output and each.is_tensor)
        if any(each.digest == value.digest and not each.differs_from(value) for each in outputs):
            return path
    return None


def _producer(value: Value) -> Event | None:
    """A view makes no bits, so the op behind it is the one meant, if that is known."""
    source = value.writer or value.seen
    while source and source.event.is_view:
        behind = next((each.writer for each in source.event.values if not each.is_output), None)
        if behind is None:
            break
        source = behind
    return source.event if source and source.event is not value.event else None
