"""Where each jump leads. These change nothing, and raise NotDecodedError for a step they need."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from operator import attrgetter

from tracetui.comparison.result import Status
from tracetui.report.step_tree import LayerNode
from tracetui.report.views.search import RowPlace

from .rows import NodeRow, StepRow, TreeRow

_RowTest = Callable[[TreeRow], bool]
_holds_origin: _RowTest = attrgetter("holds_origin")
_holds_divergence: _RowTest = attrgetter("holds_divergence")


def at(root: TreeRow, place: RowPlace) -> TreeRow | None:
    """The row at a place, if there is one."""

    def is_it(row: TreeRow) -> bool:  # a group has the place of its first row
        return isinstance(row, StepRow | NodeRow) and row.place == place

    return _first(root.children, lambda row: row.holds(place), is_it)


def landing(step: TreeRow | None) -> TreeRow | None:
    """Where a jump to a step ends: its origin, or else its first divergence, or else its row."""
    if step is None or not step.holds_divergence:
        return step
    for holds in (_holds_origin, _holds_received, _holds_divergence):
        if leaf := _first(step.children, holds, _is_deepest(holds)):
            return leaf
    return step


def layer(step: TreeRow | None, module: str) -> TreeRow | None:
    """A module's row in a step: the first that differs, if any does."""

    def is_it(row: TreeRow) -> bool:
        return isinstance(row.node, LayerNode) and f"{row.node.module}.".startswith(f"{module}.")

    for holds in (_holds_divergence, lambda row: True):
        if step and (found := _first(step.children, holds, is_it)):
            return found
    return landing(step)


def divergence(start: TreeRow | None, forward: bool) -> TreeRow | None:
    """The nearest innermost row that differs, after or before `start`."""
    op = start.parent if start and start.is_kernel else None
    if op and op.holds_divergence and not forward:
        return op
    return _next(start, _holds_divergence, _is_deepest(_holds_divergence), forward)


def differing_step(start: TreeRow | None, forward: bool) -> TreeRow | None:
    """The row of the nearest step that differs, after or before `start`."""
    start = step_of(start) or start
    return _next(start, _holds_divergence, lambda row: isinstance(row, StepRow), forward)


def step_of(row: TreeRow | None) -> StepRow | None:
    return row if row is None or isinstance(row, StepRow) else step_of(row.parent)


def _neighbours(row: TreeRow, forward: bool) -> Iterator[TreeRow]:
    """The siblings on one side of a row, nearest first, then those of each ancestor."""
    while row.parent:
        siblings = row.parent.children
        at = siblings.index(row)
        yield from siblings[at + 1 :] if forward else reversed(siblings[:at])
        row = row.parent


def _first(
    rows: Iterable[TreeRow], holds: _RowTest, is_goal: _RowTest, forward: bool = True
) -> TreeRow | None:
    """The nearest goal among or under some rows, looking only into those that hold one."""
    for row in filter(holds, rows):
        if is_goal(row):
            return row
        inside = row.children if forward else reversed(row.children)
        if goal := _first(inside, holds, is_goal, forward):
            return goal
    return None


def _next(
    start: TreeRow | None, holds: _RowTest, is_goal: _RowTest, forward: bool
) -> TreeRow | None:
    if start is None:
        return None
    inside = start.children if forward and holds(start) and not is_goal(start) else []
    return _first(chain(inside, _neighbours(start, forward)), holds, is_goal, forward)


def _holds_received(row: TreeRow) -> bool:
    return row.status is Status.RECEIVED and not row.is_kernel


def _is_deepest(holds: _RowTest) -> _RowTest:
    return lambda row: not any(map(holds, row.children))
