"""Read what a checkpoint would hold: weights, buffers, optimizer state and the loss scale."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from tracetui.store.records import Kind, Level, Phase, Role

from . import private
from .entries import Entry, Reading
from .journal import on_host
from .models import Model, Models, named_modules
from .observer import Observer


class Held(NamedTuple):
    """The live dictionaries of one module, which outlast the module itself."""

    module: str
    parameters: dict[str, Any]
    buffers: dict[str, Any]
    unsaved: set[str]


class Parameter(NamedTuple):
    model: str
    module: str | None  # None for a tensor that no module holds
    name: str
    tensor: torch.Tensor


@dataclass(eq=False)
class _Source:
    """Something with state, which may be freed before its last state was asked for."""

    subject: "weakref.ref[Any]"
    capture: Callable[[Any], Callable[[Phase], list[Entry]]]
    farewell: "weakref.ref[Any] | None" = None
    last: list[Entry] = field(default_factory=list)


def _holdings(root: nn.Module) -> list[Held]:
    return [
        Held(name, parameters, buffers, private.unsaved_buffers(module))
        for name, module in named_modules(root)
        for parameters, buffers in [(private.own_parameters(module), private.own_buffers(module))]
        if parameters or buffers
    ]


class State:
    def __init__(self, models: Models, observer: Observer) -> None:
        self._models = models
        self._observer = observer
        self._sources: list[_Source] = []
        self._labels: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._copies: dict[weakref.ref[nn.Module], list[int]] | None = None

    def label(self, subject: object, name: str | None = None) -> str:
        """The name of an optimizer or a scaler."""
        if subject not in self._labels:
            stem = name or type(subject).__name__
            taken = sum(each.partition("#")[0] == stem for each in self._labels.values())
            self._labels[subject] = f"{stem}#{taken + 1}" if taken else stem
        return self._labels[subject]

    def start_model(self, model: Model) -> list[Entry]:
        model.started = True
        root = model.root()
        if root is None:
            return []
        return self._start(root, lambda root: self._model_reader(model.name, _holdings(root)))

    def start_optimizer(self, optimizer: Any) -> list[Entry]:
        self.label(optimizer)
        entries: list[Entry] = []
        # Its models may run without being called: through a method, or inside compiled code.
        strays = {id(each.tensor) for each in self.parameters(optimizer) if each.module is None}
        for root in self._models.strangers() if strays else ():
            if any(id(parameter) in strays for parameter in root.parameters()):
                entries += self.start_model(self._models.add(root))
        return entries + self._start(optimizer, self._optimizer_reader)

    def start_scaler(self, scaler: Any) -> list[Entry]:
        label = self.label(scaler)

        def reader(scaler: Any) -> Callable[[Phase], list[Entry]]:
            scale, growth = private.scaler_state(scaler)
            values = {"scale": scale, "growth_tracker": growth}
            return lambda phase: [
                self._entry(Kind.STATE, phase, Parameter(label, None, name, value))  # type: ignore[arg-type]
                for name, value in values.items()
            ]

        return self._start(scaler, reader)

    def _start(
        self, subject: object, capture: Callable[[Any], Callable[[Phase], list[Entry]]]
    ) -> list[Entry]:
        if not any(source.subject() is subject for source in self._sources):
            self._sources.append(_Source(weakref.ref(subject), capture))
        with self._observer.forgetting_writers():
            return capture(subject)(Phase.INIT)

    def expect_snapshot(self) -> None:
        """After an update: read whatever is freed before the snapshot, as `main()` returns."""
        for source in self._sources:
            subject = source.subject()
            if subject is not None:
                source.farewell = weakref.ref(subject, _farewell(source, source.capture(subject)))

    def snapshot(self) -> list[Entry]:
        self._follow_copies()
        entries: list[Entry] = []
        for source in self._sources:
            subject = source.subject()
            entries += source.last if subject is None else source.capture(subject)(Phase.OPTIMIZER)
            source.farewell, source.last = None, []
        self._sources = [source for source in self._sources if source.subject() is not None]
        return entries

    def watch_copies(self, model: Model) -> None:
        """Note the idle twins of the first model: one that starts to change is an average."""
        root = model.root()
        if self._copies is None and root is not None:
            shapes = _shapes(root)
            twins = [
                each for each in self._models.strangers() if shapes and _shapes(each) == shapes
            ]
            self._copies = {weakref.ref(twin): self._digests(twin) for twin in twins}

    def _follow_copies(self) -> None:
        for reference, digests in list((self._copies or {}).items()):
            twin = reference()
            if twin is not None and self._models.get(twin) is None:
                if self._digests(twin) == digests:
                    continue
                self.start_model(self._models.add(twin))
            del self._copies[reference]  # type: ignore[union-attr]

    def _digests(self, root: nn.Module) -> list[int]:
        readings = self._observer.read("", list(root.parameters()))
        return on_host([reading.digest for reading in readings])

    def owners(self) -> dict[int, tuple[str, str, str]]:
        """The model, module and name of every parameter, by its id."""
        owners: dict[int, tuple[str, str, str]] = {}
        for model in self._models.known:
            root = model.root()
            for held in _holdings(root) if root is not None else ():
                for name, tensor in held.parameters.items():
                    if tensor is not None:
                        owners.setdefault(id(tensor), (model.name, held.module, name))
        return owners

    def parameters(self, optimizer: Any) -> list[Parameter]:
        owners, label = self.owners(), self.label(optimizer)
        found = []
        for at, group in enumerate(optimizer.param_groups):
            for position, tensor in enumerate(group["params"]):
                loose = (label, None, f"group {at} parameter {position}")
                model, module, name = owners.get(id(tensor), loose)
                found.append(Parameter(model, module, name, tensor))
        return found

    def optimizer_readings(self, state: Any, tensor: torch.Tensor) -> list[Reading]:
        # .get(): indexing the defaultdict would add an entry to the user's checkpoint.
        own = state.get(tensor) or {}
        items = own.items() if isinstance(own, dict) else [("state", own)]
        return [each for key, value in items for each in self._observer.read(str(key), value)]

    def _model_reader(self, model: str, holdings: list[Held]) -> Callable[[Phase], list[Entry]]:
        return lambda phase: list(self._model_entries(model, holdings, phase))

    def _model_entries(self, model: str, holdings: list[Held], phase: Phase) -> Iterator[Entry]:
        first_names: dict[int, str] = {}
        for held in holdings:
            for name, tensor in [*held.parameters.items(), *held.buffers.items()]:
                if tensor is None:
                    continue
                entry = Entry(Kind.STATE, phase, Level.STEP, name, model, held.module)
                if name in held.parameters and id(tensor) in first_names:
                    tie = f"tied to {first_names[id(tensor)]}"
                    entry.outputs = [Reading("parameter", Role.VALUE, "text", text=tie)]
                else:
                    first_names[id(tensor)] = f"{held.module}.{name}".lstrip(".")
                    buffer = "unsaved buffer" if name in held.unsaved else "buffer"
                    slot = "parameter" if name in held.parameters else buffer
                    entry.outputs = self._observer.read(slot, tensor)
                yield entry

    def _optimizer_reader(self, optimizer: Any) -> Callable[[Phase], list[Entry]]:
        parameters, state = self.parameters(optimizer), optimizer.state

        def read(phase: Phase) -> list[Entry]:
            loose = [each for each in parameters if each.module is None]
            entries = [self._entry(Kind.STATE, phase, each) for each in loose]
            for model, module, name, tensor in parameters:
                entry = Entry(Kind.OPTIMIZER_STATE, phase, Level.STEP, name, model, module)
                entry.outputs = self.optimizer_readings(state, tensor)
                entries.append(entry)
            return entries

        return read

    def _entry(self, kind: Kind, phase: Phase, parameter: Parameter) -> Entry:
        model, module, name, tensor = parameter
        outputs = self._observer.read("value", tensor)
        return Entry(kind, phase, Level.STEP, name, model, module, outputs=outputs)


def _farewell(source: _Source, read: Callable[[Phase], list[Entry]]) -> Callable[[object], None]:
    def callback(_: object) -> None:
        source.farewell = None
        source.last = read(Phase.OPTIMIZER)

    return callback


def _shapes(root: nn.Module) -> list[tuple[int, ...]]:
    return [tuple(each.shape) for each in root.parameters() if not nn.parameter.is_lazy(each)]
