"""Which module call and source line made each autograd node.

Nodes are numbered as they are made, so a timeline of those numbers attributes the backward pass
with no change to the graph.
"""

import threading
from bisect import bisect_right
from dataclasses import dataclass
from typing import Generic, TypeVar

from ..torch_compat import eager as private

MOST_POINTS = 400_000

T = TypeVar("T")


@dataclass(slots=True, eq=False)
class ModuleCall:
    """One call of a module, and the call that it was made from."""

    model: str
    module: str
    class_name: str
    parent: "ModuleCall | None"
    source: str | None = None
    is_wrapper: bool = False

    def chain(self) -> "list[ModuleCall]":
        """This call and those around it, innermost first."""
        calls = [self]
        while calls[-1].parent is not None:
            calls.append(calls[-1].parent)
        return calls


class NodeTimeline(Generic[T]):
    """A value for each range of node numbers."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._values: list[T | None] = []
        self._old = 0

    def note(self, start: int, value: T | None) -> None:
        """Nodes from this number on belong to `value`."""
        if self._starts and self._starts[-1] == start:
            self._values[-1] = value
            return
        self._starts.append(start)
        self._values.append(value)
        if len(self._starts) > MOST_POINTS:
            self.forget_old_step()

    def note_once(self, start: int, value: T | None) -> None:
        if not self._starts or self._starts[-1] != start:
            self.note(start, value)

    def at(self, node: object) -> T | None:
        number = private.sequence_number(node)
        # Accumulators carry the largest number, and belong to no call.
        index = bisect_right(self._starts, number) - 1 if number < 2**63 else -1
        return self._values[index] if index >= 0 else None

    def forget_old_step(self) -> None:
        """Forget the step before the last; a graph may outlive its own step."""
        del self._starts[: self._old], self._values[: self._old]
        self._old = max(len(self._starts) - 1, 0)


@dataclass
class ThreadTimelines:
    calls: NodeTimeline[ModuleCall]
    sources: NodeTimeline[str]


class Timelines:
    """The timelines of every thread, as each numbers its nodes by itself."""

    def __init__(self) -> None:
        self._threads: dict[int, ThreadTimelines] = {}

    def here(self) -> ThreadTimelines:
        thread = threading.get_ident()
        if thread not in self._threads:
            self._threads[thread] = ThreadTimelines(NodeTimeline(), NodeTimeline())
        return self._threads[thread]

    def forget_old_step(self) -> None:
        for timelines in self._threads.values():
            timelines.calls.forget_old_step()
            timelines.sources.forget_old_step()
