"""Pairs what two runs yield: their modules' final states, and what they save and load.

These records do not align by their place in a step. A module is freed when the collector gets to
it, and one run may save more often than the other.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import TypeVar

from tracetui.trace.records import YIELD_KINDS, Kind, Role, Step, number_in
from tracetui.trace.vocabulary import EXTRA_STATE, PACKED_WEIGHTS, SlotName

from .align import Pair
from .events import Event, StepSource, Value, events_of

T = TypeVar("T")
Key = Callable[[T], Hashable]  # None: it pairs with nothing by this key


def fact(event: Event, name: str) -> Value | None:
    """One of the values that the recorder notes beside what was yielded."""
    return next((v for v in event.values if not v.is_output and v.slot.name == name), None)


def _number(event: Event, name: str) -> int | None:
    value = fact(event, name)
    number = None if value is None else number_in(value.slot, value.digest)
    return number if isinstance(number, int) else None


def _bits(event: Event) -> Hashable:
    outputs = (value for value in event.values if value.is_output)
    return tuple((v.slot.dtype, v.slot.shape, v.digest) for v in outputs)


def _shapes(event: Event) -> Hashable:
    return tuple(value.slot.shape for value in event.values if value.is_output)


def split_yields(events: list[Event]) -> tuple[list[Event], list[Event]]:
    """The events that align by their place, and the others."""
    yields = [event for event in events if event.record.kind in YIELD_KINDS]
    if not yields:
        return events, yields
    return [event for event in events if event.record.kind not in YIELD_KINDS], yields


def with_closing(source: StepSource, events: list[Event], closing: Step) -> list[Event]:
    """A run's last step and its closing records, which repeat the saves after the last update."""
    added = events_of(source, closing, lambda record: record.kind is not Kind.CONTEXT)
    repeated = {_number(e, SlotName.NUMBER) for e in added if e.record.kind is Kind.SAVE}
    saves = {each for each in events if each.record.kind is Kind.SAVE}
    saves = {each for each in saves if _number(each, SlotName.NUMBER) in repeated}
    return [each for each in events if each not in saves] + added


def pair_yields(
    a: list[Event], b: list[Event], offset: int, position: int, is_renamed: bool = False
) -> list[Pair]:
    """B's step numbers plus `offset` are A's. The pairs are numbered from `position` on."""
    found: list[tuple[Event | None, Event | None]] = []
    for kind in (Kind.LOAD, Kind.FINAL, Kind.SAVE) if a or b else ():
        ours, theirs = ([each for each in side if each.record.kind is kind] for side in (a, b))
        groups = _groups(ours, 0), _groups(theirs, offset)
        matched = _match_modules(*groups) if kind is Kind.FINAL else _match_checkpoints(*groups)
        for one, other in matched:
            events = one.events if one else [], other.events if other else []
            keys = _TENSOR_KEYS if kind is Kind.FINAL else _keys_for(one, other, is_renamed)
            found += _match(*events, keys)
    return [_pair(one, other, at) for at, (one, other) in enumerate(found, position)]


def one_sided_results(pairs: Sequence[Pair]) -> set[Pair]:
    """Final tensors that only one run has, in a model whose other tensors are paired."""
    finals = [pair for pair in pairs if pair.record.kind is Kind.FINAL]
    shared = {
        (side, event.record.model)
        for pair in finals
        for side, event in enumerate((pair.a, pair.b))
        if pair.is_shared and event is not None and _is_in_model(event)
    }
    return {
        pair
        for pair in finals
        if not pair.is_shared and _is_in_model(pair.event) and _lasts(pair.event)
        if (int(pair.a is None), pair.record.model) in shared
        if any(value.decides for value in pair.event.values)
    }


def _is_in_model(event: Event) -> bool:
    return fact(event, SlotName.LAST_READ) is not None


def _lasts(event: Event) -> bool:
    return fact(event, SlotName.FREED_IN) is None


@dataclass(eq=False)
class _Group:
    """One module's own final state, or all that one call saved or loaded."""

    offset: int
    events: list[Event] = field(default_factory=list)

    def step(self, name: str) -> int | None:
        number = _number(self.events[0], name)
        return None if number is None else number + self.offset

    @cached_property
    def bits(self) -> Hashable:
        """Of what can decide in it, whatever the names."""
        return tuple(_bits(each) for each in self.events if _is_result(each))

    @cached_property
    def keys(self) -> frozenset[str]:
        return frozenset(each.record.name for each in self.events if _is_result(each))

    @cached_property
    def shapes(self) -> Hashable:
        """Of what can decide in it, in any order."""
        return frozenset(Counter(_shapes(e) for e in self.events if _is_result(e)).items())

    @cached_property
    def layout(self) -> Hashable:
        free_form = EXTRA_STATE, PACKED_WEIGHTS
        held = (each for each in self.events if not each.record.name.startswith(free_form))
        return tuple(v.slot.shape for each in held for v in each.values if v.is_output)

    @property
    def place(self) -> Hashable:
        return self.events[0].record.model, self.events[0].record.module

    @property
    def last_read(self) -> int | None:
        value = fact(self.events[0], SlotName.LAST_READ)
        return None if value is None else value.digest

    @property
    def is_idle(self) -> bool:
        return fact(self.events[0], SlotName.IDLE) is not None

    @property
    def lasts(self) -> bool:
        return _lasts(self.events[0])


def _is_result(event: Event) -> bool:
    outputs = [value.slot for value in event.values if value.is_output]
    is_state = event.record.kind is Kind.FINAL
    return any(s.name != SlotName.RNG and (is_state or s.role is not Role.VALUE) for s in outputs)


def _groups(events: list[Event], offset: int) -> list[_Group]:
    numbered = groupby(events, key=lambda event: _number(event, SlotName.NUMBER))
    return [_Group(offset, list(members)) for _, members in numbered]


def _name(event: Event) -> Hashable:
    return event.record.name


_TENSOR_KEYS: list[Key[Event]] = [lambda event: (_name(event), _bits(event)), _name, _bits]


def _keys_for(a: _Group | None, b: _Group | None, is_renamed: bool) -> list[Key[Event]]:
    """A checkpoint's tensors pair by their keys, unless a renamed module has changed those."""
    if a is None or b is None or a.shapes != b.shapes:
        return [_name]
    if a.keys == b.keys and not (is_renamed and a.bits == b.bits):
        return [_name]

    def of_results(key: Key[Event]) -> Key[Event]:
        return lambda event: key(event) if _is_result(event) else None

    return [_TENSOR_KEYS[0], of_results(_bits), _name, of_results(_shapes)]


def _match(
    a: Sequence[T], b: Sequence[T], keys: Iterable[Key[T] | tuple[Key[T], Key[T]]]
) -> list[tuple[T | None, T | None]]:
    """Pair by each key in turn, in order among equals. A tuple has a key for each side."""
    partners: dict[int, int] = {}
    taken: set[int] = set()
    for key in keys:
        if len(partners) == min(len(a), len(b)):
            break
        of_a, of_b = key if isinstance(key, tuple) else (key, key)
        waiting: dict[Hashable, deque[int]] = defaultdict(deque)
        for at, each in enumerate(b):
            if at not in taken and (value := of_b(each)) is not None:
                waiting[value].append(at)
        for at, each in enumerate(a):
            if at not in partners and (others := waiting.get(of_a(each))):
                partners[at] = others.popleft()
                taken.add(partners[at])
    ours = [(each, b[partners[at]] if at in partners else None) for at, each in enumerate(a)]
    return [*ours, *((None, each) for at, each in enumerate(b) if at not in taken)]


def _match_checkpoints(
    a: list[_Group], b: list[_Group]
) -> list[tuple[_Group | None, _Group | None]]:
    """Two are the same checkpoint only if as many updates came before them."""

    def after_as_many(key: Key[_Group]) -> Key[_Group]:
        return lambda each: (each.step(SlotName.UPDATES), key(each))

    def line(each: _Group) -> Hashable:
        return each.events[0].record.source

    keys: list[Key[_Group]] = [
        lambda each: (line(each), each.keys, each.bits),
        lambda each: (line(each), each.keys),
        lambda each: (each.keys, each.bits),
        lambda each: each.keys,
        line,
        lambda each: (each.shapes,),
    ]
    return _match(a, b, map(after_as_many, keys))


def _match_modules(a: list[_Group], b: list[_Group]) -> list[tuple[_Group | None, _Group | None]]:
    """By bits before names, which a wrapper or one more copy of the model changes.

    An idle module pairs last, so that it cannot stand in for one that counts.
    """

    def if_read(key: Key[_Group]) -> Key[_Group]:
        return lambda g: None if g.last_read is None else (g.last_read, g.lasts, key(g))

    def counting(key: Key[_Group]) -> Key[_Group]:
        return lambda each: None if each.is_idle else key(each)

    def idle(key: Key[_Group]) -> Key[_Group]:
        return lambda each: key(each) if each.is_idle else None

    def bits(each: _Group) -> Hashable:
        return each.bits

    def placed_bits(each: _Group) -> Hashable:
        return each.place, each.bits

    keys: list[Key[_Group] | tuple[Key[_Group], Key[_Group]]] = [
        # Equal steps leave equal bits, so those tell which module is which.
        if_read(placed_bits),
        if_read(bits),
        if_read(lambda each: each.place),
        counting(if_read(lambda each: each.layout)),
        counting(lambda each: each.last_read),
        counting(placed_bits),
        counting(bits),
        counting(lambda each: each.place if each.lasts and each.last_read is not None else None),
        *((counting(of_a), counting(of_b)) for of_a, of_b in _same_origin()),
        idle(placed_bits),
        idle(bits),
        bits,
        *((counting(of_a), idle(of_b)) for of_a, of_b in _same_origin()),
        *((idle(of_a), counting(of_b)) for of_a, of_b in _same_origin()),
        # Each run kept a copy of another step.
        counting(lambda each: (each.layout, each.place) if each.lasts else None),
        counting(lambda each: each.layout if each.lasts else None),
    ]
    return [each for each in _match(a, b, keys) if any(g and not g.is_idle for g in each)]


def _same_origin() -> Iterator[tuple[Key[_Group], Key[_Group]]]:
    """Keys for modules of one layout that the runs built at the same point."""

    def built(shift: int | None, *, lasting: bool = True) -> Key[_Group]:
        def key(each: _Group) -> Hashable:
            step = each.step(SlotName.BUILT_IN)
            if each.lasts is not lasting or (shift is None) != (step is None):
                return None
            return each.layout, None if step is None or shift is None else step + shift

        return key

    def lasting(each: _Group) -> Hashable:
        return (each.layout, None) if each.lasts else None

    def named(key: Key[_Group]) -> Key[_Group]:
        return lambda each: None if (found := key(each)) is None else (found, each.place)

    for of_a, of_b in (
        (built(None), built(None)),
        (built(0), built(0)),
        (built(0, lasting=False), built(0, lasting=False)),
        # An eval pass ends a step sooner, and a resumed run builds all before its first.
        (built(1), built(0)),
        (built(0), built(1)),
        (lasting, built(None)),
        (built(None), lasting),
    ):
        yield named(of_a), named(of_b)
        yield of_a, of_b


def _pair(a: Event | None, b: Event | None, position: int) -> Pair:
    ours, theirs = (side.values if side else [] for side in (a, b))
    keys: list[Key[Value]] = [lambda value: (value.is_output, value.slot.name)]
    # A quantized or sparse tensor is read in parts, which have other names than a dense one.
    values = _match(ours, theirs, [*keys, lambda value: value.decides or None])
    # The number only sets a side's groups apart.
    values = [both for both in values if not any(v and _is_bookkeeping(v) for v in both)]
    differing = [(x, y) for x, y in values if x and y and x.is_output and _differ(x, y)]
    return Pair(a, b, position, values, differing)


def _is_bookkeeping(value: Value) -> bool:
    return not value.is_output and value.slot.name in (SlotName.NUMBER, SlotName.LAST_READ)


def _differ(a: Value, b: Value) -> bool:
    """A shard and the gathered whole of it cannot be compared."""
    is_sharded = a.slot.placement is not None or b.slot.placement is not None
    return a.differs_from(b) and not (is_sharded and a.slot.shape != b.slot.shape)
