"""Pair A's events with B's by what they are, never by position alone."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from tracetui.trace.records import STATE_KINDS, Kind, Record, Role
from tracetui.trace.sources import LOADER_RECORD
from tracetui.trace.vocabulary import SlotName, is_added

from .device_order import has_several_threads, match_in_any_order
from .events import Event, Value
from .matching import common_blocks

# These name one tensor each, so they pair up in any order.
TENSOR_KINDS = STATE_KINDS | {
    Kind.GRAD_PARAMETER,
    Kind.LOCAL_GRADIENT,
    Kind.REDUCTION,
    Kind.GRADIENT,
    Kind.UPDATE,
}
_NAMED_KINDS = TENSOR_KINDS | {Kind.MARK}

Values = tuple[Value | None, Value | None]
Key = Callable[[Event], Hashable]


@dataclass(slots=True, eq=False)
class Pair:
    """An event of A and the event of B that matches it. One of them may be missing."""

    a: Event | None
    b: Event | None
    position: int = 0
    kept_values: list[Values] | None = None  # not for ops, of which a step may have a million
    differing: Sequence[tuple[Value, Value]] = ()

    @property
    def values(self) -> list[Values]:
        """A's values, each beside B's of the same name, and then those that only B has."""
        return _paired_values(self.a, self.b) if self.kept_values is None else self.kept_values

    @property
    def event(self) -> Event:
        event = self.a or self.b
        assert event is not None
        return event

    @property
    def record(self) -> Record:
        return self.a.record if self.a is not None else self.event.record

    @property
    def is_shared(self) -> bool:
        return self.a is not None and self.b is not None

    @property
    def unshared(self) -> list[Value]:
        """The values that only one side has."""
        return [value for both in self.values if None in both for value in both if value]

    @property
    def ran_other_kernels(self) -> bool:
        # Streams are numbered anew in each process, and a side may not have been profiled.
        if self.a is None or self.b is None:
            return False
        ours, theirs = ([k[:3] for k in side.record.kernels] for side in (self.a, self.b))
        return bool(ours and theirs) and ours != theirs

    def differing_tensors(self, *, outputs: bool) -> list[tuple[Value, Value]]:
        return [(a, b) for a, b in self.differing if a.is_output == outputs and a.is_tensor]

    def differing_arguments(self) -> list[Values]:
        """Inputs that are not tensors: scalars, flags, a generator's state."""
        return [
            (a, b)
            for a, b in self.values
            for value in [a or b]
            if value and not value.is_output and value.slot.role is Role.VALUE
            if a is None or b is None or a.differs_from(b)
        ]


def one_side(pairs: list[Pair], side: int) -> list[Event]:
    return [event for pair in pairs if (event := (pair.a, pair.b)[side]) is not None]


def align(a: list[Event], b: list[Event]) -> list[Pair]:
    """Outermost calls and backward passes pair up first, then the events inside them."""
    if len(a) == len(b) and all(x.record is y.record for x, y in zip(a, b, strict=True)):
        return [_pair_alike(x, y, at) for at, (x, y) in enumerate(zip(a, b, strict=True))]
    pairs: list[Pair] = []
    units_a, units_b = _units(a), _units(b)
    heads_a, heads_b = [unit[0] for unit in units_a], [unit[0] for unit in units_b]
    for at_a, at_b in _match(heads_a, heads_b):
        inside_a = [] if at_a is None else units_a[at_a]
        inside_b = [] if at_b is None else units_b[at_b]
        pairs.append(Pair(inside_a[0] if inside_a else None, inside_b[0] if inside_b else None))
        is_unordered = has_several_threads(inside_a) and has_several_threads(inside_b)
        match = partial(match_in_any_order, keys=_KEYS) if is_unordered else _match
        inside = [
            Pair(None if x is None else inside_a[x + 1], None if y is None else inside_b[y + 1])
            for x, y in match(inside_a[1:], inside_b[1:])
        ]
        pairs += _join_moved(inside, lambda record: record.kind is not Kind.OP)
    pairs = _join_moved(pairs, lambda record: record.kind in _NAMED_KINDS and not record.nested)
    for position, pair in enumerate(pairs):
        pair.position = position
        _pair_values(pair)
    return pairs


def _pair_alike(a: Event, b: Event, position: int) -> Pair:
    """Events of one layout differ in their digests alone."""
    values = list(zip(a.values, b.values, strict=True))
    differing = [(x, y) for x, y in values if x.digest != y.digest and x.differs_from(y)]
    return Pair(a, b, position, None if a.record.kind is Kind.OP else [*values], tuple(differing))


def _units(events: list[Event]) -> list[list[Event]]:
    units: list[list[Event]] = []
    for event in events:
        record = event.record
        # Any two of these look alike, and would pull a batch towards one that was not trained on.
        follows_batch = record.kind is Kind.CONTEXT and record.name == LOADER_RECORD
        if (record.nested or follows_batch) and units:
            units[-1].append(event)
        else:
            units.append([event])
    return units


def _identity(event: Event) -> Hashable:
    record = event.record
    # An outermost op's or call's phase depends on its neighbours, which one side may lack.
    phase = record.phase if record.nested or record.kind in STATE_KINDS else None
    # A wrapper's class is not its module's.
    name = record.name if record.kind not in (Kind.INPUT, Kind.OUTPUT) else None
    return record.kind, phase, name, record.model, record.module


def _flag(event: Event, name: str) -> int | None:
    value = event.added(name)
    return None if value is None else value.digest


def _by_identity(event: Event) -> Hashable:
    """The least that two events must share. An eval pass is not a training pass."""
    source = event.record.source if event.record.kind is Kind.OP else None
    return _identity(event), _flag(event, SlotName.GRAD_ENABLED), source


def _by_shapes(event: Event) -> Hashable:
    shapes = [value.slot.shape for value in event.values if value.slot.role is not Role.VALUE]
    return _identity(event), _flag(event, SlotName.GRAD_ENABLED), *shapes


def _by_place(event: Event) -> Hashable:
    return _by_shapes(event), event.record.source, _flag(event, SlotName.TRAINING)


def _by_bits(event: Event) -> Hashable:
    is_op = event.record.kind is Kind.OP
    values = (v for v in event.values if (not v.is_output if is_op else v.slot.role is Role.TENSOR))
    return _identity(event), *[(value.digest, value.slot.shape) for value in values]


def _by_everything(event: Event) -> Hashable:
    return _by_bits(event), _by_place(event)


_KEYS: tuple[Key, ...] = (_by_everything, _by_bits, _by_place, _by_shapes, _by_identity)


def _match(a: Sequence[Event], b: Sequence[Event]) -> Iterator[tuple[int | None, int | None]]:
    same = (x.record is y.record or _by_place(x) == _by_place(y) for x, y in zip(a, b, strict=True))
    if len(a) == len(b) and all(same):
        return ((at, at) for at in range(len(a)))
    return _match_gap(a, b, range(len(a)), range(len(b)), _KEYS)


def _match_gap(
    a: Sequence[Event], b: Sequence[Event], in_a: range, in_b: range, keys: tuple[Key, ...]
) -> Iterator[tuple[int | None, int | None]]:
    """Match by the strictest key, then what lies between those matches by the next."""
    if not (keys and in_a and in_b):
        yield from ((at, None) for at in in_a)
        yield from ((None, at) for at in in_b)
        return
    sides = (a, in_a), (b, in_b)
    # The keys themselves would take more memory than the events.
    blocks = common_blocks(*([hash(keys[0](side[at])) for at in ats] for side, ats in sides))
    done_a = done_b = 0
    for start_a, start_b, size in blocks:
        yield from _match_gap(a, b, in_a[done_a:start_a], in_b[done_b:start_b], keys[1:])
        done_a, done_b = start_a + size, start_b + size
        yield from zip(in_a[start_a:done_a], in_b[start_b:done_b], strict=True)


def _join_moved(pairs: list[Pair], movable: Callable[[Record], bool]) -> list[Pair]:
    """Pair up one-sided events that are the same thing in another order."""
    waiting: dict[tuple[bool, Hashable], deque[Pair]] = defaultdict(deque)
    joined = []
    for pair in pairs:
        if not pair.is_shared and movable(pair.record):
            is_a, identity = pair.a is not None, _identity(pair.event)
            if others := waiting[not is_a, identity]:
                other = others.popleft()
                other.a, other.b = other.a or pair.a, other.b or pair.b
                continue
            waiting[is_a, identity].append(pair)
        joined.append(pair)
    return joined


def _keyed_values(event: Event | None) -> Iterator[tuple[Hashable, Value]]:
    """A user's `training=` argument must not pair with the recorder's flag of that name."""
    for at, value in enumerate(event.values if event else ()):
        yield (value.is_output, value.slot.name, is_added(value.event.record, at)), value


def _paired_values(a: Event | None, b: Event | None) -> list[Values]:
    if a is not None and b is not None and _slot_names(a.record) == _slot_names(b.record):
        return list(zip(a.values, b.values, strict=True))
    theirs: dict[Hashable, deque[Value]] = defaultdict(deque)
    for key, value in _keyed_values(b):
        theirs[key].append(value)
    values: list[Values] = [
        (value, theirs[key].popleft() if theirs[key] else None) for key, value in _keyed_values(a)
    ]
    return values + [(None, value) for rest in theirs.values() for value in rest]


def _slot_names(record: Record) -> tuple[int, list[tuple[str, str]]]:
    return len(record.inputs), [(slot.name, slot.dtype) for slot in record.inputs + record.outputs]


def _pair_values(pair: Pair) -> None:
    values = pair.values
    pair.kept_values = None if pair.record.kind is Kind.OP else values
    pair.differing = tuple((a, b) for a, b in values if a and b and a.differs_from(b))


def match_model_names(a: list[Event], b: list[Event]) -> None:
    """Give B's models the names of the matching models in A.

    Ordinals follow the order of first use, which an extra eval pass or a resume can change.
    """
    in_a, in_b = _models(a), _models(b)
    candidates = [
        (-len(bits & other_bits), name != other, name, other)
        for name, (layout, bits) in in_b.items()
        for other, (other_layout, other_bits) in in_a.items()
        if layout == other_layout
    ]
    names: dict[str | None, str] = {}
    for _, _, name, other in sorted(candidates):
        if name not in names and other not in names.values():
            names[name] = other
    for name in in_b:
        if name not in names and name in names.values():
            names[name] = f"{name} of B"
    for event in b:
        if (model := event.record.model) in names and names[model] != model:
            event.record = event.record._replace(model=names[model])


def _models(events: list[Event]) -> dict[str, tuple[set[Hashable], set[Hashable]]]:
    """The layout and the bits of each model that has state."""
    found: dict[str, tuple[set[Hashable], set[Hashable]]] = defaultdict(lambda: (set(), set()))
    for event in events:
        record = event.record
        if record.model is None or record.kind is Kind.OP:
            continue
        (layout, bits), place = found[record.model], (record.module, record.name)
        if record.kind is Kind.STATE:
            layout.add((*place, *(slot.shape for slot in record.outputs)))
        tensors = (value.digest for value in event.values if value.is_tensor)
        bits.add((record.kind, record.phase, *place, *tensors))
    return {name: (layout, bits) for name, (layout, bits) in found.items() if layout}
