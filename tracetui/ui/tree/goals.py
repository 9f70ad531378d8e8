"""Where each jump leads. These change nothing, and raise UndecodedError for a step they need."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from tracetui.comparison.result import Status
from tracetui.report.views.search import RowPlace
from tracetui.report.views.tree import LayerNode

from .entries import Entry
from .run_rows import Step
from .step_rows import Part

Test = Callable[[Entry], bool]


def at(root: Entry, place: RowPlace) -> Entry | None:
    return _first(root.children, lambda e: e.holds(place), lambda e: e.is_at(place), True)


def landing(step: Entry | None) -> Entry | None:
    """A step's origin or, if it has none, its first divergence or its own row."""
    if step is None or not step.holds_divergence:
        return step
    for holds in (_holds_origin, _holds_receipt, _holds_divergence):
        if leaf := _first(step.children, holds, _is_deepest(holds), forward=True):
            return leaf
    return step


def layer(step: Entry | None, module: str) -> Entry | None:
    """A module's row in a step: the first that differs, if any does."""

    def is_it(entry: Entry) -> bool:
        node = entry.node if isinstance(entry, Part) else None
        return isinstance(node, LayerNode) and f"{node.module}.".startswith(f"{module}.")

    for holds in (_holds_divergence, lambda entry: True):
        if step and (found := _first(step.children, holds, is_it, forward=True)):
            return found
    return landing(step)


def divergence(start: Entry | None, forward: bool) -> Entry | None:
    op = start.parent if start and start.is_kernel else None
    if op and op.holds_divergence and not forward:
        return op
    return _next(start, _holds_divergence, _is_deepest(_holds_divergence), forward)


def differing_step(start: Entry | None, forward: bool) -> Entry | None:
    """The step's own row."""
    return _next(step_of(start) or start, _holds_divergence, _is_step, forward)


def step_of(entry: Entry | None) -> Step | None:
    return next((e for e in entry.lineage() if isinstance(e, Step)), None) if entry else None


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


def _is_step(entry: Entry) -> bool:
    return isinstance(entry, Step)


def _holds_origin(entry: Entry) -> bool:
    return entry.holds_origin


def _holds_receipt(entry: Entry) -> bool:
    return entry.status is Status.RECEIVED and not entry.is_kernel


def _holds_divergence(entry: Entry) -> bool:
    return entry.holds_divergence


def _is_deepest(holds: Test) -> Test:
    return lambda entry: not any(map(holds, entry.children))
