"""Read what a checkpoint would hold: weights, buffers, optimizer state and the loss scale."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from tracetui.trace.records import Kind, Level, Phase, Placement
from tracetui.trace.vocabulary import (
    SlotName,
    ValueType,
    tie_text,
    unowned_parameter_name,
    with_ordinal,
    without_ordinal,
)

from ..buffer.records import OpenRecord, OpenSlot, value_slot
from ..tensors.digest.deferred import batched
from ..tensors.reader import SlotReader
from .holdings import Held, Parameter, holdings_of
from .idle_copies import IdleCopies
from .registry import Model, Models
from .updater import Updater

Capture = Callable[[Any], Callable[[Phase], list[OpenRecord]]]


@dataclass(eq=False)
class _Source:
    """Something with state, which may be freed before its last state was asked for."""

    subject: "weakref.ref[Any]"
    capture: Capture
    updater: Callable[[], Updater | None] = lambda: None
    farewell: "weakref.ref[Any] | None" = None
    failure: Exception | None = None
    last: list[OpenRecord] = field(default_factory=list)


class State:
    def __init__(self, models: Models, reader: SlotReader) -> None:
        self._models = models
        self._reader = reader
        self._sources: list[_Source] = []
        self._labels: dict[int, tuple[weakref.ref[object], str]] = {}  # by id, as some have no hash
        self._walked: dict[int, list[Held]] | None = None
        self.idle_copies = IdleCopies(models, self._read_twin)
        # Where a tensor lies among the ranks, given the parameter that it is or belongs to.
        self.place: Callable[[torch.Tensor, torch.Tensor | None], Placement | None]
        self.place = lambda tensor, parameter: None
        # What takes a sharded parameter's place while its module runs, and that parameter.
        self.stand_ins: Callable[[], list[tuple[torch.Tensor, torch.Tensor]]] = list

    def use_sharding(
        self,
        stand_ins: Callable[[], list[tuple[torch.Tensor, torch.Tensor]]],
        place: Callable[[torch.Tensor, torch.Tensor | None], Placement | None],
    ) -> None:
        self.stand_ins, self.place = stand_ins, place

    def label(self, subject: object, name: str | None = None) -> str:
        """The name of an optimizer or a scaler."""
        key, labels = id(subject), self._labels
        if key not in labels:
            stem = name or type(subject).__name__
            taken = sum(without_ordinal(each) == stem for _, each in labels.copy().values())
            reference = weakref.ref(subject, lambda _: labels.pop(key, None))
            labels[key] = reference, with_ordinal(stem, taken + 1)
        return labels[key][1]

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

    def start_optimizer(self, updater: Updater) -> list[OpenRecord]:
        """Its starting state, or nothing if that has been read."""
        if self._is_tracked(updater.optimizer):
            return []
        records: list[OpenRecord] = []
        # Its models may run without being called: through a method, or inside compiled code.
        unowned = {id(each.tensor) for each in self.parameters(updater) if each.module is None}
        for root in self._models.strangers() if unowned else ():
            if any(id(parameter) in unowned for parameter in root.parameters()):
                records += self.start_model(self._models.add(root))
        view = type(updater)
        source = self._source(updater.optimizer, lambda each: self._optimizer_reader(view(each)))
        source.updater = updater.weak()
        return records + self._starting(source)

    def start_values(
        self, subject: object, values_of: Callable[[Any], Mapping[str, object]]
    ) -> list[OpenRecord]:
        """The same for another object with state, such as a gradient scaler."""
        if self._is_tracked(subject):
            return []
        label = self.label(subject)

        def capture(subject: object) -> Callable[[Phase], list[OpenRecord]]:
            values = values_of(subject).items()
            return lambda phase: [self._unowned(phase, label, *each) for each in values]

        return self._starting(self._source(subject, capture))

    def _is_tracked(self, subject: object) -> bool:
        return any(source.subject() is subject for source in self._sources)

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
        for twin, before in self.idle_copies.woken():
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
        self.idle_copies.forget()

    def _read_twin(self, root: nn.Module) -> list[OpenRecord]:
        with batched():
            entries = self._model_reader("", self._holdings(root))(Phase.INIT)
        for reading in (each for entry in entries for each in entry.outputs):
            reading.tensor, reading.writer = None, 0
        return entries

    def trainable(self) -> set[int]:
        """The ids of the parameters that some optimizer may be about to update."""
        found: set[int] = set()
        for source in self._sources:
            if (updater := source.updater()) is not None:
                found |= updater.parameter_ids()
            elif isinstance(root := source.subject(), nn.Module):
                found.update(id(each) for each in root.parameters() if each.requires_grad)
        return found

    def has_weights_beside(self, updated: Set[int]) -> bool:
        """Whether there are weights other than the parameters with these ids."""
        return self.idle_copies.are_watched or not self.held_parameters().keys() <= updated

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

    def parameters(self, updater: Updater) -> list[Parameter]:
        held, label = self.held_parameters(), self.label(updater.optimizer)
        return [
            held.get(id(tensor))
            or Parameter(label, None, unowned_parameter_name(at, place), tensor)
            for at, group in enumerate(updater.groups())
            for place, tensor in enumerate(group.parameters)
        ]

    def read_optimizer_state(
        self, state: Mapping[torch.Tensor, object], tensor: torch.Tensor, *, placed: bool = False
    ) -> list[OpenSlot]:
        # .get(): indexing the defaultdict would add an entry to the user's checkpoint.
        own = state.get(tensor)
        if not (isinstance(own, torch.Tensor) or own):
            return []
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
                    tie = tie_text(first_names[id(tensor)])
                    entry.outputs = [value_slot(SlotName.PARAMETER, ValueType.TEXT, text=tie)]
                else:
                    first_names[id(tensor)] = f"{held.module}.{name}".lstrip(".")
                    buffer = SlotName.UNSAVED_BUFFER if name in held.unsaved else SlotName.BUFFER
                    slot = SlotName.PARAMETER if name in held.parameters else buffer
                    place = self._placer(tensor if name in held.parameters else None)
                    entry.outputs = self._reader.read(slot, tensor, place=place)
                yield entry

    def _optimizer_reader(self, updater: Updater) -> Callable[[Phase], list[OpenRecord]]:
        parameters, state = self.parameters(updater), updater.state()

        def read(phase: Phase) -> list[OpenRecord]:
            entries = [
                self._unowned(phase, model, name, tensor)
                for model, module, name, tensor in parameters
                if module is None
            ]
            for model, module, name, tensor in parameters:
                entry = OpenRecord(Kind.OPTIMIZER_STATE, phase, Level.STEP, name, model, module)
                entry.outputs = self.read_optimizer_state(state, tensor, placed=True)
                entries.append(entry)
            return entries

        return read

    def _unowned(self, phase: Phase, label: str, name: str, value: object) -> OpenRecord:
        outputs = self._reader.read(SlotName.VALUE, value, place=self._placer(None))
        return OpenRecord(Kind.STATE, phase, Level.STEP, name, label, outputs=outputs)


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
