"""Give a kernel back the dispatch keys that PyTorch turns off around a mode.

A kernel that calls other ops needs them: without the Conjugate key a lazy `conj()` is ignored, so
a complex `lstsq` is simply wrong, and without autocast a custom op multiplies in float32.
"""

import functools
from typing import Any

import torch
from torch.overrides import enable_reentrant_dispatch

from ...torch_compat import eager as private
from .mode_effects import AUTOCAST_INSIDE

_torch: Any = torch  # its type stubs leave out what is used here
_KEYS = _torch.DispatchKey.__members__
_AUTOCAST = tuple(name for name in _KEYS if name.startswith("Autocast"))

# They have done their work on this op by the time that a mode sees it.
_ALREADY_APPLIED = (
    "ADInplaceOrView",
    "AutogradFunctionality",
    "AutogradNestedTensor",
    "AutogradOther",
    "Functionalize",
    "PreDispatch",
)


def call_as_without_mode(mode: Any, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an op from inside the mode's handler, as it would have run had there been no mode."""
    stay_off = _keys_off_inside(op)
    if stay_off is None:
        for each in args:
            if isinstance(each, torch.Tensor) and each.is_complex():
                break
        else:
            return op(*args, **kwargs)
        stay_off = _key_set(*_ALREADY_APPLIED, *_AUTOCAST)
    if private.schema(op) is None or private.is_tracing():
        return op(*args, **kwargs)
    with enable_reentrant_dispatch(), _torch.ExcludeDispatchKeyGuard(stay_off):
        private.place_mode(mode, present=False)  # the restored keys would still send ops to it
        return op(*args, **kwargs)


def has_tangent(mode: Any, args: Any) -> bool:
    """Whether forward-mode autograd follows an argument. Call it from the mode's handler."""
    unpack = _torch.autograd.forward_ad.unpack_dual
    with enable_reentrant_dispatch(), torch.no_grad():
        private.place_mode(mode, present=False)
        tensors = (each for each in args if isinstance(each, torch.Tensor))
        return any(unpack(tensor).tangent is not None for tensor in tensors)


@functools.lru_cache(maxsize=8192)
def _keys_off_inside(op: Any) -> Any:
    """The keys that stay off inside a kernel. None if it needs none back, complex inputs aside.

    The keys come back as they were at the outermost op, whose own autocast rule may since have
    turned autocast off. So only kernels that are known to call other ops get it back.
    """
    schema = private.schema(op)
    if schema is None:
        return None
    try:
        # Under inference_mode, composite ops reach the mode whole.
        is_composite = op.has_kernel_for_dispatch_key(_KEYS["CompositeImplicitAutograd"])
        cast_already = [name for name in _AUTOCAST if op.has_kernel_for_dispatch_key(_KEYS[name])]
    except RuntimeError:  # known to TorchScript alone
        return None
    if is_composite or op.namespace != "aten" or schema.name in AUTOCAST_INSIDE:
        return _key_set(*_ALREADY_APPLIED, *cast_already)
    return None


@functools.cache
def _key_set(*names: str) -> Any:
    keys = _torch.DispatchKeySet(_KEYS["Undefined"])
    for name in names:
        if name in _KEYS:
            keys = keys.add(_KEYS[name])
    return keys
