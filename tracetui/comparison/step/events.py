"""One run's step as linked objects: each record with its values, and each value's writer."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from tracetui.store.cache import Cache
from tracetui.store.reading.reader import RankTrace
from tracetui.trace.metadata import Ending, EndKind, Header
from tracetui.trace.records import STATE_KINDS, Kind, Phase, Record, Role, Slot, Step, decides
from tracetui.trace.vocabulary import StateType, find_added, state_type

Plan = TypeVar("Plan")
Records = tuple[Record, ...]
_TENSOR_ROLES = (Role.TENSOR, Role.HELD)


class StepSource(Protocol):
    """One rank of a run: its trace, or the steps that a running recorder holds in memory."""

    @property
    def header(self) -> Header: ...

    @property
    def ending(self) -> Ending | None: ...

    def get(self, step: int, /) -> Step | None: ...


def broke_off(source: StepSource) -> bool:
    return source.ending is None or source.ending.kind in (EndKind.EXCEPTION, EndKind.SIGNAL)


@dataclass(slots=True, eq=False)
class Value:
    """A slot with the digest that it had in this step, and its links followed."""

    slot: Slot
    digest: int
    is_output: bool
    event: Event
    writer: Value | None = None
    seen: Value | None = None
    stats: list[float] | None = None
    sketch: NDArray[np.float64] | None = None  # as stored

    @property
    def is_tensor(self) -> bool:
        return self.slot.role in _TENSOR_ROLES

    @property
    def decides(self) -> bool:
        return decides(self.event.record, self.slot, is_output=self.is_output)

    @property
    def state_type(self) -> StateType | None:
        return state_type(self.event.record, self.slot)

    def differs_from(self, other: Value) -> bool:
        mine, theirs = self.slot, other.slot
        if Role.UNREAD in (mine.role, theirs.role):
            return False
        same_type = (mine.dtype, mine.shape) == (theirs.dtype, theirs.shape)
        return self.digest != other.digest or not same_type or mine.text != theirs.text


@dataclass(slots=True, eq=False)
class Event:
    """A record with its values in this step."""

    record: Record
    source: StepSource
    values: Sequence[Value] = ()

    @property
    def trace(self) -> RankTrace | None:
        """None for a step that is not from a file."""
        return self.source if isinstance(self.source, RankTrace) else None

    def added(self, name: str) -> Value | None:
        """The recorder's own value of this name, and never a user's argument that shares it."""
        return None if (at := find_added(self.record, name)) is None else self.values[at]

    @property
    def is_view(self) -> bool:
        """An op that hands on its input's memory without reading it."""
        tensors = [value for value in self.values if value.slot.role is not Role.VALUE]
        return (
            self.record.kind is Kind.OP
            and all(value.slot.role is Role.UNREAD for value in tensors)
            and any(not value.is_output for value in tensors)
            and "empty" not in self.record.name
            and "resize" not in self.record.name
            and self.record.name.startswith("aten.")
        )


def events_of(
    source: StepSource, step: Step, wanted: Callable[[Record], bool] | None = None
) -> list[Event]:
    # Most tensors are seen several times, and one object for each digest saves much memory.
    distinct, places = np.unique(step.digests, return_inverse=True)
    digests = distinct.astype(object)[places].tolist()
    events: list[Event] = []
    values: list[Value | None] = []
    for record in step.records:
        if wanted is not None and not wanted(record):
            values += [None] * (len(record.inputs) + len(record.outputs))
            continue
        event = Event(record, source)
        events.append(event)
        start = len(values)
        for is_output, slots in (False, record.inputs), (True, record.outputs):
            for slot in slots:
                writer = values[-slot.writer] if slot.writer else None
                seen = values[-slot.seen] if slot.seen else None
                values.append(Value(slot, digests[len(values)], is_output, event, writer, seen))
        event.values = tuple(filter(None, values[start:]))
    for found, row in zip(values, () if step.stats is None else step.stats.tolist(), strict=False):
        if found is not None and not math.isnan(row[-1]):
            found.stats = row
    if (sketches := step.sketches) is not None:
        for found, number in zip(values, sketches.numbers.tolist(), strict=True):
            if found is not None and number:
                found.sketch = sketches.table[number - 1]
    return events


def is_starting_state(record: Record) -> bool:
    return record.kind in STATE_KINDS and record.phase is Phase.INIT


def is_end_state(record: Record) -> bool:
    return record.kind in STATE_KINDS and record.phase is not Phase.INIT


def as_starting_state(source: StepSource, step: Step) -> list[Event]:
    """The state that a step ended with, which the next one starts from."""
    latest = {}
    for event in events_of(source, step, is_end_state):
        record = event.record = event.record._replace(phase=Phase.INIT)
        latest[record.kind, record.model, record.module, record.name] = event
    return list(latest.values())


class Plans(Generic[Plan]):
    """Caches what follows from a step's structure. Steps of one structure share their records."""

    def __init__(self, make: Callable[..., Plan], most: int = 8) -> None:
        self._make = make
        self._made: Cache[tuple[tuple[Records, ...], Plan]] = Cache(most)

    def of(self, *steps: Step) -> Plan:
        records = tuple(step.records for step in steps)
        key = tuple(map(id, records))  # the entry holds the records, so no id is reused
        return (self._made.get(key) or self._made.put(key, (records, self._make(*records))))[1]
