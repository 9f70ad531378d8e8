"""The rows above the inside of a step: ranks, ranges of steps, and steps."""

from collections.abc import Collection, Iterator, Sequence

from tracetui.comparison.result import RankRole, Status, Stretch
from tracetui.report.summary import Node, RankRow
from tracetui.report.views.search import RowPlace
from tracetui.report.words import count
from tracetui.trace.groups import spell_ranks

from ..glyphs import LOOKS
from .decoded import Trees
from .entries import Entry
from .step_rows import rows_under

_FAN_OUT = 100
_STATUS_OF_ROLE = {
    RankRole.ORIGIN: Status.ORIGIN,
    RankRole.RECEIVED: Status.RECEIVED,
    RankRole.EQUAL: Status.EQUAL,
    RankRole.LAGGING: Status.NOTE,
    RankRole.MISSING: Status.UNREADABLE,
}


class Root(Entry):
    """Unseen. Under it are the steps or, in a distributed run, the ranks by their finding."""

    def __init__(self, trees: Trees) -> None:
        super().__init__(None, "", Status.EQUAL, RowPlace(trees.comparison.ranks[0], 0))
        self._trees = trees

    def holds(self, place: RowPlace) -> bool:
        return True

    def _make_children(self) -> Iterator[Entry]:
        trees, comparison = self._trees, self._trees.comparison
        found = comparison.summary.ranks
        if len(comparison.ranks) == 1:
            yield from _steps_of(self, trees)
            return
        for row in found:
            yield Ranks(self, row.ranks, _STATUS_OF_ROLE.get(row.role, Status.NOTE), trees, row)
        others: dict[Status, list[int]] = {}
        for rank in sorted(set(comparison.ranks).difference(*(row.ranks for row in found))):
            statuses = {stretch.status for stretch in comparison.stretches(rank)}
            others.setdefault(_gravest(statuses), []).append(rank)
        for status in filter(others.__contains__, LOOKS):
            yield Ranks(self, others[status], status, trees, None)


class Ranks(Entry):
    """One rank, which opens into its steps, or several with the same finding."""

    def __init__(
        self, parent: Entry, ranks: Sequence[int], status: Status, trees: Trees, row: RankRow | None
    ) -> None:
        label = f"rank{'s' * (len(ranks) > 1)} {spell_ranks(ranks)}"
        super().__init__(parent, label, status, RowPlace(ranks[0], 0))
        self.ranks = ranks
        self.row = row
        self._trees = trees

    @property
    def can_open(self) -> bool:
        return len(self.ranks) > 1 or self.ranks[0] in self._trees.comparison.ranks

    @property
    def remark(self) -> str:
        word = self.row.role.value if self.row else LOOKS[self.status].word
        return f"{len(self.ranks):,} ranks, {word}" if len(self.ranks) > 1 else word

    def holds(self, place: RowPlace) -> bool:
        return place.rank in self.ranks

    def _make_children(self) -> Iterator[Entry]:
        if len(self.ranks) > 1:
            return (Ranks(self, [rank], self.status, self._trees, self.row) for rank in self.ranks)
        return _steps_of(self, self._trees) if self.can_open else iter(())


class Steps(Entry):
    def __init__(self, parent: Entry, stretches: Sequence[Stretch], trees: Trees) -> None:
        self.start, self.stop = stretches[0].start, stretches[-1].stop
        self.statuses = {stretch.status for stretch in stretches}
        label, place = (
            f"steps {self.start} to {self.stop - 1}",
            RowPlace(parent.place.rank, self.start),
        )
        super().__init__(parent, label, _gravest(self.statuses), place)
        self._stretches = stretches
        self._trees = trees

    @property
    def remark(self) -> str:
        words = ", ".join(LOOKS[status].word for status in LOOKS if status in self.statuses)
        return f"{count(self.stop - self.start, 'step')}, {words}"

    def holds(self, place: RowPlace) -> bool:
        return self.start <= place.step < self.stop

    def _make_children(self) -> Iterator[Entry]:
        if len(self._stretches) > 1:
            return _ranges(self, self._stretches, self._trees)
        size = _part_size(self.stop - self.start)
        parts = [
            Stretch(max(start, self.start), min(start + size, self.stop), self.status)
            for start in range(self.start - self.start % size, self.stop, size)
        ]
        return (_range(self, [part], self._trees) for part in parts)


class Step(Entry):
    def __init__(self, parent: Entry, number: int, status: Status, trees: Trees) -> None:
        super().__init__(parent, f"step {number}", status, RowPlace(parent.place.rank, number))
        self.node: Node | None = None
        self._trees = trees

    @property
    def remark(self) -> str:
        is_plain = self.status in (Status.ORIGIN, Status.EQUAL, Status.RECORDED)
        return "" if is_plain else LOOKS[self.status].word

    def close(self) -> None:
        """Let go of the decoded step, so that memory stays flat over a long walk."""
        self.is_open = False
        self.node = self._children = None

    def holds(self, place: RowPlace) -> bool:
        return place.step == self.place.step

    def is_at(self, place: RowPlace) -> bool:
        return place == self.place

    def _make_children(self) -> Iterator[Entry]:
        self.node = self.node or self._trees.get(self.place.step, self.place.rank)
        if self.node.status is Status.UNREADABLE:
            self.status = Status.UNREADABLE
        return rows_under(self, self.node)


def _steps_of(parent: Entry, trees: Trees) -> Iterator[Entry]:
    return _ranges(parent, trees.comparison.stretches(parent.place.rank), trees)


def _ranges(parent: Entry, stretches: Sequence[Stretch], trees: Trees) -> Iterator[Entry]:
    size = _part_size(len(stretches))
    starts = range(0, len(stretches), size)
    return (_range(parent, stretches[at : at + size], trees) for at in starts)


def _range(parent: Entry, stretches: Sequence[Stretch], trees: Trees) -> Entry:
    first = stretches[0]
    if stretches[-1].stop - first.start == 1:
        return Step(parent, first.start, first.status, trees)
    return Steps(parent, stretches, trees)


def _part_size(items: int) -> int:
    size = 1
    while items > size * _FAN_OUT:
        size *= _FAN_OUT
    return size


def _gravest(statuses: Collection[Status]) -> Status:
    return next((status for status in LOOKS if status in statuses), Status.EQUAL)
