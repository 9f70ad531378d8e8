"""Counts the weights and outputs that were compared, and names those that were not."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tracetui.trace.records import Kind, Phase, Record, Role, Step
from tracetui.trace.selections import name_matches
from tracetui.trace.vocabulary import PLAIN_TENSORS, SlotName

from ..result import Omission, OmissionReason, TensorCoverage
from ..step.align import TENSOR_KINDS, Pair, align
from ..step.events import StepSource, Value, events_of
from .weights import Name, Reading, Weight, count_elements, is_weight, name_of, reading_of, spelled

_READ_KINDS = TENSOR_KINDS | {Kind.INPUT, Kind.OUTPUT, Kind.LOSS, Kind.MARK, Kind.SAVE}


class _Gap(NamedTuple):
    name: Name
    reason: OmissionReason
    side: str | None
    is_needed: bool


def _is_compared(a: Value | None, b: Value | None) -> bool:
    return a is not None and b is not None and a.slot.role is b.slot.role is Role.TENSOR


class Tally:
    """Takes the pairs of some steps of one rank after another, in any order within a rank."""

    def __init__(self) -> None:
        self._weights: dict[Name, Weight] = defaultdict(Weight)
        self._latest: dict[Name, tuple[tuple[int, bool], Pair]] = {}  # of the present rank
        self._latest_shared: dict[Name, tuple[tuple[int, bool], Pair]] = {}
        self._bits_alone: dict[Name, tuple[int, ...]] = {}  # as one run alone was seen to hold it
        self._trained_alone: set[Name] = set()
        self._with_gradient: set[Name] = set()
        self._with_elements: set[Name] = set()  # seen whole while its module ran
        self._trainable_models: set[str | None] = set()  # called with gradients enabled
        self._calls: set[tuple[str | None, str | None]] = set()  # outermost
        self._outputs: dict[Name, int] = {}  # the elements of each
        self._unread_outputs: set[tuple[str | None, str | None]] = set()
        self._lone_calls: dict[tuple[str | None, str | None], str] = {}  # with the side
        self._lone_outputs: dict[tuple[str | None, str | None], str] = {}  # the side without
        self._saved: dict[str, tuple[int, int]] = {}  # by key: the digest and the elements
        self._state_digests: set[int] = set()
        self._has_backward = self._has_loss = self._has_marks = self._has_marked_tensor = False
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
            name_of(record) in self._weights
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
                # An optimizer may hold a weight that it never steps, or that it is done with.
                if record.outputs and (pair.is_shared or record.kind is not Kind.OPTIMIZER_STATE):
                    self._with_gradient.add(name_of(record))
                    if record.kind is Kind.GRADIENT and not pair.is_shared:
                        self._trained_alone.add(name_of(record))
            elif record.kind is Kind.INPUT:
                self._add_call(pair)
            elif record.kind is Kind.LOSS:
                self._has_backward = True
                self._has_loss |= any(_is_compared(*both) for both in pair.values)
            elif record.kind is Kind.SAVE:
                for a, b in pair.values:
                    if a and a.decides and _is_compared(a, b):
                        self._saved[record.name] = a.digest, math.prod(a.slot.shape)
            elif record.kind is Kind.MARK or (
                record.kind is Kind.OUTPUT and (record.model, record.module) in self._calls
            ):
                self._add_outputs(pair)

    def _add_weight(self, moment: tuple[int, bool], pair: Pair, whole: bool) -> None:
        name = name_of(pair.record)
        weight, earlier = self._weights[name], self._latest.get(name)
        is_read = reading_of(pair.record.outputs) is Reading.READ
        if is_read:
            self._with_elements.add(name)
        if not pair.is_shared:
            bits = tuple(value.digest for value in pair.event.values)
            if self._bits_alone.setdefault(name, bits) != bits:
                self._trained_alone.add(name)
        elif moment >= self._latest_shared.get(name, (moment,))[0]:
            self._latest_shared[name] = moment, pair
        if earlier is not None:
            if is_read and reading_of(earlier[1].record.outputs) is Reading.READ:
                ours, theirs = ([v.digest for v in p.event.values] for p in (pair, earlier[1]))
                weight.has_changed |= ours != theirs
            # After the last step a weight may be freed, or be held by one trace alone.
            if moment < earlier[0] or not (whole or (is_read and pair.is_shared)):
                return
        self._latest[name] = moment, pair

    def _add_call(self, pair: Pair) -> None:
        record = pair.record
        for slot in record.inputs:
            if slot.role is Role.HELD and 0 not in slot.shape:
                self._with_elements.add((record.model, record.module, slot.name))
        if (flag := pair.event.added(SlotName.GRAD_ENABLED)) is None:
            return
        if flag.digest:
            self._trainable_models.add(record.model)
        if pair.is_shared:
            self._calls.add((record.model, record.module))
        else:
            self._lone_calls[record.model, record.module] = "A" if pair.a else "B"

    def _add_outputs(self, pair: Pair) -> None:
        record = pair.record
        is_mark = record.kind is Kind.MARK
        if not (is_mark or pair.is_shared):
            self._lone_outputs[record.model, record.module] = "B" if pair.a else "A"
        for a, b in pair.values:
            if a is None or b is None:
                continue
            if Role.UNREAD in (a.slot.role, b.slot.role):
                self._unread_outputs.add((record.model, record.module))
            elif _is_compared(a, b) or is_mark:
                self._has_marks |= is_mark
                self._has_marked_tensor |= is_mark and _is_compared(a, b)
                name = record.model, record.module, f"{record.name} {a.slot.name}"
                self._outputs[name] = math.prod(a.slot.shape)

    def end_rank(self) -> None:
        """Each weight counts as it was last seen on this rank."""
        for name, (_, pair) in self._latest.items():
            weight = self._weights[name]
            # A model that the script is done with stays until the collector gets to it.
            if not pair.is_shared and name not in self._trained_alone:
                pair = self._latest_shared.get(name, (None, pair))[1]
            if pair.a is None or pair.b is None:
                weight.omitted[Reading.UNPAIRED] = "A" if pair.a else "B"
                continue
            ours, theirs = (reading_of(side.record.outputs) for side in (pair.a, pair.b))
            if ours is theirs is Reading.READ:
                self._state_digests.update(value.digest for value in pair.a.values)
                count_elements(weight, pair.a.values)
            elif ours is theirs:
                weight.omitted[ours] = None
            else:
                weight.omitted[Reading.UNREAD] = "B" if ours is Reading.READ else "A"
        self._latest, self._latest_shared, self._bits_alone = {}, {}, {}

    def result(
        self, ignore: Sequence[str] = (), older: str | None = None, *, needs_steps: bool = True
    ) -> TensorCoverage:
        """`older` is the side whose format holds less.

        Without `needs_steps`, the weights alone are the proof, and all of them are needed.
        """
        weights = self._weights
        trained = {name for name in weights if self._is_trained(name)}
        trains = self._has_backward or bool(self._with_gradient)
        read = {name for name, weight in weights.items() if weight.elements}
        gaps = list(self._weight_gaps(trained, read, older, needs_all=not needs_steps))
        read -= {gap.name for gap in gaps}
        # Saving the weights that are counted already adds nothing.
        saved = [size for bits, size in self._saved.values() if bits not in self._state_digests]
        has_result = bool(saved or (read & trained if needs_steps else read))
        has_result |= self._has_marks if trains else bool(self._outputs)
        has_result |= any(gap.reason is OmissionReason.NOT_RECORDED for gap in gaps)
        gaps += [] if trains else self._output_gaps(older)

        several = len({name[0] for name in weights}) > 1
        omitted: dict[tuple[OmissionReason, str | None, bool], list[str]] = defaultdict(list)
        for name, reason, side, is_needed in gaps:
            key = reason, side, is_needed and not _is_waived(name, ignore)
            omitted[key].append(spelled(name, several))
        omissions = (Omission(*key, tuple(dict.fromkeys(names))) for key, names in omitted.items())
        return TensorCoverage(
            weights=len(read),
            elements=sum(weights[name].elements for name in read),
            trained_weights=len(read & trained),
            outputs=len(self._outputs) + len(saved),
            output_elements=sum(self._outputs.values()) + sum(saved),
            trains=trains,
            has_result=has_result,
            not_compared=tuple(sorted(omissions, key=lambda each: not each.is_needed)),
        )

    def _weight_gaps(
        self, trained: set[Name], read: set[Name], older: str | None, *, needs_all: bool
    ) -> Iterator[_Gap]:
        # Flat partitions and master copies: the modules' own weights then get no gradient.
        trains_copies = any(module is None for _, module, _ in trained)
        for name, weight in self._weights.items():
            may_stand_in = trains_copies or not read or name in self._with_elements
            for reading, side in weight.omitted.items():
                is_needed = needs_all or name in trained
                if reading is Reading.UNPAIRED:
                    is_plain = name[0] == PLAIN_TENSORS and name[1] is None
                    if is_plain and older not in (None, side) and self._has_loss:
                        yield _Gap(name, OmissionReason.NOT_RECORDED, older, False)
                    else:
                        yield _Gap(name, OmissionReason.UNPAIRED, side, is_needed)
                elif reading is Reading.META and name not in read:
                    yield _Gap(name, OmissionReason.UNREAD, side, is_needed)
                elif reading is Reading.UNREAD or (
                    reading is Reading.EMPTY
                    and name not in read
                    and (may_stand_in or _is_usual(name))
                ):
                    # Whether it is trained cannot be seen either.
                    is_needed = is_needed or self._has_backward or bool(trained)
                    is_needed |= side is not None and side == older
                    yield _Gap(name, OmissionReason.UNREAD, side, is_needed)

    def _output_gaps(self, older: str | None) -> Iterator[_Gap]:
        """A model that one run alone calls is an extra pass, unless the other has one too."""
        answered = {name[:2] for name in self._outputs} - self._unread_outputs
        lone = {call: side for call, side in self._lone_calls.items() if call not in self._calls}
        unpaired = lone.keys() if len(set(lone.values())) > 1 else set()
        for model, module in sorted((self._calls - answered) | unpaired, key=str):
            # With gradients enabled, the first release's step level had results only as marks.
            side = older if self._lone_outputs.get((model, module)) == older else None
            is_needed = not (side and self._has_marked_tensor)
            yield _Gap((model, module, ""), OmissionReason.NO_OUTPUT, side, is_needed)

    def _is_trained(self, name: Name) -> bool:
        """An average that one run alone keeps changes too, but no gradient ever reaches it."""
        weight = self._weights[name]
        may_learn = name[0] in self._trainable_models or Reading.UNPAIRED not in weight.omitted
        return name in self._with_gradient or (weight.has_changed and may_learn)


def _is_usual(name: Name) -> bool:
    """Scripts keep an empty parameter to ask for its device, but never under these names."""
    return "weight" in name[2] or "bias" in name[2]


def _is_waived(name: Name, ignore: Sequence[str]) -> bool:
    return any(name_matches(spelled(name, each), ignore) for each in (False, True))
