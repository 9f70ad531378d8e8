"""One rank's tree with a cursor in it: what is open, and where each jump leads."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from tracetui.diff.comparison import Comparison

from .entries import Entry, Step, Steps

Test = Callable[[Entry], bool]


class Outline:
    def __init__(self, comparison: Comparison, rank: int) -> None:
        self.rank = rank
        self.root = Steps(None, comparison.stretches(rank), comparison, rank)
        self.visible = list(_unfold(self.root))
        self.index = 0
        self._opened_by_jumps: list[Entry] = []
        if len(self.visible) == 1:
            self.toggle()

    @property
    def cursor(self) -> Entry | None:
        """None when there is no step at all."""
        return self.visible[self.index] if self.visible else None

    @property
    def step(self) -> int:
        """The step that the cursor is in, or the first of its range."""
        for entry in reversed(self.cursor.lineage() if self.cursor else []):
            if isinstance(entry, Step | Steps):
                return entry.number if isinstance(entry, Step) else entry.start
        return 0

    def move(self, index: int) -> None:
        self.index = max(0, min(index, len(self.visible) - 1))

    def toggle(self) -> None:
        if not (entry := self.cursor) or not entry.can_open:
            return
        if entry.is_open:
            entry.close()
        else:
            entry.is_open = True
        self._put_cursor_on(entry)

    def enter(self) -> None:
        """Open the row, or go to its first child."""
        if self.cursor and not self.cursor.is_open:
            self.toggle()
        elif self.cursor and self.cursor.children:
            self.index += 1

    def leave(self) -> None:
        """Close the row, or go to its parent."""
        if self.cursor and self.cursor.is_open:
            self.toggle()
        elif self.cursor and self.cursor.parent and self.cursor.depth:
            self.index = self.visible.index(self.cursor.parent)

    def go_to_step(self, number: int) -> bool:
        """Land on the step's origin or, if it has none, on its first divergence or its own row."""

        def holds(entry: Entry) -> bool:
            if isinstance(entry, Steps):
                return entry.start <= number < entry.stop
            return isinstance(entry, Step) and entry.number == number

        return self._jump(_landing(_first(self.root.children, holds, _is_step, forward=True)))

    def go_to_divergence(self, *, forward: bool) -> bool:
        op = self.cursor.parent if self.cursor and self.cursor.is_kernel else None
        if op and op.holds_divergence and not forward:
            return self._jump(op)
        is_leaf = _is_deepest(_holds_divergence)
        return self._jump(_next(self.cursor, _holds_divergence, is_leaf, forward))

    def go_to_differing_step(self, *, forward: bool) -> bool:
        lineage = self.cursor.lineage() if self.cursor else []
        start = next(filter(_is_step, lineage), self.cursor)
        return self._jump(_landing(_next(start, _holds_divergence, _is_step, forward)))

    def _jump(self, goal: Entry | None) -> bool:
        """Open the way to `goal`, and close the steps that earlier jumps opened and this leaves."""
        if goal is None:
            return False
        lineage = goal.lineage()
        for entry in self._opened_by_jumps:
            if entry not in lineage:
                entry.close()
        self._opened_by_jumps = [entry for entry in self._opened_by_jumps if entry in lineage]
        for entry in lineage[:-1]:
            if not entry.is_open and isinstance(entry, Step | Steps):
                self._opened_by_jumps.append(entry)
            entry.is_open = True
        self._put_cursor_on(goal)
        return True

    def _put_cursor_on(self, entry: Entry) -> None:
        self.visible = list(_unfold(self.root))
        self.index = self.visible.index(entry)


def _unfold(parent: Entry) -> Iterator[Entry]:
    for entry in parent.children:
        yield entry
        if entry.is_open:
            yield from _unfold(entry)


def _beside(entry: Entry, forward: bool) -> Iterator[Entry]:
    """The siblings on one side of a row, nearest first, then those of each ancestor."""
    while entry.parent:
        siblings = entry.parent.children
        at = siblings.index(entry)
        yield from siblings[at + 1 :] if forward else reversed(siblings[:at])
        entry = entry.parent


def _first(entries: Iterable[Entry], holds: Test, is_goal: Test, forward: bool) -> Entry | None:
    """The nearest goal among or under some rows, looking only into those that hold one."""
    for entry in filter(holds, entries):
        if is_goal(entry):
            return entry
        inside = entry.children if forward else reversed(entry.children)
        if goal := _first(inside, holds, is_goal, forward):
            return goal
    return None


def _next(start: Entry | None, holds: Test, is_goal: Test, forward: bool) -> Entry | None:
    if start is None:
        return None
    inside = start.children if forward and holds(start) and not is_goal(start) else []
    return _first(chain(inside, _beside(start, forward)), holds, is_goal, forward)


def _landing(step: Entry | None) -> Entry | None:
    if step is None or not step.holds_divergence:
        return step
    for holds in (_holds_origin, _holds_divergence):
        if leaf := _first(step.children, holds, _is_deepest(holds), forward=True):
            return leaf
    return step


def _is_step(entry: Entry) -> bool:
    return isinstance(entry, Step)


def _holds_origin(entry: Entry) -> bool:
    return entry.holds_origin


def _holds_divergence(entry: Entry) -> bool:
    return entry.holds_divergence


def _is_deepest(holds: Test) -> Test:
    return lambda entry: not any(map(holds, entry.children))
