"""Megatron's optimizers, seen as if they stepped the model's own parameters.

Each holds a torch optimizer, whose tensors are float32 copies of the weights or flat runs of them.
"""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch

from tracetui.trace.vocabulary import SlotName

from ...state.state_reader import state_items
from ...state.updater import OptimizerGroup, Updater
from ...tensors.pieces import Piece
from ..torch_optim import TorchUpdater
from .shards import SHARDS

T = TypeVar("T")


class _Stepped(NamedTuple):
    """A tensor of the inner optimizer's, and the parameter that it stands for."""

    tensor: torch.Tensor
    parameter: torch.Tensor
    start: int | None = None  # under the distributed optimizer, its first element in the parameter

    def placed(self, value: T) -> T | Piece:
        """A value of its state, as a `Piece` if it has one element for each of the tensor's."""
        shard = SHARDS.get(self.parameter)
        if shard is None or not isinstance(value, torch.Tensor) or value.shape != self.tensor.shape:
            return value
        return shard.box(value) if self.start is None else shard.run(value, self.start)


class MegatronUpdater(Updater):
    """A view of a Megatron optimizer.

    An update is one call of the outermost `step`, also one that an overflow cuts short.
    """

    has_inner_optimizer = True

    def groups(self) -> list[OptimizerGroup]:
        return [
            OptimizerGroup([each.parameter for each in _stepped(part, at)], group.hyperparameters)
            for part in self._parts()
            for at, group in enumerate(TorchUpdater(part.optimizer).groups())
        ]

    def state(self) -> Mapping[torch.Tensor, object]:
        found: dict[torch.Tensor, object] = {}
        for part, each in self._all():
            values = dict(state_items(part.optimizer.state, each.tensor))
            if each.tensor.dtype != each.parameter.dtype:
                values[SlotName.MASTER_WEIGHT] = each.tensor
            found[each.parameter] = {key: each.placed(value) for key, value in values.items()}
        return found

    def gradient(self, parameter: torch.Tensor) -> torch.Tensor | Piece | None:
        stepped = self._by_parameter[id(parameter)]
        # The precision-aware optimizer keeps a gradient of another dtype under this name.
        gradient = getattr(stepped.tensor, "decoupled_grad", stepped.tensor.grad)
        return stepped.placed(gradient)

    def stepped_by(self, inner: Updater) -> set[int]:
        return {id(e.parameter) for part, e in self._all() if part.optimizer is inner.optimizer}

    def inner_optimizers(self) -> list[torch.optim.Optimizer]:
        return [part.optimizer for part in self._parts()]

    def defaults(self) -> Mapping[str, object]:
        return next((TorchUpdater(part.optimizer).defaults() for part in self._parts()), {})

    def parameter_ids(self) -> set[int]:
        """The ids of its parameters, with those that other ranks step and this one gathers."""
        buffers = (buffer for part in self._parts() for buffer in getattr(part, "buffers", ()))
        return super().parameter_ids() | {id(p) for each in buffers for p in each.param_index_map}

    def scalers(self) -> list[Any]:
        return [part.grad_scaler for part in self._parts() if getattr(part, "grad_scaler", None)]

    @cached_property
    def _by_parameter(self) -> dict[int, _Stepped]:
        return {id(each.parameter): each for _, each in self._all()}

    def _parts(self) -> list[Any]:
        return list(_unchained(self.optimizer))

    def _all(self) -> Iterator[tuple[Any, _Stepped]]:
        for part in self._parts():
            for at in range(len(part.optimizer.param_groups)):
                for each in _stepped(part, at):
                    yield part, each


def _unchained(optimizer: Any) -> Iterator[Any]:
    # A rank that has only frozen weights has no inner optimizer.
    if hasattr(optimizer, "chained_optimizers"):
        for each in optimizer.chained_optimizers:
            yield from _unchained(each)
    elif optimizer.optimizer is not None:
        yield optimizer


def _stepped(part: Any, group: int) -> list[_Stepped]:
    tensors = part.optimizer.param_groups[group]["params"]
    if hasattr(part, "model_param_gbuf_map"):
        parameters = [*part.model_fp32_groups[group], *part.model_float16_groups[group]]
        pairs = zip(tensors, parameters, strict=True)
        return [_Stepped(tensor, each, _first_element(part, each)) for tensor, each in pairs]
    copied: dict[int, torch.Tensor] = {}
    if group < len(getattr(part, "float16_groups", ())):
        copies = map(id, part.fp32_from_float16_groups[group])
        copied = dict(zip(copies, part.float16_groups[group], strict=True))
    return [_Stepped(each, copied.get(id(each), each)) for each in tensors]


def _first_element(part: Any, parameter: torch.Tensor) -> int:
    buffer, dtypes, bucket = part.model_param_gbuf_map[parameter]
    return int(part.gbuf_ranges[buffer][dtypes][bucket]["param_map"][parameter]["param"].start)
