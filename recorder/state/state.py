"""Read what a checkpoint would hold: weights, buffers, optimizer state and the loss scale."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from tracetui.trace.records import Kind, Level, Phase, Placement

from ..buffer.records import OpenRecord, OpenSlot, value_slot
from ..tensors.digest.deferred import batched
from ..tensors.reader import SlotReader
from ..torch_compat import eager as private
from .holdings import Held, Parameter, holdings_of
from .idle_copies import IdleCopies
from .registry import Model, Models

Capture = Callable[[Any], Callable[[Phase], list[OpenRecord]]]


@dataclass(eq=False)
class _Source:
    """Something with state, which may be freed before its last state was asked for."""

    subject: "weakref.ref[Any]"
    capture: Capture
    farewell: "weakref.ref[Any] | None" = None
    failure: Exception | None = None
    last: list[OpenRecord] = field(default_factory=list)


class State:
    def __init__(self, models: Models, reader: SlotReader) -> None:
        self._models = models
        self._reader = reader
        self._sources: list[_Source] = []
        self._labels: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._walked: dict[int, list[Held]] | None = None
        self.twins = IdleCopies(models, self._read_twin)
        # Where a tensor lies among the ranks, given the parameter that it is or belongs to.
        self.place: Callable[[torch.Tensor, torch.Tensor | None], Placement | None]
        self.place = lambda tensor, parameter: None
        # What takes a sharded parameter's place while its module runs, and that parameter.
        self.stand_ins: Callable[[], list[tuple[torch.Tensor, torch.Tensor]]] = list

    def label(self, subject: object, name: str | None = None) -> str:
        """The name of an optimizer or a scaler."""
        if subject not in self._labels:
            stem = name or type(subject).__name__
            taken = sum(each.partition("#")[0] == stem for each in self._labels.values())
            self._labels[subject] = f"{stem}#{taken + 1}" if taken else stem
        return self._labels[subject]

    def start_model(self, model: Model) -> list[OpenRecord]:
        source = self._follow(model)
        return [] if source is None else self._starting(source)

    def _follow(self, model: Model) -> _Source | None:
        model.started = True
        root = model.root()
        if root is None:
            return None
        return self._source(root, lambda root: self._model_reader(model.name, self._holdings(root)))

    def _holdings(self, root: nn.Module) -> list[Held]:
        walked = {} if self._walked is None else self._walked
        if id(root) not in walked:
            walked[id(root)] = holdings_of(root, self._models.shell_of(root))
        return walked[id(root)]

    @contextlib.contextmanager
    def _walking_once(self) -> Iterator[None]:
        """No code of the user's runs inside, so a model and its optimizer share one walk."""
        self._walked = {}
        try:
            yield
        finally:
            self._walked = None

    def start_optimizer(self, optimizer: Any) -> list[OpenRecord]:
        self.label(optimizer)
        entries: list[OpenRecord] = []
        # Its models may run without being called: through a method, or inside compiled code.
        strays = {id(each.tensor) for each in self.parameters(optimizer) if each.module is None}
        for root in self._models.strangers() if strays else ():
            if any(id(parameter) in strays for parameter in root.parameters()):
                entries += self.start_model(self._models.add(root))
        return entries + self._starting(self._source(optimizer, self._optimizer_reader))

    def start_scaler(self, scaler: Any) -> list[OpenRecord]:
        label = self.label(scaler)

        def reader(scaler: Any) -> Callable[[Phase], list[OpenRecord]]:
            scale, growth = private.scaler_state(scaler)
            values = {"scale": scale, "growth_tracker": growth}
            return lambda phase: [
                self._entry(Kind.STATE, phase, Parameter(label, None, name, value))  # type: ignore[arg-type]
                for name, value in values.items()
            ]

        return self._starting(self._source(scaler, reader))

    def _source(self, subject: object, capture: Capture) -> _Source:
        source = next((each for each in self._sources if each.subject() is subject), None)
        if source is None:
            source = _Source(weakref.ref(subject), capture)
            self._sources.append(source)
        return source

    def _starting(self, source: _Source) -> list[OpenRecord]:
        with self._reader.forgetting_writers(), batched():
            return source.capture(source.subject())(Phase.INIT)

    def expect_snapshot(self) -> None:
        """After an update: read whatever is freed before the snapshot, as `main()` returns."""
        with self._walking_once():
            for source in self._sources:
                if (subject := source.subject()) is not None:
                    farewell = _farewell(source, source.capture(subject))
                    source.farewell = weakref.ref(subject, farewell)

    def snapshot(self) -> list[OpenRecord]:
        entries: list[OpenRecord] = []
        for twin, before in self.twins.woken():
            model = self._models.add(twin)
            self._follow(model)
            for entry in before:
                entry.model = model.name
            entries += before
        with batched(), self._walking_once():
            for source in self._sources:
                if source.failure is not None:
                    raise source.failure
                subject = source.subject()
                entries += (
                    source.last if subject is None else source.capture(subject)(Phase.OPTIMIZER)
                )
                source.farewell, source.last = None, []
        self._sources = [source for source in self._sources if source.subject() is not None]
        return entries

    def forget_models(self) -> None:
        self._sources = [
            each for each in self._sources if not isinstance(each.subject(), nn.Module)
        ]
        self.twins.forget()

    def _read_twin(self, root: nn.Module) -> list[OpenRecord]:
        with batched():
            entries = self._model_reader("", self._holdings(root))(Phase.INIT)
        for reading in (each for entry in entries for each in entry.outputs):
            reading.tensor, reading.writer = None, 0
        return entries

    def trainable(self) -> set[int]:
        """The ids of the parameters that some optimizer may be about to update."""
        found: set[int] = set()
        for subject in (source.subject() for source in self._sources):
            if isinstance(subject, nn.Module):
                found.update(id(each) for each in subject.parameters() if each.requires_grad)
            elif isinstance(subject, torch.optim.Optimizer):
                found |= parameter_ids(subject)
        return found

    def outgrows(self, updated: set[int]) -> bool:
        """Whether there are weights beside the parameters with these ids."""
        return self.twins.are_watched or not self.held_parameters().keys() <= updated

    def owners(self) -> dict[int, tuple[str, str, str]]:
        """The model, module and name of every parameter, by its id."""
        held = self.held_parameters().items()
        return {key: (model, module or "", name) for key, (model, module, name, _) in held}

    def held_parameters(self) -> dict[int, Parameter]:
        """Every model's parameters and their stand-ins, by id."""
        stand_ins, originals = self.stand_ins(), self._originals()
        found: dict[int, Parameter] = {}
        for model in self._models.known:
            root = model.root()
            for held in self._holdings(root) if root is not None else ():
                for name, tensor in held.parameters.items():
                    tensor = originals.get(id(tensor), tensor)
                    if tensor is not None and id(tensor) not in found:
                        found[id(tensor)] = Parameter(model.name, held.module, name, tensor)
        for stand_in, original in stand_ins:
            if id(original) in found:
                found[id(stand_in)] = found[id(original)]._replace(tensor=stand_in)
        return found

    def _originals(self) -> dict[int, torch.Tensor]:
        return {id(stand_in): original for stand_in, original in self.stand_ins()}

    def parameters(self, optimizer: Any) -> list[Parameter]:
        held, label = self.held_parameters(), self.label(optimizer)
        found = []
        for at, group in enumerate(optimizer.param_groups):
            for position, tensor in enumerate(group["params"]):
                parameter = held.get(id(tensor))
                if parameter is None:
                    parameter = Parameter(label, None, f"group {at} parameter {position}", tensor)
                found.append(parameter)
        return found

    def optimizer_readings(
        self, state: Any, tensor: torch.Tensor, *, placed: bool = False
    ) -> list[OpenSlot]:
        # .get(): indexing the defaultdict would add an entry to the user's checkpoint.
        own = state.get(tensor) or {}
        items = own.items() if isinstance(own, dict) else [("state", own)]
        read, place = self._reader.read, self._placer(tensor) if placed else None
        return [each for key, value in items for each in read(str(key), value, place=place)]

    def _placer(self, parameter: torch.Tensor | None) -> Callable[[torch.Tensor], Placement | None]:
        return lambda tensor: self.place(tensor, parameter)

    def _model_reader(
        self, model: str, holdings: list[Held]
    ) -> Callable[[Phase], list[OpenRecord]]:
        return lambda phase: list(self._model_entries(model, holdings, phase))

    def _model_entries(
        self, model: str, holdings: list[Held], phase: Phase
    ) -> Iterator[OpenRecord]:
        first_names: dict[int, str] = {}
        originals = self._originals()
        for held in holdings:
            for name, tensor in [*held.parameters.items(), *held.buffers.items()]:
                if tensor is None:
                    continue
                tensor = originals.get(id(tensor), tensor)
                entry = OpenRecord(Kind.STATE, phase, Level.STEP, name, model, held.module)
                if name in held.parameters and id(tensor) in first_names:
                    tie = f"tied to {first_names[id(tensor)]}"
                    entry.outputs = [value_slot("parameter", "text", text=tie)]
                else:
                    first_names[id(tensor)] = f"{held.module}.{name}".lstrip(".")
                    buffer = "unsaved buffer" if name in held.unsaved else "buffer"
                    slot = "parameter" if name in held.parameters else buffer
                    place = self._placer(tensor if name in held.parameters else None)
                    entry.outputs = self._reader.read(slot, tensor, place=place)
                yield entry

    def _optimizer_reader(self, optimizer: Any) -> Callable[[Phase], list[OpenRecord]]:
        parameters, state = self.parameters(optimizer), optimizer.state

        def read(phase: Phase) -> list[OpenRecord]:
            loose = [each for each in parameters if each.module is None]
            entries = [self._entry(Kind.STATE, phase, each) for each in loose]
            for model, module, name, tensor in parameters:
                entry = OpenRecord(Kind.OPTIMIZER_STATE, phase, Level.STEP, name, model, module)
                entry.outputs = self.optimizer_readings(state, tensor, placed=True)
                entries.append(entry)
            return entries

        return read

    def _entry(self, kind: Kind, phase: Phase, parameter: Parameter) -> OpenRecord:
        model, module, name, tensor = parameter
        outputs = self._reader.read("value", tensor, place=self._placer(None))
        return OpenRecord(kind, phase, Level.STEP, name, model, module, outputs=outputs)


def _farewell(
    source: _Source, read: Callable[[Phase], list[OpenRecord]]
) -> Callable[[object], None]:
    def callback(_: object) -> None:
        source.farewell = None
        try:
            source.last = read(Phase.OPTIMIZER)
        except Exception as error:  # raised by the next snapshot, where it stops the recording
            source.failure = error

    return callback


def parameter_ids(optimizer: Any) -> set[int]:
    return {id(each) for group in optimizer.param_groups for each in group["params"]}
