"""Follow a difference back through the step to the record where it began."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto

from tracetui.trace.records import Kind, Level, Role

from .align import Pair
from .collectives import COLLECTIVE_KINDS
from .events import Event, Value

# Where both sides ran ops of their own, these say least about why the bits differ.
_COPIES = frozenset({"aten.clone", "aten._to_copy", "aten.copy_"})


class OriginKind(Enum):
    COMPUTED = auto()  # the op got equal tensors and gave different ones
    ONE_SIDED = auto()  # only one run has this record
    GAP = auto()  # this record wrote equal bits, and they differed when next read
    UNWRITTEN = auto()  # memory that no recorded op filled
    INHERITED = auto()  # the op's input differed, and nothing in this step wrote it
    RECEIVED = auto()  # this rank gave a collective equal tensors, and got different ones
    OBSERVED = auto()  # first seen at this boundary; the ops before it were not recorded


@dataclass(frozen=True)
class Origin:
    """The record in which a difference began, and how."""

    pair: Pair
    kind: OriginKind
    value: Value | None = None  # the tensor in question
    reader: tuple[Value, Value] | None = None  # for a gap: where the change was seen

    @property
    def side(self) -> str:
        """Of a one-sided origin, the run that has it."""
        event = self.value.event if self.value else self.pair.event
        return "A" if event is self.pair.a else "B"

    @property
    def is_garbage(self) -> bool:
        return self.kind is OriginKind.UNWRITTEN and "empty" in self.pair.record.name


def earliest(origins: Iterable[Origin | None]) -> Origin | None:
    return min(filter(None, origins), key=lambda origin: origin.pair.position, default=None)


def _are_other_parts(a: Value, b: Value) -> bool:
    """Whether Python picked them from other places: of one split, or among the rows it selected."""
    ours, theirs = a.writer, b.writer
    while ours and theirs and ours.event.is_view and theirs.event.is_view:
        if ours.slot.name != theirs.slot.name or _numbers(ours.event) != _numbers(theirs.event):
            return True
        ours, theirs = ours.event.values[0].writer, theirs.event.values[0].writer
    return False


def _numbers(event: Event) -> list[int]:
    return [value.digest for value in event.values if value.slot.role is Role.VALUE]


class Origins:
    """The origin of every differing value, worked out in one pass in execution order."""

    def __init__(self, pairs: list[Pair]) -> None:
        self._pairs = {event: pair for pair in pairs for event in (pair.a, pair.b) if event}
        self.of_op: dict[Pair, Origin | None] = {}  # and of collectives
        self.of_value: dict[Value, Origin] = {}  # in any record but an op's
        self._of_input: dict[Value, Origin | None] = {}
        self._of_number: dict[tuple[int, int], Origin] = {}  # what .item() took out of a tensor
        # Many gradients changed at once is the script's doing, through `.data`, and not a fault.
        gradients = sum(p.record.kind is Kind.GRADIENT and bool(p.differing) for p in pairs)
        self._follows_gradients = gradients == 1
        for pair in pairs:
            if not pair.differing and pair.is_shared:
                continue
            kind = pair.record.kind
            if kind in COLLECTIVE_KINDS:
                self._add_collective(pair)
            elif kind is not Kind.OP:
                for a, b in pair.differing:
                    self.of_value[a] = self.of_value[b] = self._observed(pair, a, b)
            elif not pair.is_shared:
                self.of_op[pair] = self._passed_on(pair.event)
            else:
                origin = self.of_op[pair] = self._computed(pair)
                for a, b in pair.differing:
                    if origin and a.is_output and a.slot.role is Role.VALUE:
                        self._of_number[a.digest, b.digest] = origin

    def _add_collective(self, pair: Pair) -> None:
        sent = [self._observed(pair, a, b) for a, b in pair.differing_tensors(outputs=False)]
        outputs = pair.differing_tensors(outputs=True)
        received = Origin(pair, OriginKind.RECEIVED, outputs[0][0]) if outputs else None
        origin = self.of_op[pair] = earliest(sent) or received
        for a, b in pair.differing:
            self.of_value[a] = self.of_value[b] = origin or Origin(pair, OriginKind.OBSERVED, a)

    def of_input(self, a: Value, b: Value) -> Origin | None:
        """Where an op's or a boundary's differing tensor got its difference."""
        if a not in self._of_input:
            self._of_input[a] = self._follow(a, b)
        return self._of_input[a]

    def _follow(self, a: Value, b: Value) -> Origin | None:
        views: list[Pair] = []
        writer_a, writer_b = self._past_views(a.writer, views), self._past_views(b.writer, views)
        unequal_views = [view for view in views if not view.is_shared or view.differing_arguments()]
        unequal_views.sort(key=lambda view: not view.is_shared)
        by_view = gap = None
        if unequal_views:
            kind = OriginKind.COMPUTED if unequal_views[0].is_shared else OriginKind.ONE_SIDED
            by_view = Origin(unequal_views[0], kind)
        elif _are_other_parts(a, b):
            return None

        while writer_a and writer_b and self._pairs[writer_a.event].b is writer_b.event:
            pair = self._pairs[writer_a.event]
            if writer_a.slot.name != writer_b.slot.name:
                return by_view
            if writer_a.slot.role is Role.UNREAD:
                # `torch.load` makes a tensor with no elements, and then gives it the file's.
                if not math.prod(writer_a.slot.shape):
                    return by_view
                return by_view or Origin(pair, OriginKind.UNWRITTEN, writer_a, (a, b))
            if writer_a.differs_from(writer_b):
                return self.of_op.get(pair)
            if gap is None and math.prod(writer_a.slot.shape) >= math.prod(a.slot.shape):
                gap = Origin(pair, OriginKind.GAP, writer_a, (a, b))
            # It may have written only a part of the memory.
            writer_a, writer_b = writer_a.writer, writer_b.writer

        writers = [writer for writer in (writer_a, writer_b) if writer is not None]
        upstream = earliest(map(self._origin_of_write, writers))
        if upstream or (by_view and by_view.kind is OriginKind.COMPUTED):
            return upstream or by_view
        one_sided = [writer for writer in writers if not self._pairs[writer.event].is_shared]
        if not one_sided:
            return by_view or gap
        chosen = min(one_sided, key=lambda writer: writer.event.record.name in _COPIES)
        return Origin(self._pairs[chosen.event], OriginKind.ONE_SIDED, chosen)

    def _past_views(self, writer: Value | None, views: list[Pair]) -> Value | None:
        while writer is not None and writer.slot.role is not Role.TENSOR and writer.event.is_view:
            views.append(self._pairs[writer.event])
            writer = writer.event.values[0].writer
        return writer

    def _origin_of_write(self, writer: Value) -> Origin | None:
        pair = self._pairs[writer.event]
        differs = any(writer in both for both in pair.differing)
        return self.of_op.get(pair) if differs or not pair.is_shared else None

    def _passed_on(self, event: Event) -> Origin | None:
        """The earlier origin of a difference that an op of one side only passes on."""
        writers = [self._past_views(value.writer, []) for value in event.values]
        return earliest([self._origin_of_write(writer) for writer in writers if writer is not None])

    def _computed(self, pair: Pair) -> Origin | None:
        inputs = pair.differing_tensors(outputs=False)
        if not inputs:
            output = next((a for a, _ in pair.differing if a.is_output), None)
            numbers = [self._of_number.get((a.digest, b.digest)) for a, b in pair.differing]
            return earliest(numbers) or Origin(pair, OriginKind.COMPUTED, output)
        found = earliest([self.of_input(a, b) for a, b in inputs])
        if found is None and pair.record.level < Level.KERNEL:
            return None  # a compiled graph, after eager ops that this level does not record
        return found or Origin(pair, OriginKind.INHERITED, inputs[0][0])

    def _observed(self, pair: Pair, a: Value, b: Value) -> Origin:
        if found := self.of_input(a, b):
            return found
        earlier = [value for value in (a.seen, b.seen) if value is not None]
        for value in earlier:
            if value in self.of_value:
                return self.of_value[value]
        for value in earlier:
            before = self._pairs[value.event]
            if before.record.kind in (Kind.OUTPUT, Kind.GRAD_INPUT) and value in before.unshared:
                return Origin(before, OriginKind.ONE_SIDED, value)
        if pair.record.kind is Kind.GRADIENT and not self._follows_gradients:
            return Origin(pair, OriginKind.OBSERVED, a)
        if a.seen and b.seen and (a.seen, b.seen) in self._pairs[a.seen.event].values:
            return Origin(self._pairs[a.seen.event], OriginKind.GAP, a.seen, (a, b))
        return Origin(pair, OriginKind.OBSERVED, a)
