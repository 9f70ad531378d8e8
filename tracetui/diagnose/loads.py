"""What a run read from files, gave to `load_state_dict` and computed before its first step."""

from typing import NamedTuple

from tracetui.comparison.step import yields
from tracetui.comparison.step.events import Event, Value
from tracetui.trace.digest import recover
from tracetui.trace.records import Kind, Record, Role, number_in
from tracetui.trace.vocabulary import RecordName, SlotName

from .facts import Facts, History, fact

_LOAD_STATE = ".load_state_dict"


class Entry(NamedTuple):
    """One key of a file, or of what `load_state_dict` was given."""

    key: str
    line: str | None
    value: Value | None  # None for a key that a module has and was not given
    held: Value | None  # by the module, after the call
    call: int
    by: str  # the function or library


class Loads(NamedTuple):
    read: list[Entry]  # from files
    given: list[Entry]  # to `load_state_dict`


def number_of(value: Value) -> float | None:
    slot = value.slot
    if slot.role is Role.VALUE:
        return number_in(slot, value.digest)
    return None if slot.role is Role.UNREAD else recover(value.digest, slot.dtype, slot.shape)


def bits_of(value: Value) -> tuple[object, ...]:
    return value.slot.dtype, value.slot.shape, value.digest


def are_equal(a: Value | None, b: Value | None) -> bool:
    if a is None or b is None or Role.UNREAD in (a.slot.role, b.slot.role):
        return False
    if a.is_tensor != b.is_tensor:  # a scaler saves its scale as a number
        return number_of(a) is not None and number_of(a) == number_of(b)
    return not a.differs_from(b)


def _entry(event: Event) -> Entry:
    outputs = {value.slot.name: value for value in event.values if value.is_output}
    held, call = outputs.pop(SlotName.HELD, None), yields.fact(event, SlotName.NUMBER)
    value = next(iter(outputs.values()), None)
    number, record = call.digest if call else 0, event.record
    return Entry(record.name, record.source, value, held, number, _text(event, SlotName.BY))


def _text(event: Event, name: str) -> str:
    value = yields.fact(event, name)
    return "" if value is None else value.slot.text


@fact
def loads(facts: Facts, side: History) -> Loads:
    """What a run loaded before its first update."""
    found = Loads([], [])
    for event in side.events(side.first, lambda record: record.kind is Kind.LOAD):
        updates = yields.fact(event, SlotName.UPDATES)
        if updates is None or updates.digest + side.offset <= side.first:
            entry = _entry(event)
            (found.given if entry.by.endswith(_LOAD_STATE) else found.read).append(entry)
    return found


@fact
def loads_of_shape(facts: Facts, shape: tuple[int, ...]) -> Loads:
    def fits(entry: Entry) -> bool:
        return (value := entry.value or entry.held) is not None and value.slot.shape == shape

    return Loads(*(list(filter(fits, each)) for each in loads(facts, facts.restored)))


@fact
def _writers(facts: Facts) -> dict[tuple[object, ...], str]:
    events = facts.restored.events(facts.restored.first, _holds_writes)
    return {bits_of(value): value.slot.name for event in events for value in event.values}


def written_at(facts: Facts, value: Value | None) -> str | None:
    """The last line that gave the resumed run these bits, if its ops before the start are known."""
    return None if value is None else _writers(facts).get(bits_of(value))


def _holds_writes(record: Record) -> bool:
    return record.kind is Kind.CONTEXT and record.name == RecordName.SETUP_WRITES


@fact
def saves_at_resume(facts: Facts) -> list[Entry]:
    """What the original run saved where the other resumes."""
    steps = facts.restored.first - 1, facts.restored.first
    events = (facts.original.events(at, lambda record: record.kind is Kind.SAVE) for at in steps)
    return [_entry(event) for each in events for event in each]
