"""An op's arguments: copied so that it can run twice, and written down for `tracetui repro`."""

from typing import Any

import torch

from ..output.keeper import Keeper
from ..tensors.in_flight import byte_range
from ..tensors.leaves import tensors_in
from ..tensors.op_facts import Named, OpFacts
from ..tensors.slots import describe, is_dense
from ..torch_compat import eager as private

# Kernels choose their vector path by alignment, so a copy keeps its place within this many bytes.
ALIGNMENT = 256


def can_copy(tensor: torch.Tensor) -> bool:
    if not is_dense(tensor) or tensor.is_meta or tensor.is_conj() or tensor.is_neg():
        return False
    return not tensor.numel() or bool(tensor.untyped_storage().data_ptr())


def copy_of(arguments: Named) -> Named:
    """Copies with the same strides and aliasing.

    Even read-only tensors are copied: some ops write without declaring it.
    """
    spans: dict[torch.UntypedStorage, tuple[int, int]] = {}
    for tensor in tensors_in(arguments):
        start, stop = byte_range(tensor)
        start -= start % ALIGNMENT
        known = spans.get(tensor.untyped_storage(), (start, stop))
        spans[tensor.untyped_storage()] = min(start, known[0]), max(stop, known[1])

    with private.unobserved():
        copies = {}
        for storage, (start, stop) in spans.items():
            memory = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            copies[storage] = memory[start:stop].clone().untyped_storage(), start
        return [(name, _moved(value, copies)) for name, value in arguments]


def _moved(value: Any, copies: dict[torch.UntypedStorage, tuple[torch.UntypedStorage, int]]) -> Any:
    if isinstance(value, list | tuple):
        return [_moved(each, copies) for each in value]
    if not isinstance(value, torch.Tensor):
        return value
    storage, start = copies[value.untyped_storage()]
    offset = int(value.storage_offset()) - start // value.element_size()
    copy = torch.empty(0, dtype=value.dtype, device=value.device)
    copy.set_(storage, offset, value.shape, value.stride())
    # Some kernels save less, or take another path, when no gradient is wanted.
    return copy.requires_grad_(value.requires_grad)


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    with private.unobserved():
        flat = (
            each.resolve_conj().resolve_neg().contiguous().as_strided((each.numel(),), (1,))
            for each in (a, b)
        )
        return torch.equal(*(each.view(torch.uint8) for each in flat))


class _CannotWrite(Exception):
    """An argument is too large to keep, or is not plain data."""


def recipe(
    op: Any, facts: OpFacts, arguments: Named, positional: int, keeper: Keeper
) -> dict[str, Any] | None:
    """The call as plain data. None if an argument cannot be written down."""
    try:
        values = [
            (name, _plain(value, None if name in facts.unread else keeper))
            for name, value in arguments
        ]
    except _CannotWrite:
        return None
    return {
        "op": str(op),
        "args": [value for _, value in values[:positional]],
        "kwargs": dict(values[positional:]),
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
        "seeded": facts.is_random,
        "scratch": sorted(facts.scratch_outputs),
    }


def _plain(value: Any, keeper: Keeper | None) -> Any:
    if isinstance(value, torch.Tensor):
        site = describe("", value).site
        layout = {
            "dtype": site.dtype,
            "shape": list(site.shape),
            "strides": list(value.stride()),
            "device": site.device,
        }
        if keeper is None:
            return {"empty": layout}
        if (key := keeper.keep(value)) is None:
            raise _CannotWrite
        return {"tensor": {"digest": f"{key.digest:016x}", **layout}}
    if isinstance(value, list | tuple):
        return [_plain(each, keeper) for each in value]
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return {"torch": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"device": str(value)}
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    if isinstance(value, torch.Generator):
        return None  # the script seeds the default one
    if isinstance(value, bool | int | float | str | None):
        return value
    raise _CannotWrite
