"""The rows above the inside of a step (ranks, ranges of steps, steps), and the decoded steps."""

import threading
from collections.abc import Collection, Iterator, Sequence

from tracetui.comparison.result import RankRole, Status, Stretch
from tracetui.report.comparison import Comparison
from tracetui.report.summary import Node, RankRow
from tracetui.report.views.search import RowPlace
from tracetui.report.words import count
from tracetui.trace.groups import spell_ranks

from ..widgets.glyphs import STATUS_STYLES
from .rows import TreeRow, rows_under

_CACHED_STEPS = 2
_FAN_OUT = 100
_STATUS_OF_ROLE = {
    RankRole.ORIGIN: Status.ORIGIN,
    RankRole.RECEIVED: Status.RECEIVED,
    RankRole.EQUAL: Status.EQUAL,
    RankRole.LAGGING: Status.NOTE,
    RankRole.MISSING: Status.UNREADABLE,
}


class NotDecodedError(Exception):
    """A move needs a step that is not decoded yet. It has changed nothing, and can be retried."""

    def __init__(self, step: int, rank: int) -> None:
        self.step, self.rank = step, rank


class TreeCache:
    """The last few decoded steps. The UI's thread only calls `get`; other threads `decode`."""

    def __init__(self, comparison: Comparison) -> None:
        self.comparison = comparison
        self._cached: dict[tuple[int, int], Node] = {}
        self._decoding = threading.Lock()

    def get(self, step: int, rank: int) -> Node:
        if (node := self._cached.get((step, rank))) is None:
            raise NotDecodedError(step, rank)
        return node

    def decode(self, step: int, rank: int) -> Node:
        with self._decoding:
            node = self._cached.get((step, rank)) or self.comparison.tree(step, rank)
            others = [item for item in self._cached.items() if item[0] != (step, rank)]
            self._cached = dict([*others, ((step, rank), node)][-_CACHED_STEPS:])
            return node


class RootRow(TreeRow):
    """The hidden parent of the steps or, in a distributed run, of the ranks grouped by finding."""

    def __init__(self, trees: TreeCache) -> None:
        super().__init__(None, "", Status.EQUAL, RowPlace(trees.comparison.ranks[0], 0))
        self._trees = trees

    def holds(self, place: RowPlace) -> bool:
        return True

    def _make_children(self) -> Iterator[TreeRow]:
        trees, comparison = self._trees, self._trees.comparison
        found = comparison.summary.ranks
        if len(comparison.ranks) == 1:
            yield from _steps_of(self, trees)
            return
        for row in found:
            yield RanksRow(self, row.ranks, _STATUS_OF_ROLE.get(row.role, Status.NOTE), trees, row)
        others: dict[Status, list[int]] = {}
        for rank in sorted(set(comparison.ranks).difference(*(row.ranks for row in found))):
            statuses = {stretch.status for stretch in comparison.stretches(rank)}
            others.setdefault(_most_severe(statuses), []).append(rank)
        for status in filter(others.__contains__, STATUS_STYLES):
            yield RanksRow(self, others[status], status, trees, None)


class RanksRow(TreeRow):
    """One rank, which opens into its steps, or several with the same finding."""

    def __init__(
        self,
        parent: TreeRow,
        ranks: Sequence[int],
        status: Status,
        trees: TreeCache,
        finding: RankRow | None,
    ) -> None:
        label = f"rank{'s' * (len(ranks) > 1)} {spell_ranks(ranks)}"
        super().__init__(parent, label, status, RowPlace(ranks[0], 0))
        self.ranks = ranks
        self.finding = finding
        self.can_open = len(ranks) > 1 or ranks[0] in trees.comparison.ranks
        word = finding.role.value if finding else STATUS_STYLES[status].word
        self.remark = f"{len(ranks):,} ranks, {word}" if len(ranks) > 1 else word
        self._trees = trees

    def holds(self, place: RowPlace) -> bool:
        return place.rank in self.ranks

    def _make_children(self) -> Iterator[TreeRow]:
        if len(self.ranks) > 1:
            return (
                RanksRow(self, [rank], self.status, self._trees, self.finding)
                for rank in self.ranks
            )
        return _steps_of(self, self._trees) if self.can_open else iter(())


class StepRangeRow(TreeRow):
    """A range of steps, which opens into at most 100 smaller ranges or steps."""

    def __init__(self, parent: TreeRow, stretches: Sequence[Stretch], trees: TreeCache) -> None:
        self.start, self.stop = stretches[0].start, stretches[-1].stop
        statuses = {stretch.status for stretch in stretches}
        place = RowPlace(parent.place.rank, self.start)
        label = f"steps {self.start} to {self.stop - 1}"
        super().__init__(parent, label, _most_severe(statuses), place)
        words = (style.word for status, style in STATUS_STYLES.items() if status in statuses)
        self.remark = f"{count(self.stop - self.start, 'step')}, {', '.join(words)}"
        self._stretches, self._trees = stretches, trees

    def holds(self, place: RowPlace) -> bool:
        return self.start <= place.step < self.stop

    def _make_children(self) -> Iterator[TreeRow]:
        if len(self._stretches) > 1:
            return _ranges(self, self._stretches, self._trees)
        size = _part_size(self.stop - self.start)
        parts = [
            Stretch(max(start, self.start), min(start + size, self.stop), self.status)
            for start in range(self.start - self.start % size, self.stop, size)
        ]
        return (_range(self, [part], self._trees) for part in parts)


class StepRow(TreeRow):
    def __init__(self, parent: TreeRow, number: int, status: Status, trees: TreeCache) -> None:
        super().__init__(parent, f"step {number}", status, RowPlace(parent.place.rank, number))
        self.node: Node | None = None
        self._trees = trees
        if status not in (Status.ORIGIN, Status.EQUAL, Status.RECORDED):
            self.remark = STATUS_STYLES[status].word

    def close(self) -> None:
        """Also frees the decoded step, so that memory stays flat over a long walk."""
        self.is_open = False
        self.node = self._children = None

    def holds(self, place: RowPlace) -> bool:
        return place.step == self.place.step

    def _make_children(self) -> Iterator[TreeRow]:
        self.node = self.node or self._trees.get(self.place.step, self.place.rank)
        if self.node.status is Status.UNREADABLE:
            self.status, self.remark = self.node.status, STATUS_STYLES[self.node.status].word
        return rows_under(self, self.node)


def _steps_of(parent: TreeRow, trees: TreeCache) -> Iterator[TreeRow]:
    return _ranges(parent, trees.comparison.stretches(parent.place.rank), trees)


def _ranges(parent: TreeRow, stretches: Sequence[Stretch], trees: TreeCache) -> Iterator[TreeRow]:
    size = _part_size(len(stretches))
    starts = range(0, len(stretches), size)
    return (_range(parent, stretches[at : at + size], trees) for at in starts)


def _range(parent: TreeRow, stretches: Sequence[Stretch], trees: TreeCache) -> TreeRow:
    first = stretches[0]
    if stretches[-1].stop - first.start == 1:
        return StepRow(parent, first.start, first.status, trees)
    return StepRangeRow(parent, stretches, trees)


def _part_size(items: int) -> int:
    size = 1
    while items > size * _FAN_OUT:
        size *= _FAN_OUT
    return size


def _most_severe(statuses: Collection[Status]) -> Status:
    return next((status for status in STATUS_STYLES if status in statuses), Status.EQUAL)
