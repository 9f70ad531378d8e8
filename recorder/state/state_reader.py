"""The tensors that models and optimizers hold, and how they are read into records."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from tracetui.trace.records import Kind, Level, Phase, Placement, Role
from tracetui.trace.vocabulary import SlotName, tie_text

from ..buffer.records import OpenRecord, OpenSlot, text_slot
from ..tensors.in_flight import extent
from ..tensors.pieces import Piece
from ..tensors.reader import SlotReader
from ..torch_compat import eager as private
from .flat_parameters import are_in_use, flat_shard, own_parameters
from .registry import ModelRegistry, listed_modules

_TENSOR = Role.TENSOR  # an enum's member is slow to look up


class ModuleTensors(NamedTuple):
    """The live dictionaries of one module, which outlast the module itself."""

    module: str
    parameters: dict[str, Any]
    buffers: dict[str, Any]
    unsaved: set[str]
    flat_shard: Callable[[], torch.Tensor] | None


class Parameter(NamedTuple):
    """A parameter with the names that its records carry."""

    model: str
    module: str | None  # None for a tensor that no module holds
    name: str
    tensor: torch.Tensor


def module_tensors(root: nn.Module, wrapper: nn.Module | None = None) -> list[ModuleTensors]:
    modules = [*listed_modules(root), *([] if wrapper is None else [("", wrapper)])]
    if not are_in_use():
        # `own_tensors` without FSDP1. A step calls this three times, so the copy saves 4% of
        # what `step` level costs on a deep model.
        parameters, buffers = private.own_parameters, private.own_buffers
        return [
            ModuleTensors(name, own, buffers(module), private.unsaved_buffers(module), None)
            for name, module in modules
            if (own := parameters(module)) or buffers(module)
        ]
    found = (own_tensors(name, module) for name, module in modules)
    return [own for own in found if own.parameters or own.buffers or own.flat_shard]


def own_tensors(name: str, module: nn.Module) -> ModuleTensors:
    parameters, buffers = own_parameters(module), private.own_buffers(module)
    return ModuleTensors(
        name, parameters, buffers, private.unsaved_buffers(module), flat_shard(module)
    )


def state_storages(models: ModelRegistry) -> set[int]:
    """The ids of the storages that hold the models' parameters and buffers."""
    return {
        extent(private.local_tensor(tensor)).storage
        for root in (model.root() for model in models.known)
        if root is not None
        for own in module_tensors(root)
        for tensor in (*own.parameters.values(), *own.buffers.values())
        if tensor is not None
    }


def main_gradient(parameter: torch.Tensor) -> torch.Tensor | None:
    """Where Megatron and similar libraries accumulate, while `.grad` stays None."""
    found = getattr(parameter, "main_grad", None)
    return found if isinstance(found, torch.Tensor) else None


def gradient_of(parameter: torch.Tensor) -> torch.Tensor | None:
    return main_gradient(parameter) if parameter.grad is None else parameter.grad


# Pairs of what takes a sharded parameter's place while its module runs, and that parameter.
StandIns = Callable[[], list[tuple[torch.Tensor, torch.Tensor]]]
# Where a tensor lies among the ranks, given the parameter that it is or belongs to.
PlaceOf = Callable[[torch.Tensor, torch.Tensor | None], Placement | None]
# The part of a parameter that this rank keeps, or None if the library has not cut it.
WeightOf = Callable[[torch.Tensor], Piece | None]


class StateReader:
    """Reads weights, buffers and optimizer state into records, each at its place in the whole."""

    def __init__(self, slots: SlotReader) -> None:
        self.stand_ins: StandIns = list
        self.place: PlaceOf = lambda tensor, parameter: None
        self.cut_weights: list[WeightOf] = []  # one for each library that cuts weights by hand
        self.has_seen_piece = False  # one of them has cut a weight
        self._slots = slots

    def reading_with(self, slots: SlotReader) -> "StateReader":
        other = copy.copy(self)
        other._slots = slots
        return other

    def weight(self, parameter: torch.Tensor) -> torch.Tensor | Piece:
        """What holds a parameter's values on this rank."""
        for weight_of in self.cut_weights:
            if (piece := weight_of(parameter)) is not None:
                self.has_seen_piece = True
                return piece
        return parameter

    def shape(self, parameter: torch.Tensor) -> tuple[int, ...]:
        """The shape of the whole parameter, however little of it this rank keeps."""
        weight = self.weight(parameter)
        return weight.placement.whole if isinstance(weight, Piece) else tuple(weight.shape)

    def originals(self) -> dict[int, torch.Tensor]:
        """The sharded parameters, by the ids of their stand-ins."""
        return {id(stand_in): original for stand_in, original in self.stand_ins()}

    def model(self, model: str, modules: list[ModuleTensors], phase: Phase) -> list[OpenRecord]:
        records, originals = [], self.originals()
        first_names: dict[int, tuple[str, str]] = {}
        kind, level = Kind.STATE, Level.STEP
        for own in modules:
            for name, tensor in [*own.parameters.items(), *own.buffers.items()]:
                if tensor is None:
                    continue
                tensor = originals.get(id(tensor), tensor)
                record = OpenRecord(kind, phase, level, name, model, own.module)
                records.append(record)
                if name in own.parameters and id(tensor) in first_names:
                    tie = tie_text(".".join(first_names[id(tensor)]).lstrip("."))
                    record.outputs = [text_slot(SlotName.PARAMETER, tie)]
                    continue
                first_names[id(tensor)] = own.module, name
                if name in own.parameters:
                    record.outputs = self._read(SlotName.PARAMETER, self.weight(tensor), tensor)
                else:
                    slot = SlotName.UNSAVED_BUFFER if name in own.unsaved else SlotName.BUFFER
                    record.outputs = self._read(slot, tensor, None)
        return records

    def optimizer(
        self, parameters: list[Parameter], state: Mapping[torch.Tensor, object], phase: Phase
    ) -> list[OpenRecord]:
        """The parameters that no model holds, and then the optimizer's state for each of all."""
        records, kind, level = [], Kind.OPTIMIZER_STATE, Level.STEP
        for label, module, name, tensor in parameters:
            if module is None:
                records += self.values(label, {name: self.weight(tensor)}, phase)
        for model, module, name, tensor in parameters:
            record = OpenRecord(kind, phase, level, name, model, module)
            for key, value in state_items(state, tensor):
                record.outputs += self._read(key, value, tensor)
            records.append(record)
        return records

    def values(self, label: str, values: Mapping[str, object], phase: Phase) -> list[OpenRecord]:
        """State that no module holds."""
        records = []
        for name, value in values.items():
            slots = self._read(SlotName.VALUE, value, None)
            records.append(OpenRecord(Kind.STATE, phase, Level.STEP, name, label, outputs=slots))
        return records

    def _read(self, name: str, value: object, parameter: torch.Tensor | None) -> list[OpenSlot]:
        if isinstance(value, torch.Tensor):
            return self._slots.tensor(name, value, _TENSOR, self.place(value, parameter))
        return self._slots.read(name, value, place=lambda tensor: self.place(tensor, parameter))


def state_items(
    state: Mapping[torch.Tensor, object], parameter: torch.Tensor
) -> list[tuple[str, object]]:
    """An optimizer's state for one parameter, by name."""
    # .get(): indexing the defaultdict would add an entry to the user's checkpoint.
    own = state.get(parameter)
    if isinstance(own, dict):
        return [(str(key), value) for key, value in own.items()]
    return [("state", own)] if isinstance(own, torch.Tensor) or own else []
