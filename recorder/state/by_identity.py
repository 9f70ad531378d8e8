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
    def __init__(self) -> None:
        self._due: list[Callable[[], None]] | None = None  # None while the collector is idle

    def __call__(self, phase: str, _: object) -> None:
        due, self._due = self._due, [] if phase == "start" else None
        for action in due or ():
            action()

    def after(self, action: Callable[[], None]) -> None:
        if (due := self._due) is None:
            action()
        else:
            due.append(action)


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
        if _collection not in gc.callbacks:
            gc.callbacks.append(_collection)
        forget, after = partial(self._forget, id(key)), _collection.after
        self._entries[id(key)] = weakref.ref(key, lambda dead: after(partial(forget, dead))), value

    def _forget(self, number: int, dead: "weakref.ref[object]") -> None:
        if (entry := self._entries.get(number)) is not None and entry[0] is dead:
            del self._entries[number]
