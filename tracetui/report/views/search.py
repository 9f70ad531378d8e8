"""Find a name or a digest in the trees of a run's steps, decoding only those that hold it."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tracetui.comparison.plans import Plans, Records
from tracetui.comparison.result import Status, Stretch
from tracetui.trace.records import Record, Step

from ..comparison import Comparison
from ..summary import Node
from ..words import launch_words
from .record_node import RecordNode, label_of
from .tree import section_of

Path = tuple[int, ...]  # child by child from a step down to a row; it sorts in the order of rows
_STRUCTURES_REMEMBERED = 64


class Place(NamedTuple):
    rank: int
    step: int
    path: Path = ()


def walk(node: Node, path: Path = ()) -> Iterator[tuple[Path, Node]]:
    """Every row under a node, in order."""
    for index, child in enumerate(node.children):
        yield (*path, index), child
        if child.children:
            yield from walk(child, (*path, index))


class Query:
    """Plain text, in any case unless it has a capital. Sixteen hex digits also name a digest."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.pattern = re.compile(re.escape(text), re.IGNORECASE if text == text.lower() else 0)
        self._digest = int(text, 16) if re.fullmatch("[0-9a-fA-F]{16}", text) else None
        self._is_named_in = Plans(self._is_named_by_any, _STRUCTURES_REMEMBERED)

    def matches(self, node: Node) -> bool:
        if self.pattern.search(node.label):
            return True
        if not isinstance(node, RecordNode):
            return False
        events = [side for side in (node.pair.a, node.pair.b) if side]
        return any(
            self.pattern.search(_details(event.record))
            or any(value.digest == self._digest for value in event.values)
            for event in events
        )

    def may_be_in(self, step: Step) -> bool:
        if self._digest is not None and bool((step.digests == self._digest).any()):
            return True
        return self._is_named_in.of(step)

    def _is_named_by_any(self, records: Records) -> bool:
        return any(self.pattern.search(_everything(record)) for record in records)


class Search(NamedTuple):
    comparison: Comparison
    tree: Callable[[int, int], Node]  # of a step and a rank
    query: Query
    only_differences: bool = False

    def next(
        self, start: Place, forward: bool, progress: Callable[[int, int], None]
    ) -> Place | None:
        """The nearest match after `start` on its rank, or before it. It goes round at the end."""
        stretches = [
            each
            for each in self.comparison.stretches(start.rank)
            if not (self.only_differences and each.status is Status.EQUAL)
        ]
        total = sum(each.stop - each.start for each in stretches)
        left_behind = None
        for done, (step, status) in enumerate(_round(stretches, start.step, forward)):
            progress(done, total)
            if not self._may_hold(step, start.rank, status):
                continue
            found = [Place(start.rank, step, path) for path in self._matches(step, start.rank)]
            for place in found if forward else reversed(found):
                if step != start.step or (place > start if forward else place < start):
                    return place
                left_behind = left_behind or place
        return left_behind

    def _matches(self, step: int, rank: int) -> Iterator[Path]:
        for path, node in walk(self.tree(step, rank)):
            is_hidden = self.only_differences and node.status is Status.EQUAL
            if not is_hidden and self.query.matches(node):
                yield path

    def _may_hold(self, step: int, rank: int, status: Status) -> bool:
        a, b = self.comparison.traces(rank)
        sides = [(a, step), (b, step - self.comparison.summary.compared.offset)]
        for trace, number in sides[:1] if status is Status.EQUAL else sides:
            if trace and (held := trace.get(number)) and self.query.may_be_in(held):
                return True
        return False


def _round(stretches: Sequence[Stretch], start: int, forward: bool) -> Iterator[tuple[int, Status]]:
    """Every step once, from `start` to one end and then from the other."""
    cut = start if forward else start + 1
    before = [(range(each.start, min(each.stop, cut)), each.status) for each in stretches]
    after = [(range(max(each.start, cut), each.stop), each.status) for each in stretches]
    for steps, status in after + before if forward else reversed(after + before):
        for step in steps if forward else reversed(steps):
            yield step, status


def _details(record: Record) -> str:
    """What the pane shows of a record, and its row does not."""
    slots = (slot.name for slot in (*record.inputs, *record.outputs))
    return "\n".join([record.name, record.source or "", *slots])


def _everything(record: Record) -> str:
    """All that the record's row, and the rows above and under it, can be found by."""
    above = record.phase.value, section_of(record) or "", f"{record.model}: {record.module}"
    kernels = map(launch_words, record.kernels)
    return "\n".join([*above, label_of(record), _details(record), *kernels])
