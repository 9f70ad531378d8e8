"""The tree with a cursor in it: what is open, what is hidden, and where the cursor has been."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress

from tracetui.comparison.result import Status
from tracetui.report.comparison import Comparison
from tracetui.report.views.search import RowPlace

from . import goals
from .rows import NotDecodedError, RanksRow, RootRow, StepRangeRow, StepRow, TreeRow

_JUMPS_REMEMBERED = 100
_ALIKE = (Status.EQUAL, Status.WITHIN)


class Outline:
    """The tree's state, with no widget. A move that raises NotDecodedError changes nothing."""

    def __init__(self, comparison: Comparison) -> None:
        self.root = RootRow(comparison)
        self.only_differences = False
        self.visible: list[TreeRow] = list(self.root.children)
        self.index = 0
        self._opened_by_jumps: list[TreeRow] = []
        self._jumped_from: deque[RowPlace] = deque(maxlen=_JUMPS_REMEMBERED)

    @property
    def comparison(self) -> Comparison:
        return self.root.trees.comparison

    @property
    def cursor(self) -> TreeRow | None:
        """The row under the cursor, or None when there is no step at all."""
        return self.visible[self.index] if self.visible else None

    @property
    def place(self) -> RowPlace:
        return (self.cursor or self.root).place

    def move(self, index: int) -> None:
        self.index = max(0, min(index, len(self.visible) - 1))

    def toggle(self) -> None:
        if not (row := self.cursor) or not row.can_open:
            return
        if row.is_open:
            row.close()
        else:
            _open(row)
        self._put_cursor_on(row)

    def enter(self) -> None:
        """Open the row, or go to its first child."""
        if self.cursor and not self.cursor.is_open:
            self.toggle()
        elif any(row.parent is self.cursor for row in self.visible[self.index + 1 :][:1]):
            self.index += 1

    def leave(self) -> None:
        """Close the row, or go to its parent."""
        if self.cursor and self.cursor.is_open:
            self.toggle()
        elif self.cursor and self.cursor.parent and self.cursor.depth:
            self.index = self.visible.index(self.cursor.parent)

    def toggle_only_differences(self) -> bool:
        """Hide or show the equal rows. False, with no change, if no row would be left."""
        if all(row.status in _ALIKE for row in self.root.children):
            return False
        self.only_differences = not self.only_differences
        nearest = [*self.visible[self.index :], *reversed(self.visible[: self.index])]
        self._put_cursor_on(next(row for row in nearest if not self._hides(row)))
        return True

    def jump(self, goal: TreeRow | None, *, remember: bool = True) -> bool:
        """Open the way to `goal`, and close the steps that earlier jumps opened and this leaves."""
        if goal is None:
            return False
        if remember and goal is not self.cursor:
            self._jumped_from.append(self.place)
        lineage = goal.lineage()
        for row in self._opened_by_jumps:
            if row not in lineage:
                row.close()
        self._opened_by_jumps = [row for row in self._opened_by_jumps if row in lineage]
        closed = (row for row in lineage[:-1] if not row.is_open)
        self._opened_by_jumps += [row for row in closed if not row.place.path]
        self._put_cursor_on(goal)
        return True

    def jump_back(self) -> bool:
        if not self._jumped_from:
            return False
        goal = goals.at(self.root, self._jumped_from[-1])
        self._jumped_from.pop()
        return self.jump(goal, remember=False)

    def carry_over(self, comparison: Comparison) -> None:
        """Show a later comparison of the same runs, with the same rows open where they remain."""
        before, cursor = [row for row in self.visible if row.is_open], self.cursor
        by_jumps, self._opened_by_jumps = self._opened_by_jumps, []
        self.root = RootRow(comparison)
        for old in before:
            if (new := self._counterpart(old)) is None:
                continue
            if isinstance(old, StepRow) and isinstance(new, StepRow) and old.status is new.status:
                new.node = old.node
            with suppress(NotDecodedError):
                for row in reversed(new.lineage()):
                    _open(row)
                self._opened_by_jumps += [new] * (old in by_jumps)
        counterparts = map(self._counterpart, reversed(cursor.lineage() if cursor else []))
        self._put_cursor_on(next(filter(None, counterparts), next(iter(self.root.children), None)))

    def _counterpart(self, old: TreeRow) -> TreeRow | None:
        """The row of the same kind at the same place. A range may have grown."""
        row: TreeRow | None = self.root
        is_range = isinstance(old, StepRangeRow | RanksRow)
        with suppress(NotDecodedError):
            while row:
                is_deep_enough = row.depth >= old.depth or not is_range
                if type(row) is type(old) and row.place == old.place and is_deep_enough:
                    return row
                if isinstance(row, StepRow) and not old.place.path:
                    break
                row = next((child for child in row.children if child.holds(old.place)), None)
        return None

    def _hides(self, row: TreeRow) -> bool:
        return self.only_differences and row.status in _ALIKE

    def _put_cursor_on(self, goal: TreeRow | None) -> None:
        """List the visible rows again. The goal shows even if it is one of the hidden ones."""
        shown = goal.lineage() if goal else []

        def unfold(parent: TreeRow) -> Iterator[TreeRow]:
            for row in parent.children:
                if not self._hides(row) or row in shown:
                    yield row
                    if row.is_open:
                        yield from unfold(row)

        for row in shown[:-1]:
            row.is_open = True
        self.visible = list(unfold(self.root))
        self.index = self.visible.index(goal) if goal else 0


def _open(row: TreeRow) -> None:
    row.is_open = row.children is not None  # which raises first, if the step is not decoded
