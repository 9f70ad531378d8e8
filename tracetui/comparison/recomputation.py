"""A recomputation in backward, as of activation checkpointing, against its own forward pass."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field

from tracetui.job.traces import Trace
from tracetui.store.reading.reader import RankTrace
from tracetui.trace.records import Kind, Level, Phase, Record, Role, Step
from tracetui.trace.selections import Window
from tracetui.trace.vocabulary import SlotName

from .shared_steps import held_by
from .step.events import Event, Plans, Value, events_of
from .step.place import Place

MOST_STEPS_READ, MOST_SLOTS_READ = 200, 500_000  # of one trace, over all its ranks
_ADDED = (SlotName.RNG, SlotName.TRAINING, SlotName.GRAD_ENABLED)


@dataclass(frozen=True)
class Recomputation:
    """The first tensor that came out otherwise, though what it was computed from was equal."""

    place: Place
    record: Record  # of the op or the module call whose own code did it
    values: tuple[Value, Value]  # in the forward pass, and recomputed
    drew_anew: bool = False  # from torch's generator, in another state
    has_other_mode: bool = False  # training in one pass and eval in the other
    changed: str | None = None  # a weight or buffer of the module that differs by then


@dataclass(eq=False)
class _Call:
    entry: Event
    parent: "_Call | None"
    children: "list[_Call]" = field(default_factory=list)
    exit: Event | None = None  # a recomputation stops once it has all that backward needs

    @property
    def name(self) -> tuple[str | None, str | None]:
        return self.entry.record.model, self.entry.record.module


def first_mismatch(trace: Trace, window: Window | None) -> Recomputation | None:
    """Agreement proves little, so a long trace is read only in part."""
    found: list[Recomputation] = []
    recomputes, share = Plans(_may_recompute), len(trace.ranks)
    for rank, each in trace.ranks.items():
        close = set(each.index["step"][each.index["level"] > Level.STEP].tolist())
        numbers = [n for n in held_by(each, window).steps.tolist() if n in close]
        slots = 0
        for number in numbers[: max(MOST_STEPS_READ // share, 1)]:
            if slots > MOST_SLOTS_READ // share or (found and number >= found[-1].place.step):
                break
            step = each.get(number)
            slots += len(step.digests) if step else 0
            if step and recomputes.of(step) and (mismatch := mismatch_in(each, step, rank)):
                found.append(mismatch)
    return found[-1] if found else None


def _may_recompute(records: tuple[Record, ...]) -> bool:
    in_backward = (record for record in records if record.phase is Phase.BACKWARD)
    return any(
        record.kind is Kind.INPUT or any(slot.name == SlotName.RNG for slot in record.inputs)
        for record in in_backward
    )


def mismatch_in(trace: RankTrace, step: Step, rank: int | None = None) -> Recomputation | None:
    if trace.header.jitter is not None or not _may_recompute(step.records):
        return None
    events = events_of(
        trace, step, lambda record: record.kind in (Kind.INPUT, Kind.OUTPUT, Kind.OP)
    )
    order = {event: at for at, event in enumerate(events)}
    found = [*_other_draws(events), *_other_results(events)]
    if not found:
        return None
    (forward, again), values, drew = min(found, key=lambda each: order[each[1][1].event])
    record, is_op = again.record, again.record.kind is Kind.OP
    op, tensor = record.name if is_op else None, values[1].slot.name
    where = Phase.BACKWARD, record.model, record.module, tensor, op
    place = Place(step.number, rank, *where, source=record.source, inputs_match=None)
    held = zip(_held(forward), _held(again), strict=False)
    changed = next((a.slot.name for a, b in held if a.differs_from(b)), None)
    modes = {flag.digest for e in (forward, again) if (flag := e.added(SlotName.TRAINING))}
    return Recomputation(place, record, values, drew, len(modes) > 1, changed)


_Found = tuple[tuple[Event, Event], tuple[Value, Value], bool]


def _tensors(event: Event, *, outputs: bool) -> list[Value]:
    return [v for v in event.values if v.slot.role is Role.TENSOR and v.is_output is outputs]


def _held(event: Event) -> list[Value]:
    return [value for value in event.values if value.slot.role is Role.HELD]


def _bits(values: Iterable[Value]) -> Hashable:
    return tuple((v.slot.name, v.slot.dtype, v.slot.shape, v.slot.text, v.digest) for v in values)


def _arguments(event: Event) -> Hashable:
    added = [event.added(name) for name in _ADDED]
    given = (v for v in event.values if not v.is_output and v.slot.role is not Role.HELD)
    return _bits(value for value in given if value not in added)


def _unequal(a: Event, b: Event, *, outputs: bool) -> tuple[Value, Value] | None:
    both = zip(_tensors(a, outputs=outputs), _tensors(b, outputs=outputs), strict=False)
    return next(((x, y) for x, y in both if x.slot.name == y.slot.name and x.differs_from(y)), None)


def _state(event: Event) -> int | None:
    return state.digest if (state := event.added(SlotName.RNG)) else None


def _other_draws(events: list[Event]) -> Iterator[_Found]:
    """A random op at the same line, after the same result. Its own operand is often unfilled."""
    forward: dict[Hashable, list[Event]] = defaultdict(list)
    last: Hashable = None
    for event in (each for each in events if each.record.kind is Kind.OP):
        record, results = event.record, _tensors(event, outputs=True)
        if _state(event) is not None and results:
            key = record.name, record.source, record.module, _arguments(event), last
            if record.phase is not Phase.BACKWARD:
                forward[key].append(event)
            elif earlier := forward.get(key):
                unequal = [_unequal(each, event, outputs=True) for each in earlier]
                if all(unequal) and unequal[-1]:
                    yield (earlier[-1], event), unequal[-1], _state(earlier[-1]) != _state(event)
        last = (record.name, _bits(results)) if results else last


def _calls(events: list[Event]) -> list[_Call]:
    calls: list[_Call] = []
    inside: _Call | None = None
    for event in events:
        record = event.record
        if record.kind is Kind.INPUT:
            # A call that was stopped early has no exit.
            while inside is not None and inside.name[1] != record.caller:
                inside = inside.parent
            calls.append(call := _Call(event, inside))
            if inside is not None:
                inside.children.append(call)
            inside = call
        elif record.kind is Kind.OUTPUT:
            ended = inside
            while ended is not None and ended.name != (record.model, record.module):
                ended = ended.parent
            if ended is not None:
                ended.exit, inside = event, ended.parent
    return calls


def _other_results(events: list[Event]) -> Iterator[_Found]:
    """A call in backward that has the arguments of one in forward, and agrees with none such."""
    forward: dict[Hashable, list[_Call]] = defaultdict(list)
    for call in _calls(events):
        key = call.name, _arguments(call.entry)
        if call.entry.record.phase is not Phase.BACKWARD:
            forward[key].append(call)
        elif _tensors(call.entry, outputs=False) and (earlier := forward.get(key)):
            found = [_first_difference(each, call) for each in earlier]
            if all(found) and found[-1]:
                yield found[-1]


def _first_difference(forward: _Call, again: _Call) -> _Found | None:
    """Of two calls with equal arguments: in what they give their modules, or in their results."""

    def found(a: Event, b: Event, values: tuple[Value, Value]) -> _Found:
        drew = _state(a) != _state(start[0]) and _state(start[0]) != _state(start[1])
        return (forward.entry, again.entry), values, drew and _state(a) != _state(b)

    start = forward.entry, again.entry
    for a, b in zip(forward.children, again.children, strict=False):
        if a.name != b.name:
            break
        if values := _unequal(a.entry, b.entry, outputs=False):
            return found(a.entry, b.entry, values)
        if inner := _first_difference(a, b):
            return inner
    if forward.exit and again.exit and (values := _unequal(forward.exit, again.exit, outputs=True)):
        return found(forward.exit, again.exit, values)
    return None
