"""The first release's traces of libraries that cut weights by hand, against later ones.

That release digested each piece by itself, and knew flat buffers and master weights only as such.
A later recording has the weights' digests in that form too, in its `unplaced` records. Gradients
and the optimizer's state have no common form, and are left out.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tracetui.trace.boxes import is_at_origin
from tracetui.trace.records import Kind, Level, Phase, Record, Role, Slot, Step
from tracetui.trace.vocabulary import RecordName, SlotName, tied_to

from .events import Event, StepSource, Value, events_of

_READ_ALIKE = frozenset(
    {Kind.BATCH, Kind.INPUT, Kind.OUTPUT, Kind.LOSS, Kind.GRAD_OUTPUT, Kind.MARK, Kind.CONTEXT}
)


class _Key(NamedTuple):
    is_start: bool
    model: str | None
    module: str | None
    name: str


def older_side(a: StepSource, b: StepSource) -> str | None:
    """The side that the first release recorded, if a later one recorded the other."""
    if (a.header.launch is None) == (b.header.launch is None):
        return None
    return "A" if a.header.launch is None else "B"


def is_unplaced(record: Record) -> bool:
    return record.kind is Kind.CONTEXT and record.name == RecordName.UNPLACED


def lacks_places(a: StepSource, step_a: Step, b: StepSource, step_b: Step) -> bool:
    """Whether the two are such a pair."""
    if (side := older_side(a, b)) is None:
        return False
    earlier, later = (step_a, step_b) if side == "A" else (step_b, step_a)
    if any(slot.placement for slot in _slots(earlier)):
        return False
    return any(map(_is_piece, _slots(later))) or _is_reshaped(earlier, later)


def has_master_weights(step: Step) -> bool:
    return any(slot.name == SlotName.MASTER_WEIGHT for slot in _slots(step))


def comparable_events(
    a: StepSource, step_a: Step, b: StepSource, step_b: Step, shared: Callable[[Record], bool]
) -> tuple[list[Event], list[Event]]:
    """Of such a pair. A weight that the earlier side did not read in a like form is unread."""
    order = 1 if older_side(a, b) == "A" else -1
    (old, old_step), (new, new_step) = [(a, step_a), (b, step_b)][::order]
    # It counted no step for an update that overflowed, so the numbers of such runs part.
    is_half = any(slot.dtype == "float16" for slot in _slots(new_step))
    steps_agree = not (is_half and has_master_weights(new_step))

    def wanted(record: Record) -> bool:
        is_alike = steps_agree and record.kind in _READ_ALIKE and record.level <= Level.LAYER
        return (is_alike or record.kind is Kind.STATE or is_unplaced(record)) and shared(record)

    earlier, later = events_of(old, old_step, wanted), events_of(new, new_step, wanted)
    held = _state(earlier) if steps_agree else {}
    state, displaced = _as_read_earlier(later)
    pairs = []
    for key, event in state.items():
        other = held.pop(key, None)
        # The earlier release knew an optimizer's own tensors only once that had stepped.
        if other or not (key.is_start and key.module is None):
            pairs.append((_counterpart(None if key in displaced else other, event, old), event))
    # What no module holds is left of float32 master weights, which equal the weights.
    pairs += [
        (each, _counterpart(None, each, new)) for k, each in held.items() if k.module is not None
    ]
    ours, theirs = (
        [
            *(each[at] for each in pairs if each[at].record.phase is Phase.INIT),
            *_passes(events),
            *(each[at] for each in pairs if each[at].record.phase is not Phase.INIT),
        ]
        for at, events in enumerate((earlier, later))
    )
    return (ours, theirs) if order == 1 else (theirs, ours)


def _slots(step: Step) -> list[Slot]:
    kept = (record for record in step.records if record.kind is not Kind.OP)
    return [slot for record in kept for slot in record.inputs + record.outputs]


def _is_piece(slot: Slot) -> bool:
    if slot.name == SlotName.MASTER_WEIGHT:
        return True
    placement = slot.placement
    return placement is not None and (placement.start is not None or placement.whole != slot.shape)


def _is_reshaped(earlier: Step, later: Step) -> bool:
    """A gated layer's weight gains a dimension with its place, even if it is not cut."""
    old, new = (
        {_key(r): r.outputs[0] for r in step.records if r.kind is Kind.STATE and r.outputs}
        for step in (earlier, later)
    )
    both = ((old[key], slot) for key, slot in new.items() if slot.placement and key in old)
    return any(x.shape != y.shape and _form(x) == _form(y) for x, y in both)


def _passes(events: list[Event]) -> Iterator[Event]:
    """A module's own weights are read in two forms there too."""
    for event in events:
        if event.record.kind is not Kind.STATE and not is_unplaced(event.record):
            for value in event.values:
                if value.slot.role is Role.HELD and not value.is_output:
                    value.slot = value.slot._replace(role=Role.UNREAD)
            yield event


def _key(record: Record) -> _Key:
    return _Key(record.phase is Phase.INIT, record.model, record.module, record.name)


def _state(events: list[Event]) -> dict[_Key, Event]:
    """The last reading of each. A tie has no bits, and is left out."""
    state = (each for each in events if each.record.kind is Kind.STATE and each.values)
    return {_key(each.record): each for each in state if not tied_to(each.values[0].slot)}


def _as_read_earlier(events: list[Event]) -> tuple[dict[_Key, Event], set[_Key]]:
    """The later run's state in the earlier release's form, and what of it has no such form."""
    state, flattened = _state(events), set()
    placed = {key: each.values[0].slot for key, each in state.items()}
    for event in (each for each in events if is_unplaced(each.record)):
        for value in event.values:
            record = event.record._replace(kind=Kind.STATE, name=value.slot.name, inputs=())
            name = SlotName.VALUE if record.module is None else SlotName.PARAMETER
            if (slot := placed.pop(_key(record), None)) is None:
                slot = value.slot._replace(name=name)
                flattened.add(record.model)
            state[_key(record)] = _event(record, event.source, [(slot, value.digest)])
    displaced = set()
    for key, slot in placed.items():
        if slot.placement and slot.placement.start is not None and key.model in flattened:
            del state[key]  # it is a part of a flat parameter
        elif slot.placement and not is_at_origin(slot.placement, slot.shape):
            displaced.add(key)
    return state, displaced


def _counterpart(other: Event | None, event: Event, source: StepSource) -> Event:
    """The other's digests under this event's slots. Unread, unless both hold as many elements."""
    found = []
    for at, value in enumerate(event.values):
        read = other.values[at] if other and at < len(other.values) else None
        if read is not None and _form(read.slot) == _form(value.slot):
            found.append((value.slot._replace(text=read.slot.text), read.digest))
        elif math.prod(value.slot.shape):
            found.append((value.slot._replace(role=Role.UNREAD), 0))
        else:
            found.append((value.slot, value.digest))
    return _event(event.record, source, found)


def _form(slot: Slot) -> tuple[Role, str, int]:
    return slot.role, slot.dtype, math.prod(slot.shape)


def _event(record: Record, source: StepSource, read: list[tuple[Slot, int]]) -> Event:
    event = Event(record._replace(outputs=tuple(slot for slot, _ in read)), source)
    event.values = [Value(slot, digest, True, event) for slot, digest in read]
    return event
