"""A least-recently-used cache that is bounded by the total weight of its entries."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

Value = TypeVar("Value")


class Cache(Generic[Value]):
    """A thread-safe cache. It keeps its newest entry whatever that weighs."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._weight = 0
        self._entries: OrderedDict[Hashable, tuple[Value, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Value | None:
        with self._lock:
            if (entry := self._entries.get(key)) is None:
                return None
            self._entries.move_to_end(key)
            return entry[0]

    def put(self, key: Hashable, value: Value, weight: int = 1) -> Value:
        with self._lock:
            _, replaced = self._entries.pop(key, (value, 0))
            self._entries[key] = value, weight
            self._weight += weight - replaced
            while self._weight > self._capacity and len(self._entries) > 1:
                _, (_, evicted) = self._entries.popitem(last=False)
                self._weight -= evicted
        return value
