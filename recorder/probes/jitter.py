"""--jitter: moves modules' outputs, and the gradients that come back to them, by one ULP or none.

This is the one part of the recorder that changes a run's bits. An element's move is a hash of the
seed, its place and its own bits. So no generator is drawn from, ranks that hold the same tensor
move it alike, and a recomputed activation comes out as it did the first time.
"""

import copy
import functools
import threading
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tracetui.trace.metadata import CaveatKind

from ..core.listeners import Listener
from ..core.patches import Function
from ..core.session import Session, guarded
from ..messages import warn
from ..state.registry import parameters_of
from ..tensors.leaves import leaf_tensors
from ..tensors.slots import is_dense
from ..torch_compat import eager as private

_BITS = {
    torch.float16: torch.int16,
    torch.bfloat16: torch.int16,
    torch.float32: torch.int32,
    torch.float64: torch.int64,
}
_MULTIPLIERS = 0x2545F491, 0x6C8E9CF5, 0x3D4D51CB  # odd, and below 2**31
_PERTURBED = "--jitter moved the results of its modules by rounding-sized noise"


@dataclass
class _JitteredCall:
    is_in_model: bool  # and not, say, a transform of the data
    has_children: bool = False


class _CallStack(threading.local):
    def __init__(self) -> None:
        self.stack: list[_JitteredCall] = []


class Jitter(Listener):
    """Wraps `Module.__call__`, and moves what each module returns."""

    def __init__(self, session: Session, seed: int) -> None:
        self.session = session
        self._seed = seed
        self._calls = _CallStack()
        self._is_announced = self._has_warned = False

    def install(self) -> None:
        # Before the probe of modules, which then records the moved outputs.
        enter, leave, calls = self._enter, self._leave, self._calls

        def wrap(original: Function) -> Function:
            def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
                if torch.compiler.is_compiling() or (call := enter(module)) is None:
                    return original(module, *args, **kwargs)
                try:
                    result = original(module, *args, **kwargs)
                finally:
                    calls.stack.pop()
                moved = leave(module, call, (args, kwargs), result)
                return result if moved is None else moved

            return call_module

        self.session.patches.wrap(nn.Module, "__call__", wrap)
        self.session.sink.caveat(CaveatKind.PERTURBED, _PERTURBED, quietly=True)
        self.session.listen(self)

    def step_written(self, step: int, can_stop: bool) -> None:
        if not (self._is_announced or self._has_warned):
            self._has_warned = True
            warn(f"--jitter found no module's output to move in step {step}, so it adds no noise")

    @guarded
    def _enter(self, module: nn.Module) -> _JitteredCall | None:
        if private.is_tracing() or torch.utils.data.get_worker_info() is not None:
            return None
        stack = self._calls.stack
        if stack:
            stack[-1].has_children = True
        is_inside = bool((stack and stack[-1].is_in_model) or self.session.loop.backward_depth)
        stack.append(_JitteredCall(is_inside or bool(parameters_of(module))))
        return stack[-1]

    @guarded
    def _leave(
        self, module: nn.Module, call: _JitteredCall, given: object, result: object
    ) -> object:
        own = private.own_parameters(module)
        has_weights = any(each is not None for each in own.values())
        if call.has_children and not has_weights:
            return None
        shared = set(map(_storage, leaf_tensors((given, own, private.own_buffers(module)))))
        moved: dict[int, Tensor] = {}

        def move(tensor: Tensor) -> Tensor:
            # A view, or a result in place: whoever holds that memory relies on sharing it.
            if not (call.is_in_model or tensor.requires_grad) or _storage(tensor) in shared:
                return tensor
            if id(tensor) not in moved:
                moved[id(tensor)] = self._move_output(tensor, has_weights)
            return moved[id(tensor)]

        return _with_tensors(result, move)

    def _move_output(self, tensor: Tensor, has_weights: bool) -> Tensor:
        moved: Tensor = _moved(tensor, self._seed, by_column=has_weights, spares_whole_numbers=True)
        if moved is tensor:
            return tensor
        if not self._is_announced:
            self._is_announced = True
            warn(
                f"--jitter is on (seed {self._seed}): it changes this run's bits by rounding-sized "
                "noise. Use its trace for --noise, and do not keep its weights."
            )
        if moved.requires_grad:
            moved.register_hook(functools.partial(self._move_gradient, has_weights))  # type: ignore[no-untyped-call]
        return moved

    @guarded
    def _move_gradient(self, has_weights: bool, gradient: Tensor | None) -> Tensor | None:
        return None if gradient is None else _moved(gradient, ~self._seed, by_column=has_weights)


def _storage(tensor: Tensor) -> object:
    local = private.local_tensor(tensor)
    return local.untyped_storage() if is_dense(local) else id(local)


def _with_tensors(value: Any, change: Function) -> Any:
    """The value with each tensor changed. A container is copied only if one in it was."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, dict):
        entries = {key: _with_tensors(each, change) for key, each in dict.items(value)}
        changed = {key: each for key, each in entries.items() if each is not dict.get(value, key)}
        value = copy.copy(value) if changed else value
        for key, each in changed.items():
            value[key] = each
    elif type(value) in (tuple, list) or (isinstance(value, tuple) and hasattr(value, "_make")):
        parts = [_with_tensors(each, change) for each in value]
        if any(new is not old for new, old in zip(parts, value, strict=True)):
            return getattr(value, "_make", type(value))(parts)
    return value


def _moved(tensor: Any, seed: int, *, by_column: bool, spares_whole_numbers: bool = False) -> Any:
    # A sum, so that autograd passes through. The tensor itself if it cannot be moved.
    if tensor.dtype not in _BITS or tensor.is_meta:
        return tensor
    local: Any = private.local_tensor(tensor)
    if private.is_pending_collective(local):
        local = private.awaited(local)
    if not is_dense(local) or not local.numel():
        return tensor
    with private.unobserved():
        moves = _moves(local, seed, by_column)
        if spares_whole_numbers:  # a mask or positions: no rounding touches them
            moves *= (local != local.round()).any()
    if private.is_dtensor(tensor):
        place = tensor.device_mesh, tensor.placements
        moves = type(tensor).from_local(moves, *place, shape=tensor.shape, stride=tensor.stride())
    return tensor + moves


def _moves(values: Tensor, seed: int, by_column: bool) -> Tensor:
    """What to add to reach a neighbouring number, or 0. Zeros and non-finite values stay."""
    bits = values.resolve_neg().view(_BITS[values.dtype])
    indices = torch.arange(values.numel(), device=values.device).view(values.shape)
    draws = _hash(_hash(indices + _hash_of(seed)) + bits)
    if by_column and values.dim():
        # Half of the elements follow their column, as a rounded weight errs alike in every row.
        width = values.shape[-1]
        column = _hash(indices.view(-1)[:width] + _hash_of(seed ^ width << 32))
        draws = torch.where(draws & 1 == 1, draws, column)
    neighbours = (bits + ((draws >> 1) % 3 - 1).to(bits.dtype)).view(values.dtype)
    moves: Tensor = (neighbours - values).nan_to_num_(0.0, 0.0, 0.0)
    return moves.masked_fill_((values == 0) | (values.abs() == torch.finfo(values.dtype).max), 0)


def _hash(numbers: Any) -> Any:
    """31 mixed bits of each integer's low 31. No product overflows 64 bits."""
    for multiplier in _MULTIPLIERS:
        numbers = (numbers & 0x7FFFFFFF) * multiplier & 0x7FFFFFFF
        numbers = numbers ^ numbers >> 15
    return numbers


@functools.lru_cache(256)
def _hash_of(seed: int) -> int:
    return int(_hash(_hash(seed) + (seed >> 31)))
