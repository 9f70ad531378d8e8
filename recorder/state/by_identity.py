"""A weak table that finalizers can still read.

The collector clears the weak references to a cycle before it runs that cycle's finalizers, in
which modules have their final state read. So an entry lasts until its collection has ended.
"""

import gc
import weakref
from collections.abc import Callable
from functools import partial
from typing import Generic, TypeVar

V = TypeVar("V")


class _Collection:
    """Follows the collector with built-in callbacks alone.

    A signal that arrives during a collection is handled in the next Python code to run. If that is
    a callback of the collector, what the handler raises is lost, Ctrl+C included.
    """

    def __init__(self) -> None:
        self._phases: dict[str, dict[str, int]] = {}  # the current one is the last
        self._due: list[Callable[[], None]] = []

    def follow(self) -> None:
        if self._phases.pop not in gc.callbacks:
            gc.callbacks.extend([self._phases.pop, self._phases.__setitem__])

    def after(self, action: Callable[[], None]) -> None:
        if list(self._phases)[-1:] != ["start"]:
            action()
            return
        self._due.append(action)
        if self._end not in gc.callbacks:
            gc.callbacks.append(self._end)

    def _end(self, *_: object) -> None:
        gc.callbacks.remove(self._end)
        due, self._due = self._due, []
        for action in due:
            action()


_collection = _Collection()


class ByIdentity(Generic[V]):
    """Values by object, which need not be hashable and is not kept alive."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[object], V]] = {}

    def __bool__(self) -> bool:
        return bool(self._entries)

    def __contains__(self, key: object) -> bool:
        return id(key) in self._entries

    def __getitem__(self, key: object) -> V:
        return self._entries[id(key)][1]

    def get(self, key: object) -> V | None:
        entry = self._entries.get(id(key))
        return None if entry is None else entry[1]

    def __setitem__(self, key: object, value: V) -> None:
        _collection.follow()
        forget, after = partial(self._forget, id(key)), _collection.after
        self._entries[id(key)] = weakref.ref(key, lambda dead: after(partial(forget, dead))), value

    def _forget(self, number: int, dead: "weakref.ref[object]") -> None:
        if (entry := self._entries.get(number)) is not None and entry[0] is dead:
            del self._entries[number]
