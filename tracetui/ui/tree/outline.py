"""The tree with a cursor in it: what is open, what is hidden, and where the cursor has been."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress

from tracetui.comparison.result import Status
from tracetui.report.comparison import Comparison
from tracetui.report.views.search import RowPlace

from . import goals
from .decoded import Trees, UndecodedError
from .entries import Entry
from .run_rows import Ranks, Root, Step, Steps

_JUMPS_REMEMBERED = 100


class Outline:
    def __init__(self, comparison: Comparison) -> None:
        self.trees = Trees(comparison)
        self.root = Root(self.trees)
        self.only_differences = False
        self.visible: list[Entry] = list(self.root.children)
        self.index = 0
        self._opened_by_jumps: list[Entry] = []
        self._jumped_from: deque[RowPlace] = deque(maxlen=_JUMPS_REMEMBERED)

    @property
    def cursor(self) -> Entry | None:
        """None when there is no step at all."""
        return self.visible[self.index] if self.visible else None

    @property
    def place(self) -> RowPlace:
        return (self.cursor or self.root).place

    def move(self, index: int) -> None:
        self.index = max(0, min(index, len(self.visible) - 1))

    def toggle(self) -> None:
        if not (entry := self.cursor) or not entry.can_open:
            return
        if entry.is_open:
            entry.close()
        else:
            _open(entry)
        self._put_cursor_on(entry)

    def enter(self) -> None:
        """Open the row, or go to its first child."""
        if self.cursor and not self.cursor.is_open:
            self.toggle()
        elif any(
            row.parent is self.cursor for row in self.visible[self.index + 1 : self.index + 2]
        ):
            self.index += 1

    def leave(self) -> None:
        """Close the row, or go to its parent."""
        if self.cursor and self.cursor.is_open:
            self.toggle()
        elif self.cursor and self.cursor.parent and self.cursor.depth:
            self.index = self.visible.index(self.cursor.parent)

    def toggle_only_differences(self) -> bool:
        """False, with no change, if nothing would be left."""
        if all(entry.status is Status.EQUAL for entry in self.root.children):
            return False
        self.only_differences = not self.only_differences
        nearest = [*self.visible[self.index :], *reversed(self.visible[: self.index])]
        self._put_cursor_on(next(entry for entry in nearest if not self._hides(entry)))
        return True

    def jump(self, goal: Entry | None, *, remember: bool = True) -> bool:
        """Open the way to `goal`, and close the steps that earlier jumps opened and this leaves."""
        if goal is None:
            return False
        if remember and goal is not self.cursor:
            self._jumped_from.append(self.place)
        lineage = goal.lineage()
        for entry in self._opened_by_jumps:
            if entry not in lineage:
                entry.close()
        self._opened_by_jumps = [entry for entry in self._opened_by_jumps if entry in lineage]
        for entry in lineage[:-1]:
            if not entry.is_open and isinstance(entry, Step | Steps | Ranks):
                self._opened_by_jumps.append(entry)
            entry.is_open = True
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
        before, cursor = [entry for entry in self.visible if entry.is_open], self.cursor
        by_jumps = self._opened_by_jumps
        self.trees = Trees(comparison)
        self.root = Root(self.trees)
        self._opened_by_jumps = []
        for old in before:
            if (new := self._twin(old)) is None:
                continue
            if isinstance(old, Step) and isinstance(new, Step) and old.status is new.status:
                new.node = old.node
            with suppress(UndecodedError):
                for entry in reversed(new.lineage()):
                    _open(entry)
                self._opened_by_jumps += [new] * (old in by_jumps)
        twins = map(self._twin, reversed(cursor.lineage() if cursor else []))
        self._put_cursor_on(next(filter(None, twins), next(iter(self.root.children), None)))

    def _twin(self, old: Entry) -> Entry | None:
        """The row of the same kind at the same place. A range may have grown."""
        entry: Entry | None = self.root
        with suppress(UndecodedError):
            while entry:
                is_deep_enough = entry.depth >= old.depth or not isinstance(old, Steps | Ranks)
                if type(entry) is type(old) and entry.place == old.place and is_deep_enough:
                    return entry
                if isinstance(entry, Step) and not old.place.path:
                    break
                entry = next((child for child in entry.children if child.holds(old.place)), None)
        return None

    def _hides(self, entry: Entry) -> bool:
        return self.only_differences and entry.status is Status.EQUAL

    def _put_cursor_on(self, goal: Entry | None) -> None:
        """A jump may lead to a row that is hidden, which then shows."""
        shown = goal.lineage() if goal else []

        def unfold(parent: Entry) -> Iterator[Entry]:
            for entry in parent.children:
                if not self._hides(entry) or entry in shown:
                    yield entry
                    if entry.is_open:
                        yield from unfold(entry)

        for entry in shown[:-1]:
            entry.is_open = True
        self.visible = list(unfold(self.root))
        self.index = self.visible.index(goal) if goal else 0


def _open(entry: Entry) -> None:
    entry.is_open = entry.children is not None  # which raises first, if the step is not decoded
