"""Finds the differences that were not seen to feed anything that decides.

Below kernel level nothing says what read a tensor. So only what lies beside the model can be idle:
a field of the batch, an argument of the model, and a call of a module that holds no state or only
counts what it is fed. They count after all if something that they may have fed differs.
"""

import math
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from functools import cached_property

from tracetui.trace.records import STATE_KINDS, Kind, Level, Phase, Record, Role
from tracetui.trace.vocabulary import SlotName, StateType, split_name, state_type

from .align import Pair
from .collectives import COLLECTIVE_KINDS
from .events import Event, Value, is_end_state
from .origin import Origin, OriginKind
from .twins import ModuleName, enclosing

_Difference = tuple[Value, Value]
_TRAINING_KINDS = (Kind.LOSS, Kind.GRADIENT)
_BACKWARD_KINDS = (Kind.GRAD_OUTPUT, Kind.GRAD_INPUT)


def idle_keys(value: Value) -> tuple[Hashable, Hashable]:
    """The same for this value in every step, and the same for all values of its model."""
    record = value.event.record
    return (record.kind, record.model, record.module, value.slot.name), record.model


def _bits(difference: _Difference) -> tuple[int, int]:
    return difference[0].digest, difference[1].digest


def _tensors(pair: Pair) -> list[_Difference]:
    return [both for both in pair.differing if both[0].slot.role is Role.TENSOR]


def _has_equal_tensor(pair: Pair) -> bool:
    """Under any name: one more field in a tuple moves those after it."""
    ours, theirs = (
        {(v.digest, v.slot.dtype, v.slot.shape) for v in side if v and v.slot.role is Role.TENSOR}
        for side in ([both[at] for both in pair.values] for at in (0, 1))
    )
    return not ours.isdisjoint(theirs)


def _holds_state(record: Record) -> bool:
    if record.kind is Kind.FINAL:  # of a model that came and went in mid-run
        return any(slot.name != SlotName.UNSAVED_BUFFER for slot in record.outputs)
    types = (state_type(record, slot) for slot in record.outputs)
    return record.kind is Kind.STATE and any(t is not StateType.UNSAVED_BUFFER for t in types)


def _is_counter(record: Record) -> bool:
    """Whether this state is a buffer of one number."""
    return all(s.name == SlotName.BUFFER and math.prod(s.shape) == 1 for s in record.outputs)


def _is_list(record: Record) -> bool:
    return all(s.name == SlotName.BUFFER and len(s.shape) <= 1 for s in record.outputs)


def _is_unsaved(value: Value) -> bool:
    return value.state_type is StateType.UNSAVED_BUFFER


def _is_fed(entry: Pair) -> bool:
    """Whether a call's arguments differ."""
    given = (a for a, _ in entry.differing if a.slot.role is not Role.HELD)
    return any(value is not value.event.added(SlotName.RNG) for value in given)


def _are_scalars(values: Iterable[Value]) -> bool:
    return all(math.prod(value.slot.shape) == 1 for value in values)


class Idle:
    """`values` are A's side of those differences, and `ops` the ops that feed nothing else.

    `before` gives the `idle_keys` of the step before, or None if that is not looked at.
    """

    def __init__(
        self,
        pairs: list[Pair],
        wrapped: Container[str | None],
        before: Callable[[], Container[Hashable] | None],
    ) -> None:
        self._pairs = pairs
        self._outside = [pair for pair in pairs if pair.record.kind is not Kind.OP]
        shared = {pair.record.kind for pair in self._outside if pair.is_shared}
        self._trains = not shared.isdisjoint(_TRAINING_KINDS)
        self._has_model = bool(shared - {Kind.BATCH, Kind.CONTEXT})
        self.values: set[Value] = set()
        self.ops: set[Event] = set()
        groups = [*self._fields(), *self._side_calls(), *self._totals(before)]
        self._wrappers = list(self._wrapper_edges(wrapped))
        while groups or self._wrappers:
            self.values = {a for group in (*groups, self._wrappers) for a, _ in group}
            self.ops = self._ops_for_them_alone()
            if len(unused := self._unused(groups)) == len(groups):
                return
            groups = unused
        self.values, self.ops = set(), set()

    def _fields(self) -> Iterator[list[_Difference]]:
        """Of a batch or of a model's arguments, where others beside them are equal."""
        known: set[tuple[int, int]] = set()
        for pair in self._outside if self._has_model else ():
            record = pair.record
            if record.kind not in (Kind.BATCH, Kind.INPUT) or not pair.differing:
                continue
            for both in _tensors(pair) if _has_equal_tensor(pair) else ():
                name = split_name(both[0].slot.name)
                is_named = bool(name.path) or name.stem != SlotName.INPUT
                is_given = record.phase is Phase.DATA and not record.nested and is_named
                if record.kind is Kind.BATCH or is_given or _bits(both) in known:
                    known.add(_bits(both))
                    yield [both]

    def _side_calls(self) -> Iterator[list[_Difference]]:
        """Calls of a module with no state, and with no gradient through it, such as a metric."""
        records = (pair.record for pair in self._outside)
        in_graph = {(r.model, r.module) for r in records if r.kind in _BACKWARD_KINDS}
        calls = list(self._calls())
        for name, call in calls:
            both = (both for pair in call for both in pair.differing if both[0].is_tensor)
            differing = [] if name in in_graph else list(both)
            if not differing or name in self._stateful or not self._stateful:
                continue
            entry, values = call[0], [a for a, _ in differing if a.slot.role is Role.TENSOR]
            is_fed = _is_fed(entry)
            tensors = (v for pair in call for v in pair.event.values if v.slot.role is Role.TENSOR)
            if is_fed and _are_scalars(tensors):
                yield differing
            elif not entry.record.nested and (self._trains or self._only_logs(calls)):
                # More than a list of figures is data, or is what a model computed.
                are_lists = all(sum(size > 1 for size in v.slot.shape) <= 1 for v in values)
                is_from_outside = is_fed and entry.record.phase is Phase.DATA
                if _are_scalars(values) or (is_from_outside and are_lists):
                    yield differing

    def _totals(
        self, before: Callable[[], Container[Hashable] | None]
    ) -> Iterator[list[_Difference]]:
        """The counters of a metric that was fed a difference, in this step or before it."""
        entries = (pair for pair in self._outside if pair.record.kind is Kind.INPUT)
        fed = {pair.record.model for pair in entries if _is_fed(pair)}
        for pair in self._outside:
            record = pair.record
            if record.kind not in (Kind.STATE, Kind.FINAL) or not pair.differing:
                continue
            is_counter = record.kind is Kind.STATE and _is_counter(record)
            if not (is_counter or record.model in self._meters):
                continue
            if (record.model, "") in self._stateful or not self._stateful:
                continue
            if record.model in fed or (earlier := before()) is None or record.model in earlier:
                yield list(pair.differing)

    def _only_logs(self, calls: list[tuple[ModuleName, list[Pair]]]) -> bool:
        """Whether training is over and no model runs. If one does, what comes of it decides."""
        if any(name in self._stateful for name, _ in calls):
            return False
        return any(record.kind in _TRAINING_KINDS for record in self._first_and_last)

    @cached_property
    def _first_and_last(self) -> list[Record]:
        """The records of A's first and last steps, and its closing ones."""
        trace = next((pair.a.trace for pair in self._outside if pair.a), None)
        steps = [trace.get(int(trace.index["step"][at])) for at in (0, -1)] if trace else []
        steps += [trace.closing()] if trace else []
        return [record for step in steps if step for record in step.records]

    @cached_property
    def _held(self) -> list[Record]:
        """The records of weights and saved buffers."""
        records = [pair.record for pair in self._outside]
        if not any(map(is_end_state, records)):  # the steps of inference hold none
            records += self._first_and_last
        return [record for record in records if _holds_state(record)]

    @cached_property
    def _meters(self) -> set[str | None]:
        """The models that are fed single numbers, and hold only buffers that are lists of them."""
        models = {record.model for record in self._held if not _is_counter(record)}
        models -= {record.model for record in self._held if not _is_list(record)}
        if not models:
            return models
        records = [*(pair.record for pair in self._outside), *self._first_and_last]
        calls = [record for record in records if record.kind is Kind.INPUT]
        given = ((r.model, s) for r in calls for s in r.inputs if s.role is Role.TENSOR)
        models -= {model for model, slot in given if math.prod(slot.shape) != 1}
        return models & {record.model for record in calls}

    @cached_property
    def _stateful(self) -> set[ModuleName]:
        """The modules with a weight or a saved buffer in them, except in models of counters."""
        held = self._held
        models = {record.model for record in held if not _is_counter(record)} - self._meters
        held = [record for record in held if record.model in models]
        return {(r.model, each) for r in held for each in enclosing(r.module or "")}

    def _calls(self) -> Iterator[tuple[ModuleName, list[Pair]]]:
        """Each shared call's boundaries, with those of the calls inside it."""
        running: list[tuple[ModuleName, list[Pair]]] = []
        for pair in self._outside:
            record = pair.record
            if record.kind not in (Kind.INPUT, Kind.OUTPUT) or not pair.is_shared:
                continue
            name = record.model, record.module or ""
            if record.kind is Kind.INPUT:
                if not record.nested:  # step level may hold no output
                    yield from running
                    running = []
                running.append((name, []))
            for _, call in running:
                call.append(pair)
            if record.kind is Kind.OUTPUT and running and running[-1][0] == name:
                yield running.pop()
        yield from running

    def _wrapper_edges(self, wrapped: Container[str | None]) -> Iterator[_Difference]:
        """A wrapper that one run alone has may prepare the inputs, or compute the loss."""
        for pair in self._outside if wrapped else ():
            record = pair.record
            is_inner_seen = record.level > Level.STEP and self._trains
            is_edge = record.kind is Kind.INPUT or (
                is_inner_seen and record.kind in (Kind.OUTPUT, *_BACKWARD_KINDS)
            )
            if is_edge and record.model in wrapped and record.module == "":
                yield from _tensors(pair)

    def _ops_for_them_alone(self) -> set[Event]:
        if len(self._outside) == len(self._pairs):
            return set()
        idle = self.values | {b for p in self._outside for a, b in p.differing if a in self.values}
        deciding = (p for p in self._outside if p.record.kind is not Kind.COLLECTIVE)
        values = (v for pair in deciding for both in pair.values for v in both if v)
        others = [v for v in values if v not in idle and not _is_unsaved(v)]
        return _ancestors(idle) - _ancestors(others)

    def _unused(self, groups: list[list[_Difference]]) -> list[list[_Difference]]:
        """Those whose bits no later record or op that counts has read."""
        positions: dict[Value, int] = {}
        last_read: dict[tuple[int, int], int] = {}
        for pair in self._pairs:
            kind = pair.record.kind
            if not pair.differing or pair.a in self.ops or kind in COLLECTIVE_KINDS:
                continue
            for both in pair.differing:
                if both[0] in self.values:
                    positions[both[0]] = pair.position
                elif both[0].decides and not _is_unsaved(both[0]):
                    last_read[_bits(both)] = pair.position
        return [
            group
            for group in groups
            if all(last_read.get(_bits(both), -1) < positions[both[0]] for both in group)
        ]

    def may_have_fed(self, first: Origin) -> bool:
        """Whether something from beside the model could explain this origin."""
        record = first.pair.record
        if first.pair.differing_arguments() and record.kind is Kind.OP:
            return True  # a number that Python took out of a tensor
        if first.kind not in (OriginKind.OBSERVED, OriginKind.INHERITED, OriginKind.ONE_SIDED):
            return False
        if record.kind in STATE_KINDS or record.kind in (Kind.UPDATE, Kind.GRAD_PARAMETER):
            return False
        if record.kind is Kind.GRAD_INPUT or (record.kind is Kind.GRAD_OUTPUT and record.module):
            return False
        if not record.nested or record.phase is not Phase.FORWARD or record.kind is Kind.LOSS:
            return True
        before = reversed(self._pairs[: first.pair.position])
        entries = (p for p in before if p.record.kind is Kind.INPUT and not p.record.nested)
        return (entry := next(entries, None)) is None or _is_fed(entry)


def _ancestors(values: Iterable[Value]) -> set[Event]:
    """The ops that wrote these values, and those that fed them."""
    found: set[Event] = set()
    pending = list(values)
    while pending:
        writer = pending.pop().writer
        if writer is not None and writer.event not in found:
            found.add(writer.event)
            pending += writer.event.values
    return found
