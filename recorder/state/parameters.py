"""The tensors that a model holds, and where their gradients are."""

from typing import Any, NamedTuple

import torch
from torch import nn

from ..tensors.in_flight import extent
from ..torch_compat import eager as private
from .registry import ModelRegistry, named_modules


class ModuleTensors(NamedTuple):
    """The live dictionaries of one module, which outlast the module itself."""

    module: str
    parameters: dict[str, Any]
    buffers: dict[str, Any]
    unsaved: set[str]


class Parameter(NamedTuple):
    """A parameter with the names that its records carry."""

    model: str
    module: str | None  # None for a tensor that no module holds
    name: str
    tensor: torch.Tensor


def module_tensors(root: nn.Module, wrapper: nn.Module | None = None) -> list[ModuleTensors]:
    modules = [*named_modules(root), *([] if wrapper is None else [("", wrapper)])]
    return [
        ModuleTensors(name, parameters, buffers, private.unsaved_buffers(module))
        for name, module in modules
        for parameters, buffers in [(private.own_parameters(module), private.own_buffers(module))]
        if parameters or buffers
    ]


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
