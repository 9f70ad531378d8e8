"""One side of one step, as linked objects, cut down to what both sides recorded."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from tracetui.store.reading.reader import RankTrace
from tracetui.trace.records import STATE_KINDS, Kind, Phase, Record, Role, Slot, Step, decides

_TENSOR_ROLES = (Role.TENSOR, Role.HELD)


@dataclass(slots=True, eq=False)
class Value:
    slot: Slot
    digest: int
    is_output: bool
    event: Event
    writer: Value | None = None
    seen: Value | None = None
    stats: list[float] | None = None

    @property
    def is_tensor(self) -> bool:
        return self.slot.role in _TENSOR_ROLES

    @property
    def decides(self) -> bool:
        return decides(self.event.record, self.slot, is_output=self.is_output)

    def differs_from(self, other: Value) -> bool:
        mine, theirs = self.slot, other.slot
        if Role.UNREAD in (mine.role, theirs.role):
            return False
        return self.digest != other.digest or (mine.dtype, mine.shape, mine.text) != (
            theirs.dtype,
            theirs.shape,
            theirs.text,
        )


@dataclass(slots=True, eq=False)
class Event:
    record: Record
    trace: RankTrace
    values: list[Value] = field(default_factory=list)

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
    trace: RankTrace, step: Step, wanted: Callable[[Record], bool] | None = None
) -> list[Event]:
    digests = step.digests.tolist()
    events: list[Event] = []
    values: list[Value | None] = []
    for record in step.records:
        if wanted is not None and not wanted(record):
            values += [None] * (len(record.inputs) + len(record.outputs))
            continue
        event = Event(record, trace)
        events.append(event)
        for is_output, slots in (False, record.inputs), (True, record.outputs):
            for slot in slots:
                writer = values[-slot.writer] if slot.writer else None
                seen = values[-slot.seen] if slot.seen else None
                value = Value(slot, digests[len(values)], is_output, event, writer, seen)
                values.append(value)
                event.values.append(value)
    for found, row in zip(values, () if step.stats is None else step.stats.tolist(), strict=False):
        if found is not None and not math.isnan(row[-1]):
            found.stats = row
    return events


def is_end_state(record: Record) -> bool:
    return record.kind in STATE_KINDS and record.phase is not Phase.INIT


def as_starting_state(trace: RankTrace, step: Step) -> list[Event]:
    """The state that a step ended with, which the next one starts from."""
    latest = {}
    for event in events_of(trace, step, is_end_state):
        record = event.record = event.record._replace(phase=Phase.INIT)
        latest[record.kind, record.model, record.module, record.name] = event
    return list(latest.values())
