"""Counts the weights and outputs that were compared, and names those that were not."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from tracetui.trace.records import Kind, Phase, Record, Role, Slot, Step
from tracetui.trace.selections import name_matches
from tracetui.trace.vocabulary import SlotName, StateType, is_scaler_state, state_type

from .result import Omission, OmissionReason, Remark, RemarkCode, TensorCoverage
from .step.align import TENSOR_KINDS, Pair, align
from .step.events import StepSource, Value, events_of

_Name = tuple[str | None, str | None, str]  # model, module, tensor
_WEIGHTS = (StateType.PARAMETER, StateType.UNOWNED)
_READ_KINDS = TENSOR_KINDS | {Kind.INPUT, Kind.OUTPUT, Kind.LOSS, Kind.MARK}
_BLOCKING_CODES = {
    OmissionReason.UNREAD: RemarkCode.WEIGHTS_UNREAD,
    OmissionReason.UNPAIRED: RemarkCode.WEIGHTS_UNPAIRED,
    OmissionReason.NOT_RECORDED: RemarkCode.OUTPUTS_NOT_COMPARED,
}


class _Reading(Enum):
    READ = auto()
    META = auto()  # it has no bits here, but another rank may hold them
    EMPTY = auto()  # truly, or as the stand-in of a weight that is sharded elsewhere
    UNREAD = auto()
    UNPAIRED = auto()


@dataclass(slots=True)
class _Weight:
    """What is known of one weight, over all ranks."""

    omitted: dict[_Reading, str | None] = field(default_factory=dict)  # with the side
    parts: set[tuple[int, int]] = field(default_factory=set)  # elements, digest: copies count once
    whole: int = 0  # elements, where a placement says so
    has_changed: bool = False

    @property
    def elements(self) -> int:
        return max(self.whole, sum(elements for elements, _ in self.parts))


def is_weight(record: Record) -> bool:
    """A parameter or a tensor that an optimizer holds, and not a second name for one."""
    slot = record.outputs[0] if record.kind is Kind.STATE and record.outputs else None
    if slot is None or slot.role is Role.VALUE or is_scaler_state(record):
        return False
    return state_type(record, slot) in _WEIGHTS


def _name_of(record: Record) -> _Name:
    return record.model, record.module, record.name


def _reading(slots: Sequence[Slot]) -> _Reading:
    if any(slot.device == "meta" for slot in slots):
        return _Reading.META
    if any(slot.role is Role.UNREAD for slot in slots):
        return _Reading.UNREAD
    is_empty = all(slot.shape == (0,) and slot.placement is None for slot in slots)
    return _Reading.EMPTY if is_empty else _Reading.READ


def _is_compared(a: Value | None, b: Value | None) -> bool:
    return a is not None and b is not None and a.slot.role is b.slot.role is Role.TENSOR


class Tally:
    """Takes the pairs of some steps of one rank after another, in any order within a rank."""

    def __init__(self) -> None:
        self._weights: dict[_Name, _Weight] = defaultdict(_Weight)
        self._latest: dict[_Name, tuple[tuple[int, bool], Pair]] = {}  # of the present rank
        self._with_gradient: set[_Name] = set()
        self._with_elements: set[_Name] = set()  # seen whole while its module ran
        self._trainable_models: set[str | None] = set()  # called with gradients enabled
        self._calls: set[tuple[str | None, str | None]] = set()  # outermost
        self._outputs: dict[_Name, int] = {}  # the elements of each
        self._unread_outputs: set[tuple[str | None, str | None]] = set()
        self._has_backward = self._has_marks = False
        self._states: set[int] = set()

    def is_new_state(self, state_hash: int) -> bool:
        """False for a further rank whose weights are those of one that was counted."""
        is_new = state_hash not in self._states or not self._with_gradient
        self._states.add(state_hash)
        return is_new

    def knows(self, step: Step) -> bool:
        """Whether a further rank's step holds only readable parts of weights already counted."""
        weights = [record for record in step.records if is_weight(record)]
        return bool(weights) and all(
            _name_of(record) in self._weights
            and all(slot.placement and slot.role is Role.TENSOR for slot in record.outputs)
            for record in weights
        )

    def add_equal(self, source: StepSource, step: Step, *, whole: bool) -> None:
        """A step that the index proves equal, so one side speaks for both."""

        def wanted(record: Record) -> bool:
            return record.kind in _READ_KINDS and record.level <= step.level

        events = events_of(source, step, wanted)
        self.add(step.number, align(events, events), whole=whole)

    def add(self, number: int, pairs: Iterable[Pair], *, whole: bool) -> None:
        for pair in pairs:
            record = pair.record
            if record.kind is Kind.OP:
                continue
            if record.kind is Kind.STATE:
                if is_weight(record):
                    self._add_weight((number, record.phase is not Phase.INIT), pair, whole)
            elif record.kind in TENSOR_KINDS:
                if record.outputs:  # an optimizer may hold a weight that it never steps
                    self._with_gradient.add(_name_of(record))
            elif record.kind is Kind.INPUT:
                self._add_call(pair)
            elif record.kind is Kind.LOSS:
                self._has_backward = True
            elif record.kind is Kind.MARK or (
                record.kind is Kind.OUTPUT and (record.model, record.module) in self._calls
            ):
                self._add_outputs(pair)

    def _add_weight(self, moment: tuple[int, bool], pair: Pair, whole: bool) -> None:
        name = _name_of(pair.record)
        weight, earlier = self._weights[name], self._latest.get(name)
        is_read = _reading(pair.record.outputs) is _Reading.READ
        if is_read:
            self._with_elements.add(name)
        if earlier is not None:
            if is_read and _reading(earlier[1].record.outputs) is _Reading.READ:
                ours, theirs = ([v.digest for v in p.event.values] for p in (pair, earlier[1]))
                weight.has_changed |= ours != theirs
            # After the last step a weight may be freed, or be held by one trace alone.
            if moment < earlier[0] or not (whole or (is_read and pair.is_shared)):
                return
        self._latest[name] = moment, pair

    def _add_call(self, pair: Pair) -> None:
        record = pair.record
        for slot in record.inputs:
            if slot.role is Role.HELD and math.prod(slot.shape):
                self._with_elements.add((record.model, record.module, slot.name))
        if (flag := pair.event.added(SlotName.GRAD_ENABLED)) is None:
            return
        if flag.digest:
            self._trainable_models.add(record.model)
        if pair.is_shared:
            self._calls.add((record.model, record.module))

    def _add_outputs(self, pair: Pair) -> None:
        record = pair.record
        is_mark = record.kind is Kind.MARK
        for a, b in pair.values:
            if a is None or b is None:
                continue
            if Role.UNREAD in (a.slot.role, b.slot.role):
                self._unread_outputs.add((record.model, record.module))
            elif _is_compared(a, b) or is_mark:
                self._has_marks |= is_mark
                name = record.model, record.module, f"{record.name} {a.slot.name}"
                self._outputs[name] = math.prod(a.slot.shape)

    def end_rank(self) -> None:
        """Each weight counts as it was last seen on this rank."""
        for name, (_, pair) in self._latest.items():
            weight = self._weights[name]
            if pair.a is None or pair.b is None:
                weight.omitted[_Reading.UNPAIRED] = "A" if pair.a else "B"
                continue
            ours, theirs = (_reading(side.record.outputs) for side in (pair.a, pair.b))
            if ours is theirs is _Reading.READ:
                _count_elements(weight, pair.a.values)
            elif ours is theirs:
                weight.omitted[ours] = None
            else:
                weight.omitted[_Reading.UNREAD] = "B" if ours is _Reading.READ else "A"
        self._latest = {}

    def result(self, ignore: Sequence[str] = (), *, needs_steps: bool = True) -> TensorCoverage:
        """Without `needs_steps`, the weights alone are the proof, and all of them are needed."""
        weights = self._weights
        trained = {name for name in weights if self._is_trained(name)}
        # Flat partitions and master copies: the modules' own weights then get no gradient.
        trains_copies = any(module is None for _, module, _ in trained)
        read = {name for name, weight in weights.items() if weight.elements}
        omitted: dict[tuple[OmissionReason, str | None, bool], list[_Name]] = defaultdict(list)
        for name, weight in weights.items():
            for reading, side in weight.omitted.items():
                is_needed = name in trained or not needs_steps
                if reading in (_Reading.META, _Reading.EMPTY) and name in read:
                    continue
                if reading is _Reading.EMPTY and not (
                    trains_copies or not read or name in self._with_elements or _is_usual(name)
                ):
                    continue
                if reading in (_Reading.EMPTY, _Reading.UNREAD):
                    is_needed |= self._has_backward or bool(trained)
                is_unpaired = reading is _Reading.UNPAIRED
                reason = OmissionReason.UNPAIRED if is_unpaired else OmissionReason.UNREAD
                omitted[reason, side, is_needed and not _is_waived(name, ignore)].append(name)
        read -= {name for names in omitted.values() for name in names}

        trains = self._has_backward or bool(self._with_gradient)
        if not trains:
            answered = {name[:2] for name in self._outputs} - self._unread_outputs
            for model, module in sorted(self._calls - answered, key=str):
                name = model, module, ""
                omitted[OmissionReason.NOT_RECORDED, None, not _is_waived(name, ignore)] += [name]
        has_result = self._has_marks if trains else bool(self._outputs)
        has_result |= bool(read & trained if needs_steps else read)
        several = len({name[0] for name in weights}) > 1
        omissions = (
            Omission(*key, tuple(dict.fromkeys(_spelled(name, several) for name in names)))
            for key, names in omitted.items()
        )
        return TensorCoverage(
            weights=len(read),
            elements=sum(weights[name].elements for name in read),
            trained_weights=len(read & trained),
            outputs=len(self._outputs),
            output_elements=sum(self._outputs.values()),
            trains=trains,
            has_result=has_result,
            not_compared=tuple(sorted(omissions, key=lambda each: not each.is_needed)),
        )

    def _is_trained(self, name: _Name) -> bool:
        """An average that one run alone keeps changes too, but no gradient ever reaches it."""
        weight = self._weights[name]
        may_learn = name[0] in self._trainable_models or _Reading.UNPAIRED not in weight.omitted
        return name in self._with_gradient or (weight.has_changed and may_learn)


def _count_elements(weight: _Weight, values: list[Value]) -> None:
    whole = 0
    for value in values:
        elements, placement = math.prod(value.slot.shape), value.slot.placement
        if placement is None:
            weight.parts.add((elements, hash((value.slot.name, value.digest))))
            continue
        whole += math.prod(placement.whole)
        if elements and not any(placement.offsets) and not placement.start:
            weight.parts.add((math.prod(placement.whole), hash((value.slot.name, value.digest))))
    weight.whole = max(weight.whole, whole)


def _is_usual(name: _Name) -> bool:
    """Scripts keep an empty parameter to ask for its device, but never under these names."""
    return "weight" in name[2] or "bias" in name[2]


def _spelled(name: _Name, with_model: bool) -> str:
    model, module, tensor = name
    parts = model if with_model or module is None or not tensor else None, module, tensor
    return ".".join(filter(None, parts))


def _is_waived(name: _Name, ignore: Sequence[str]) -> bool:
    return any(name_matches(_spelled(name, each), ignore) for each in (False, True))


def coverage_of_copies(copies: list[dict[int, Value]], records: Sequence[Record]) -> TensorCoverage:
    """Of one trace alone: the tensors that several ranks hold, and one rank's last records."""
    weights: dict[_Name, _Weight] = defaultdict(_Weight)
    for value in (next(iter(each.values())) for each in copies):
        if is_weight(value.event.record):
            _count_elements(weights[_name_of(value.event.record)], [value])
    trained = {_name_of(record) for record in records if record.kind is Kind.GRADIENT}
    omitted: dict[bool, list[str]] = defaultdict(list)
    for record in filter(is_weight, records):
        if _name_of(record) not in weights:
            is_lost = _reading(record.outputs) is _Reading.UNREAD
            omitted[is_lost].append(_spelled(_name_of(record), False))
    reasons = {True: OmissionReason.UNREAD, False: OmissionReason.NO_COPY}
    return TensorCoverage(
        weights=len(weights),
        elements=sum(weight.elements for weight in weights.values()),
        trained_weights=len(trained & weights.keys()),
        trains=bool(trained),
        has_result=bool(copies),
        not_compared=tuple(Omission(reasons[k], "A", k, tuple(v)) for k, v in omitted.items()),
    )


def coverage_problems(coverage: TensorCoverage) -> Iterator[Remark]:
    """What `identical` needs and the comparison lacks."""
    needed = [each for each in coverage.not_compared if each.is_needed]
    for each in needed:
        yield Remark(_BLOCKING_CODES[each.reason], each.side, names=each.names)
    if not (needed or coverage.has_result):
        trains = coverage.trains
        yield Remark(RemarkCode.NO_TRAINED_WEIGHTS if trains else RemarkCode.NOTHING_COMPARED)
