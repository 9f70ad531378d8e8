"""What follows from a step's structure is worked out once: long runs repeat a few structures."""

from collections.abc import Callable
from typing import Generic, TypeVar

from tracetui.store.cache import Cache
from tracetui.trace.records import Record, Step

Plan = TypeVar("Plan")
Records = tuple[Record, ...]


class Plans(Generic[Plan]):
    """Steps of one structure share their tuple of records, and so their plan."""

    def __init__(self, make: Callable[..., Plan], most: int = 8) -> None:
        self._make = make
        self._made: Cache[tuple[tuple[Records, ...], Plan]] = Cache(most)

    def of(self, *steps: Step) -> Plan:
        records = tuple(step.records for step in steps)
        key = tuple(map(id, records))  # the entry holds the records, so no id is reused
        return (self._made.get(key) or self._made.put(key, (records, self._make(*records))))[1]
