"""Finding rows in step trees: by a name or a digest, or as the producer of a tensor."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tracetui.comparison.result import Status, Stretch
from tracetui.comparison.step.align import Pair
from tracetui.comparison.step.events import Event, Plans, Value
from tracetui.trace.records import Kind, Record, Role, Step

from ..comparison import Comparison
from ..step_tree import RecordNode, label_of, section_of
from ..summary import Node
from ..words import launch_words

RowPath = tuple[int, ...]  # child indices from a step down to a row; sorts in the order of rows
_CACHED_STRUCTURES = 64


class RowPlace(NamedTuple):
    """Where a row is in a run."""

    rank: int
    step: int
    path: RowPath = ()


def walk(node: Node, path: RowPath = ()) -> Iterator[tuple[RowPath, Node]]:
    """Every row under a node, in order."""
    for index, child in enumerate(node.children):
        yield (*path, index), child
        if child.children:
            yield from walk(child, (*path, index))


class Query:
    """What to search for: plain text, in any case unless it has a capital, or a digest in hex."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.pattern = re.compile(re.escape(text), re.IGNORECASE if text == text.lower() else 0)
        self._digest = int(text, 16) if re.fullmatch("[0-9a-fA-F]{16}", text) else None
        self._is_named_in = Plans(
            lambda records: any(map(self.pattern.search, map(_all_text, records))),
            _CACHED_STRUCTURES,
        )

    def matches(self, node: Node) -> bool:
        if self.pattern.search(node.label):
            return True
        if not isinstance(node, RecordNode):
            return False
        return any(
            self.pattern.search(_pane_text(event.record))
            or any(value.digest == self._digest for value in event.values)
            for event in filter(None, (node.pair.a, node.pair.b))
        )

    def may_be_in(self, step: Step) -> bool:
        """Whether a step is worth decoding into a tree."""
        has_digest = self._digest is not None and bool((step.digests == self._digest).any())
        return has_digest or self._is_named_in.of(step)


class TreeSearch(NamedTuple):
    """A search through one rank's steps that decodes only those that may hold a match."""

    comparison: Comparison
    tree: Callable[[int, int], Node]  # of a step and a rank
    query: Query
    only_differences: bool = False

    def next(
        self, start: RowPlace, forward: bool, progress: Callable[[int, int], None]
    ) -> RowPlace | None:
        """The nearest match after `start` on its rank, or before it. It wraps at the end."""
        stretches = [
            each
            for each in self.comparison.stretches(start.rank)
            if not (self.only_differences and each.status is Status.EQUAL)
        ]
        total = sum(each.stop - each.start for each in stretches)
        after_wrapping = None
        for done, (step, status) in enumerate(_steps_from(stretches, start.step, forward)):
            progress(done, total)
            if not self._may_hold(step, start.rank, status):
                continue
            found = [RowPlace(start.rank, step, path) for path in self._matches(step, start.rank)]
            for place in found if forward else reversed(found):
                if step != start.step or (place > start if forward else place < start):
                    return place
                after_wrapping = after_wrapping or place
        return after_wrapping

    def _matches(self, step: int, rank: int) -> Iterator[RowPath]:
        for path, node in walk(self.tree(step, rank)):
            is_hidden = self.only_differences and node.status in (Status.EQUAL, Status.WITHIN)
            if not is_hidden and self.query.matches(node):
                yield path

    def _may_hold(self, step: int, rank: int, status: Status) -> bool:
        if self.comparison.measured is not None:  # its trees need no decoding
            return True
        a, b = self.comparison.traces(rank)
        sides = [(a, step), (b, step - self.comparison.summary.compared.offset)]
        for trace, number in sides[:1] if status is Status.EQUAL else sides:
            if trace and (held := trace.get(number)) and self.query.may_be_in(held):
                return True
        return False


def _steps_from(
    stretches: Sequence[Stretch], start: int, forward: bool
) -> Iterator[tuple[int, Status]]:
    """Every step once, from `start` to one end and then from the other."""
    cut = start if forward else start + 1
    before = [(range(each.start, min(each.stop, cut)), each.status) for each in stretches]
    after = [(range(max(each.start, cut), each.stop), each.status) for each in stretches]
    for steps, status in after + before if forward else reversed(after + before):
        for step in steps if forward else reversed(steps):
            yield step, status


def _pane_text(record: Record) -> str:
    """What the pane shows of a record, and its row does not."""
    slots = (slot.name for slot in (*record.inputs, *record.outputs))
    return "\n".join([record.name, record.source or "", *slots])


def _all_text(record: Record) -> str:
    """All that the record's row, and the rows above and under it, can be found by."""
    above = record.phase.value, section_of(record) or "", f"{record.model}: {record.module}"
    kernels = map(launch_words, record.kernels)
    return "\n".join([*above, label_of(record), _pane_text(record), *kernels])


class InputTensor(NamedTuple):
    """A tensor that a record got from elsewhere."""

    name: str
    differs: bool
    value: Value
    producer: Event | None  # by the recorder's own links, which do not leave the step


def inputs_of(pair: Pair) -> list[InputTensor]:
    """A record's input tensors, those that differ first."""
    differing = {a for a, _ in pair.differing}
    found = [
        InputTensor(value.slot.name, value in differing, value, _producer(value))
        for value in pair.event.values
        if value.slot.role is not Role.VALUE
        and (not value.is_output or (pair.record.kind is not Kind.OP and _producer(value)))
    ]
    return sorted(found, key=lambda each: (not each.differs, each.producer is None))


def _records(step: Node) -> Iterator[tuple[RowPath, Pair]]:
    return ((path, node.pair) for path, node in walk(step) if isinstance(node, RecordNode))


def path_of(event: Event, step: Node) -> RowPath | None:
    return next((path for path, pair in _records(step) if event in (pair.a, pair.b)), None)


def first_with_digest(value: Value, step: Node) -> RowPath | None:
    """The first row that outputs a tensor with the same bits. None for zeros, which match any."""
    if not (value.is_tensor and value.digest):
        return None
    for path, pair in _records(step):
        if pair.event is value.event:
            break
        outputs = (each for each in pair.event.values if each.is_output and each.is_tensor)
        if any(each.digest == value.digest and not each.differs_from(value) for each in outputs):
            return path
    return None


def _producer(value: Value) -> Event | None:
    """The record that made a tensor. A view makes no bits, so the op behind it counts, if known."""
    source = value.writer or value.seen
    while source and source.event.is_view:
        behind = next((each.writer for each in source.event.values if not each.is_output), None)
        if behind is None:
            break
        source = behind
    return source.event if source and source.event is not value.event else None
