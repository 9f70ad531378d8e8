"""The parameters that FSDP1 has flattened, each under its own name and at its place in the whole.

With `use_orig_params` the modules keep their parameters, as flat views of this rank's shard.
Without, an empty tensor stands for each, and the optimizer steps the flat parameter.
"""

import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..tensors.pieces import Piece, flat_piece
from ..torch_compat import eager as private
from ..torch_compat import fsdp1
from .by_identity import ByIdentity

FLAT_NAME = fsdp1.FLAT_PARAMETER


class _FlatShard:
    """This rank's memory of a flat parameter. That refers to its modules, so it is held weakly."""

    def __init__(self, flat: torch.Tensor, first: int, group: str) -> None:
        self.flat, self.first, self.group = weakref.ref(flat), first, group
        self.memory()

    def memory(self) -> torch.Tensor:
        if (flat := self.flat()) is not None:
            with private.unobserved():
                self._memory = fsdp1.own_shard(flat)
        return self._memory


@dataclass(frozen=True)
class _FlatPart:
    shard: _FlatShard
    shape: tuple[int, ...]
    first: int  # in the unsharded flat parameter
    is_stand_in: bool

    def piece_in(self, tensor: torch.Tensor) -> Piece:
        """This parameter's piece of a tensor that has an element for each of the shard's."""
        return flat_piece(tensor, self.first - self.shard.first, self.shape, self.shard.group)

    def placed(self, value: Any) -> Any:
        """This parameter's piece of a value of the stepped tensor, itself or the flat one."""
        if not isinstance(value, torch.Tensor) or not (value.dim() or not self.shape):
            return value
        memory = self.shard.memory()
        if self.is_stand_in:
            return self.piece_in(value) if value.shape == memory.shape else value
        own = self.piece_in(memory)
        if value.numel() != own.tensor.numel():
            return value
        with private.unobserved():
            return own.at_same_place(value.detach().reshape(-1))


_parts = ByIdentity[_FlatPart]()  # by parameter or stand-in
_members = ByIdentity[dict[int, torch.Tensor]]()  # by flat parameter, those in it by their numbers
_held = ByIdentity[dict[str, torch.Tensor]]()  # by module, its own by their names


def register(flat: torch.Tensor, first: int, group: str) -> None:
    """Note a flat parameter, and the parameters in it.

    `first` is the index of this rank's first element, and `group` holds the others.
    """
    if flat in _members:
        return
    shard, _members[flat] = _FlatShard(flat, first, group), {}
    for each in fsdp1.flattened(flat):
        with private.unobserved():
            stand_in = torch.empty(0, dtype=flat.dtype, device="cpu")
            stand_in.requires_grad_(flat.requires_grad)
        parameter = each.parameters[0] if each.parameters else stand_in
        _members[flat][each.number] = parameter
        for held in parameter, *each.parameters[1:]:
            _parts[held] = _FlatPart(shard, each.shape, each.first, not each.parameters)
        for module, name in each.holders:
            _held[module] = {**(_held.get(module) or {}), name: parameter}


def are_in_use() -> bool:
    return bool(_members)


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """A module's own parameters, whatever FSDP1 has put in their place at this moment."""
    own = private.own_parameters(module)
    if not _members:
        return own
    held, flat = _held.get(module) or {}, own.get(fsdp1.FLAT_PARAMETER)
    if not held and flat is None:
        return own
    # FSDP1 takes the parameters out and puts them back, in another order.
    others = {name: each for name, each in own.items() if each not in _members}
    found = {**held, **others}
    for name, each in held.items():
        if _parts[each].is_stand_in or not isinstance(found[name], nn.Parameter):
            found[name] = each
    return found


def flat_shard(module: nn.Module) -> Callable[[], torch.Tensor] | None:
    """Gives this rank's memory of the flat parameter that a module holds, if it holds one."""
    flat = private.own_parameters(module).get(FLAT_NAME) if _members else None
    return None if flat is None else next((_parts[p].shard.memory for p in _within(flat)), None)


def weight_of(parameter: torch.Tensor) -> Piece | None:
    if (part := _parts.get(parameter)) is None:
        return None
    # A script may assign to `.data`, which reaches the shard only at the next forward pass.
    own = None if part.is_stand_in else part.placed(parameter)
    return own if isinstance(own, Piece) else part.piece_in(part.shard.memory())


def unflattened(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """What an optimizer steps, with each flat parameter replaced by those in it."""
    if not _members:
        return tensors
    return [each for tensor in tensors for each in _within(tensor) or [tensor]]


def _within(flat: torch.Tensor) -> list[torch.Tensor]:
    return list((_members.get(flat) or {}).values())


def parameter_at(node: Any) -> torch.Tensor | None:
    """The leaf, or the flattened parameter, whose gradient goes into this node of a graph."""
    parameter: torch.Tensor | None = getattr(node, "variable", None)
    if parameter is None and _members and (viewed := fsdp1.viewed_part(node)):
        parameter = (_members.get(viewed[0]) or {}).get(viewed[1])
    return parameter


def gradient_of(parameter: torch.Tensor) -> torch.Tensor | Piece | None:
    """This rank's piece of the reduced gradient, if the parameter is flattened."""
    if (part := _parts.get(parameter)) is None:
        return None
    stepped = part.shard.flat() if part.is_stand_in else parameter
    gradient: torch.Tensor | Piece | None = None if stepped is None else part.placed(stepped.grad)
    return gradient


def local_gradients(flat: torch.Tensor) -> Iterable[tuple[torch.Tensor, torch.Tensor]]:
    """Each parameter with its view of the flat gradient, as that is about to be reduced."""
    for parameter in _within(flat) if flat.grad is not None else ():
        part = _parts[parameter]
        with private.unobserved():
            whole = flat_piece(flat.grad, part.first, part.shape, "").tensor  # type: ignore[arg-type]
            view = whole.view(part.shape)
        yield parameter, view


def split_state(state: Mapping[torch.Tensor, object]) -> Mapping[torch.Tensor, object]:
    """An optimizer's state by flattened parameter, in pieces."""
    if not _members:
        return state
    found = dict(state)
    for tensor, own in state.items():
        for parameter in _within(tensor) or ([tensor] if tensor in _parts else []):
            placed = _parts[parameter].placed
            if isinstance(own, dict):
                found[parameter] = {key: placed(value) for key, value in own.items()}
            else:
                found[parameter] = placed(own)
    return {tensor: own for tensor, own in found.items() if tensor not in _members}
