"""Reads a step's sketches, and adds up what a rank's microbatches and a tensor's shards hold."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import add
from typing import NamedTuple

from tracetui.trace.metadata import Setting
from tracetui.trace.records import Kind, Phase, Record, Role, Slot, Step
from tracetui.trace.sketch import Sketch
from tracetui.trace.vocabulary import (
    RecordName,
    SlotName,
    StateType,
    is_scaler_state,
    parameter_group,
    python_value,
    state_type,
    tied_to,
)

from .result import Quantity

Module = tuple[str, str]  # its model, and its name there


class Name(NamedTuple):
    """Of a parameter."""

    model: str
    module: str
    tensor: str

    @property
    def full(self) -> str:
        return f"{self.module}.{self.tensor}".lstrip(".")

    @property
    def is_unowned(self) -> bool:
        """Only an optimizer holds it."""
        return not self.module and " " in self.tensor


class SketchedTensor(NamedTuple):
    """A tensor, or the sum of several."""

    sketch: Sketch
    dtype: str
    elements: float
    digest: int
    group: str = ""  # the ranks that hold the rest of a placed shard
    position: int = 0  # of its record in the step

    def plus(self, other: "SketchedTensor") -> "SketchedTensor":
        sketch = replace(self.sketch + other.sketch, share=self.sketch.share)
        elements, digest = self.elements + other.elements, hash((self.digest, other.digest))
        return self._replace(sketch=sketch, elements=elements, digest=digest)


class BoundarySite(NamedTuple):
    """A tensor at a module's boundary, in any of its calls."""

    quantity: Quantity
    module: Module
    tensor: str
    width: int
    is_float: bool
    has_gradients: bool  # false in an eval pass, which one side may run more often


class Boundary(NamedTuple):
    record: Record
    calls: dict[int, SketchedTensor]  # by the call's number within one outermost call


class ModuleDraw(NamedTuple):
    """A module's own code drew random numbers."""

    module: Module
    position: int
    evidence: tuple[object, ...]  # equal on two sides only if they drew the same masks


Table = dict[Name, SketchedTensor]
_BOUNDARIES = {
    Kind.BATCH: Quantity.DATA,
    Kind.INPUT: Quantity.INPUT,
    Kind.OUTPUT: Quantity.OUTPUT,
    Kind.LOSS: Quantity.LOSS,
    Kind.GRAD_OUTPUT: Quantity.OUTPUT_GRADIENT,
    Kind.GRAD_INPUT: Quantity.INPUT_GRADIENT,
}
_GRADIENTS = {
    Kind.GRAD_PARAMETER: Quantity.LOCAL_GRADIENT,
    Kind.REDUCTION: Quantity.REDUCED_GRADIENT,
    Kind.GRADIENT: Quantity.GRADIENT,
}
BACKWARD = (Quantity.OUTPUT_GRADIENT, Quantity.INPUT_GRADIENT)
_SPARSE_GRADIENT = ["gradient.indices", "gradient.values"]
NO_MODULE = ("", "")


def is_float(dtype: str) -> bool:
    return "float" in dtype or "complex" in dtype


@dataclass
class RankStep:
    """One rank's step. Under `Quantity.UPDATE` are the weights at its end."""

    tables: dict[Quantity, Table] = field(default_factory=lambda: defaultdict(dict))
    boundaries: dict[BoundarySite, Boundary] = field(default_factory=dict)
    ties: dict[Name, str] = field(default_factory=dict)  # each one's first name
    unsketched: set[Name] = field(default_factory=set)
    called: dict[Module, int] = field(default_factory=dict)  # the position of its first call
    outermost: set[Module] = field(default_factory=set)
    draws: list[ModuleDraw] = field(default_factory=list)
    backward_passes: int = 0
    has_scaler: bool = False
    has_optimizer: bool = False
    first_rng: int | None = None  # as the first outermost call began
    hyperparameters: dict[str, set[Setting]] = field(default_factory=lambda: defaultdict(set))


class StepReader:
    """Adds steps to one `RankStep`: one in training, and for inference as many as fill a batch."""

    def __init__(self, tied_shapes: dict[Module, tuple[int, ...]]) -> None:
        self.found = RankStep()
        self._tied_shapes = tied_shapes  # kept from step to step
        self._shapes: dict[tuple[str, str], tuple[int, ...]] = {}
        self._position = 0
        self._has_gradients = True
        self._calls: Counter[Module] = Counter()
        self._open: list[tuple[Module, str]] = []
        self._rng: int | None = None
        self._reduced: set[Name] = set()

    def add(self, step: Step) -> None:
        start = 0
        for record in step.records:
            slots = list(enumerate(record.inputs + record.outputs, start))
            start += len(slots)
            self._position += 1
            if record.kind is Kind.STATE:
                self._state(step, record, slots)
            elif record.kind in _GRADIENTS and record.model is not None:
                self._gradient(step, record, slots[len(record.inputs) :])
            elif record.kind in (Kind.INPUT, Kind.OUTPUT):
                if record.phase is not Phase.BACKWARD:  # or it is recomputed
                    self._call(step, record, slots)
            elif (record.kind, record.name) == (Kind.CONTEXT, RecordName.CHANGED_GRADIENT):
                if reading := self._sum(step, slots):
                    name = Name(record.model or "", record.module or "", slots[0][1].name)
                    self.found.tables[Quantity.CHANGED_GRADIENT][name] = reading
            elif parameter_group(record):
                self.found.has_optimizer = True
                for at, slot in (each for each in slots if each[1].role is Role.VALUE):
                    value = python_value(slot, int(step.digests[at]))
                    self.found.hyperparameters[slot.name].add(value)
            elif record.kind in _BOUNDARIES:
                self.found.backward_passes += record.kind is Kind.LOSS and not record.nested
                self._boundary(step, record, slots)

    def _read(self, step: Step, at: int, slot: Slot) -> SketchedTensor | None:
        if slot.role is not Role.TENSOR or (sketch := step.sketch(at)) is None:
            return None
        share, group = sketch.share or 1.0, slot.placement.group if slot.placement else ""
        if share != 1:
            sketch = replace(sketch.scaled(share), squares=sketch.squares * share)
        elements, digest = math.prod(slot.shape) * share, int(step.digests[at])
        return SketchedTensor(sketch, slot.dtype, elements, digest, group, self._position)

    def _state(self, step: Step, record: Record, slots: list[tuple[int, Slot]]) -> None:
        name = Name(record.model or "", record.module or "", record.name)
        if is_scaler_state(record):
            self.found.has_scaler = True
            return
        table = self.found.tables[Quantity.START if record.phase is Phase.INIT else Quantity.UPDATE]
        held = [each for each in slots if state_type(record, each[1]) in _WEIGHTS]
        for _, slot in held[:1]:
            if (first := tied_to(slot)) is not None:
                self.found.ties[name] = first
                self._tied_shapes[name[:2]] = self._shapes.get((name.model, first), ())
            elif (reading := self._sum(step, held)) is not None:
                table[name] = reading
                self._shapes[name.model, name.full] = reading.sketch.height, reading.sketch.width
            elif slot.role is not Role.VALUE:
                self.found.unsketched.add(name)

    def _sum(self, step: Step, slots: list[tuple[int, Slot]]) -> SketchedTensor | None:
        """None unless the slots are one tensor, placed pieces of one, or a sparse gradient."""
        tensors = [each for each in slots if each[1].role is not Role.VALUE]
        if [slot.name for _, slot in tensors] == _SPARSE_GRADIENT and not step.sketch(
            tensors[0][0]
        ):
            del tensors[0]  # its values have the sketch of the dense gradient
        readings = [found for each in tensors if (found := self._read(step, *each))]
        is_one = len(readings) == 1 or all(each.sketch.share for each in readings)
        is_whole = readings and len(readings) == len(tensors) and is_one
        return reduce(SketchedTensor.plus, readings) if is_whole else None

    def _gradient(self, step: Step, record: Record, slots: list[tuple[int, Slot]]) -> None:
        name, quantity = Name(record.model or "", record.module or "", record.name), record.kind
        table = self.found.tables[_GRADIENTS[quantity]]
        if (reading := self._sum(step, slots)) is None:
            if quantity is Kind.GRADIENT and any(s.role is not Role.VALUE for _, s in slots):
                self.found.unsketched.add(name)
        elif name in table and quantity is Kind.GRAD_PARAMETER:
            table[name] = table[name].plus(reading)
            self.found.tables[Quantity.REDUCED_GRADIENT].pop(name, None)  # it is out of date
        elif quantity is Kind.REDUCTION and reading.sketch.share and name in self._reduced:
            table.pop(name, None)  # ZeRO reduces each microbatch's, and FSDP their running sum
        elif name not in table or quantity is Kind.REDUCTION:  # a closure's first, a reduce's last
            table[name] = reading
        self._reduced |= {name} if quantity is Kind.REDUCTION else set()

    def _call(self, step: Step, record: Record, slots: list[tuple[int, Slot]]) -> None:
        module = record.model or "", record.module or ""
        values = {s.name: int(step.digests[at]) for at, s in slots if s.role is Role.VALUE}
        is_outermost = record.kind is Kind.INPUT and not record.nested
        rng = values.get(SlotName.RNG, self._rng)
        if self._open and not is_outermost and rng != self._rng:
            shapes = [slot.shape for _, slot in slots if slot.role is Role.TENSOR]
            drawer, kind = self._open[-1]
            evidence = self._rng, rng, kind, record.kind, *shapes[:1]
            self.found.draws.append(ModuleDraw(drawer, self._position, evidence))
        self._rng = rng
        if is_outermost:
            self._has_gradients = bool(values.get(SlotName.GRAD_ENABLED, 1))
            self.found.first_rng = self.found.first_rng or rng
            self._calls.clear()
            self._open.clear()
            self.found.outermost.add(module)
        if record.kind is Kind.INPUT:
            self._calls[module] += 1
            self._open.append((module, record.name))
            self.found.called.setdefault(module, self._position)
        elif self._open and self._open[-1][0] == module:
            self._open.pop()
        self._boundary(step, record, slots, self._calls[module])

    def _boundary(
        self, step: Step, record: Record, slots: list[tuple[int, Slot]], call: int = 0
    ) -> None:
        module = record.model or "", record.module or ""
        quantity = Quantity.DATA if record.phase is Phase.DATA else _BOUNDARIES[record.kind]
        has_gradients = self._has_gradients or record.kind not in (Kind.INPUT, Kind.OUTPUT)
        for at, slot in slots:
            if (reading := self._read(step, at, slot)) is None:
                continue
            sketch, tensor, floats = reading.sketch, slot.name, is_float(slot.dtype)
            if quantity is Quantity.LOSS and slot.shape not in ((), (1,)):
                continue  # a pipeline's stage starts its backward pass from an activation
            if quantity in BACKWARD:
                tensor = quantity.value  # its shares add up
                # That of a loss is 1 however it is split.
                if not slot.shape or (sketch.height, sketch.width) == self._tied_shapes.get(module):
                    continue
            width = sketch.width if floats else 0
            site = BoundarySite(quantity, module, tensor, width, floats, has_gradients)
            calls = self.found.boundaries.setdefault(site, Boundary(record, {})).calls
            if (earlier := calls.get(call)) and quantity in BACKWARD:
                is_first_pass = self.found.backward_passes <= 1  # it is whole at its last share
                earlier = earlier._replace(position=self._position) if is_first_pass else earlier
            calls[call] = earlier.plus(reading) if earlier else reading


_WEIGHTS = (StateType.PARAMETER, StateType.UNOWNED)


def join_shards(ranks: dict[int, RankStep]) -> None:
    """Give every rank the whole of each weight and gradient of which it holds a placed shard."""
    for quantity in (
        Quantity.START,
        Quantity.UPDATE,
        Quantity.CHANGED_GRADIENT,
        *_GRADIENTS.values(),
    ):
        shards: dict[tuple[Name, str], list[Table]] = defaultdict(list)
        for rank in ranks.values():
            table, weights = rank.tables[quantity], rank.tables[Quantity.UPDATE]
            for name, each in table.items():
                if each.sketch.share is not None:
                    shards[name, each.group or weights.get(name, each).group].append(table)
        for (name, _), tables in shards.items():
            pieces = [table[name] for table in tables]
            sketch = replace(reduce(add, (each.sketch for each in pieces)), share=None)
            digest = hash(tuple(each.digest for each in pieces))
            elements = sketch.height * sketch.width
            whole = pieces[0]._replace(sketch=sketch, elements=elements, digest=digest)
            for table in tables:
                table[name] = whole
