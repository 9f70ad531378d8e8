"""One run's step as linked objects: each record with its values, and each value's writer."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from tracetui.store.cache import Cache
from tracetui.store.reading.reader import RankTrace
from tracetui.trace.metadata import Ending, EndKind, Header
from tracetui.trace.records import (
    STATE_KINDS,
    Kind,
    Level,
    Phase,
    Record,
    Role,
    Slot,
    Step,
    decides,
)
from tracetui.trace.vocabulary import RecordName, StateType, find_added, state_type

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
    events = with_last_state(events_of(source, step, is_end_state))
    for event in events:
        event.record = event.record._replace(phase=Phase.INIT)
    return events


def with_last_state(events: list[Event]) -> list[Event]:
    """Without what a step read of its state between the updates of two optimizers."""
    states = ((event.record, event) for event in events if is_end_state(event.record))
    latest = set({(r.kind, r.model, r.module, r.name): event for r, event in states}.values())
    return [event for event in events if event in latest or not is_end_state(event.record)]


class Plans(Generic[Plan]):
    """Caches what follows from a step's structure. Steps of one structure share their records."""

    def __init__(self, make: Callable[..., Plan], most: int = 8) -> None:
        self._make = make
        self._made: Cache[tuple[tuple[Records, ...], Plan]] = Cache(most)

    def of(self, *steps: Step) -> Plan:
        records = tuple(step.records for step in steps)
        key = tuple(map(id, records))  # the entry holds the records, so no id is reused
        return (self._made.get(key) or self._made.put(key, (records, self._make(*records))))[1]


_UNREAD_KINDS = frozenset({Kind.GRADIENT, Kind.LOCAL_GRADIENT, Kind.REDUCTION, Kind.COLLECTIVE})
_UNREAD_CONTEXTS = frozenset({RecordName.LOSS_ONLY, RecordName.ATTRIBUTES, RecordName.BUCKETS})


class _Extent(NamedTuple):
    """How much of a step `--every` has read."""

    is_loss_only: bool
    has_state: bool  # such a step has it if it saved a checkpoint, or was the last


def _extent(records: Records) -> _Extent:
    is_marked = any(r.kind is Kind.CONTEXT and r.name == RecordName.LOSS_ONLY for r in records)
    return _Extent(is_marked, any(map(is_end_state, records)))


_EXTENTS = Plans(_extent)


def is_loss_only(*steps: Step) -> bool:
    return any(_EXTENTS.of(step).is_loss_only for step in steps)


def lacks_state(*steps: Step) -> bool:
    """Whether the state that one of them ended with was left unread."""
    return is_loss_only(*steps) and not all(_EXTENTS.of(step).has_state for step in steps)


def is_always_read(record: Record) -> bool:
    if record.kind is Kind.CONTEXT and record.name in _UNREAD_CONTEXTS:
        return False
    return record.level is Level.STEP and not (record.kind in _UNREAD_KINDS or is_end_state(record))


def read_by_both(a: Step, b: Step) -> Callable[[Record], bool]:
    """Which records to compare, where one of the steps is loss-only."""
    if lacks_state(a, b):
        return is_always_read
    return lambda record: is_always_read(record) or is_end_state(record)
