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
class Call:
    model: str
    module: str
    class_name: str
    parent: "Call | None"
    source: str | None = None
    is_wrapper: bool = False

    def chain(self) -> "list[Call]":
        """This call and those around it, innermost first."""
        calls = [self]
        while calls[-1].parent is not None:
            calls.append(calls[-1].parent)
        return calls


class Timeline(Generic[T]):
    def __init__(self) -> None:
        self._starts: list[int] = []
        self._values: list[T | None] = []
        self._aged = 0

    def note(self, start: int, value: T | None) -> None:
        """Nodes from this number on belong to `value`."""
        if self._starts and self._starts[-1] == start:
            self._values[-1] = value
            return
        self._starts.append(start)
        self._values.append(value)
        if len(self._starts) > MOST_POINTS:
            self.age()

    def note_once(self, start: int, value: T | None) -> None:
        if not self._starts or self._starts[-1] != start:
            self.note(start, value)

    def at(self, node: object) -> T | None:
        number = private.sequence_number(node)
        # Accumulators carry the largest number, and belong to no call.
        index = bisect_right(self._starts, number) - 1 if number < 2**63 else -1
        return self._values[index] if index >= 0 else None

    def age(self) -> None:
        """Forget the step before the last; a graph may outlive its own step."""
        del self._starts[: self._aged], self._values[: self._aged]
        self._aged = max(len(self._starts) - 1, 0)


@dataclass
class ThreadTimelines:
    calls: Timeline[Call]
    sources: Timeline[str]


class Timelines:
    """Each thread numbers its nodes by itself."""

    def __init__(self) -> None:
        self._threads: dict[int, ThreadTimelines] = {}

    def here(self) -> ThreadTimelines:
        thread = threading.get_ident()
        if thread not in self._threads:
            self._threads[thread] = ThreadTimelines(Timeline(), Timeline())
        return self._threads[thread]

    def age(self) -> None:
        for timelines in self._threads.values():
            timelines.calls.age()
            timelines.sources.age()
