"""One side of one step, as linked objects, cut down to what both sides recorded."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from tracetui.store.records import STATE_KINDS, Kind, Phase, Record, Role, Slot, Step, decides


@dataclass(slots=True, eq=False)
class Value:
    slot: Slot
    digest: int
    is_output: bool
    event: Event
    writer: Value | None = None
    seen: Value | None = None

    @property
    def is_tensor(self) -> bool:
        return self.slot.role in (Role.TENSOR, Role.HELD)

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


def events_of(step: Step, wanted: Callable[[Record], bool] = lambda _: True) -> list[Event]:
    digests = step.digests.tolist()
    events: list[Event] = []
    values: list[Value | None] = []
    for record in step.records:
        if not wanted(record):
            values += [None] * (len(record.inputs) + len(record.outputs))
            continue
        event = Event(record)
        events.append(event)
        for is_output, slots in (False, record.inputs), (True, record.outputs):
            for slot in slots:
                value = Value(slot, digests[len(values)], is_output, event)
                value.writer = values[-slot.writer] if slot.writer else None
                value.seen = values[-slot.seen] if slot.seen else None
                values.append(value)
                event.values.append(value)
    return events


def is_end_state(record: Record) -> bool:
    return record.kind in STATE_KINDS and record.phase is not Phase.INIT


def as_starting_state(step: Step) -> list[Event]:
    """The state that a step ended with, which the next one starts from."""
    latest = {}
    for event in events_of(step, is_end_state):
        record = event.record = event.record._replace(phase=Phase.INIT)
        latest[record.kind, record.model, record.module, record.name] = event
    return list(latest.values())


def match_model_names(a: list[Event], b: list[Event]) -> None:
    """Give B's models the names of their twins in A.

    Ordinals follow the order of first use, which an extra eval pass can change.
    """
    theirs, ours = _contents(a), _contents(b)
    unmatched = [name for name in theirs if ours.get(name) != theirs[name]]
    names: dict[str | None, str | None] = {}
    for name, contents in ours.items():
        twin = next((each for each in unmatched if theirs[each] == contents), None)
        if theirs.get(name) != contents and twin is not None:
            unmatched.remove(twin)
            names[name] = twin
    for name in ours:
        if name not in names and name in names.values():
            names[name] = f"{name} of B"
    for event in b if names else ():
        if event.record.model in names:
            event.record = event.record._replace(model=names[event.record.model])


def _contents(events: Iterable[Event]) -> dict[str | None, set[tuple[object, ...]]]:
    found: dict[str | None, set[tuple[object, ...]]] = {}
    for event in events:
        record = event.record
        if record.kind is Kind.STATE:
            shapes = tuple(slot.shape for slot in record.outputs)
            found.setdefault(record.model, set()).add((record.module, record.name, shapes))
    return found
