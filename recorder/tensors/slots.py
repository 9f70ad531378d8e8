"""Turn a tensor or a Python value into slots, without changing it or keeping it alive."""

import contextlib
import enum
import functools
import hashlib
import struct
from collections import deque
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from tracetui.trace.records import STATISTICS, Placement, Role, Slot
from tracetui.trace.vocabulary import ValueType

from ..buffer.records import (
    MOST_SLOT_SITES,
    OpenSlot,
    Pending,
    Statistics,
    next_id,
    text_slot,
    value_slot,
)
from ..interruptions import pass_on_interruption
from ..torch_compat import eager as private
from .cuda import captures
from .digest.deferred import defer, defers_on_host
from .digest.host import digest_memory
from .digest.pages import put, start_transfer
from .digest.placed import digest_placed

Table = NDArray[np.float64]

LONGEST_TEXT = 80
STATS_CHUNK = 1 << 22  # elements
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_UNREAD = Role.UNREAD  # an enum's member is slow to look up
_FLOAT = struct.Struct("<d")
_COMPRESSED_PARTS = {
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}


@functools.lru_cache(MOST_SLOT_SITES)
def _site(
    name: str,
    role: Role,
    dtype: torch.dtype | str,
    shape: tuple[int, ...],
    device: torch.device | str,
    strides: tuple[int, ...] = (),
    placement: Placement | None = None,
) -> Slot:
    # Takes what the tensor gives as it is, so that a known site costs one lookup.
    dtype = str(dtype).removeprefix("torch.")
    return Slot(name, role, dtype, tuple(shape), str(device), strides, placement=placement)


def is_dense(tensor: torch.Tensor, /) -> bool:
    """Whether it is an ordinary strided tensor with a storage of its own."""
    return (
        type(tensor) in _PLAIN
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
        and not (private.is_wrapped(tensor) or private.is_batched(tensor))
    )


def describe(name: str, tensor: torch.Tensor, /) -> OpenSlot:
    """The tensor's type, with its bits left unread."""
    if type(tensor) in _PLAIN and not tensor.is_nested:
        shape: tuple[int, ...] = tensor.shape
    else:
        shapeless = tensor.is_nested or torch.nn.parameter.is_lazy(tensor)
        shape = () if shapeless else tuple([n if type(n) is int else 0 for n in tensor.shape])
    device = "cpu" if tensor.is_cpu else tensor.device
    return OpenSlot(_site(name, _UNREAD, tensor.dtype, shape, device))


def read_tensor(
    name: str,
    tensor: torch.Tensor,
    role: Role,
    on_unread: Callable[[str], None],
    on_part: Callable[[OpenSlot, torch.Tensor], None] | None = None,
) -> list[OpenSlot]:
    """One slot, or one for each part of a sparse, nested or wrapped tensor."""
    if is_dense(tensor):
        slot = read_dense(name, tensor, role)
        if on_part is not None and slot.site.role is role:
            on_part(slot, tensor)
        return [slot]
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta or private.is_fake(tensor):
        return [describe(name, tensor)]
    is_transformed = private.is_wrapped(tensor) or private.is_batched(tensor)
    if is_transformed or private.is_pending_collective(tensor):
        return [describe(name, tensor)]
    try:
        parts = private.inner_tensors(tensor)
        if parts is None:
            with private.unobserved():
                parts = _parts(tensor)
    except Exception as error:
        pass_on_interruption(error)
        on_unread(f"a {type(tensor).__name__} of layout {tensor.layout} could not be read")
        return [describe(name, tensor)]
    return [
        slot
        for suffix, part in parts.items()
        if isinstance(part, torch.Tensor)
        for slot in read_tensor(
            f"{name}.{suffix}" if suffix else name, part, role, on_unread, on_part
        )
    ]


def _parts(tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    if tensor.layout is torch.sparse_coo:
        return private.coo_parts(tensor)
    if tensor.layout in _COMPRESSED_PARTS:
        return {part: getattr(tensor, part)() for part in _COMPRESSED_PARTS[tensor.layout]}
    if tensor.is_nested:
        return {str(at): part for at, part in enumerate(tensor.unbind())}
    if tensor.is_mkldnn:
        return {"": tensor.to_dense()}
    if tensor.is_quantized:
        return {"integers": tensor.int_repr(), "values": tensor.dequantize()}
    if private.has_python_dispatch(tensor) and tensor.numel() and not tensor.data_ptr():
        held = {key: part for key, part in vars(tensor).items() if isinstance(part, torch.Tensor)}
        if not held:
            raise TypeError("a wrapper subclass that does not say what it wraps")
        return held
    plain = tensor.detach()
    if type(plain) not in _PLAIN:
        raise TypeError("a subclass that cannot be unwrapped")
    return {"": plain}


def read_dense(
    name: str, tensor: torch.Tensor, role: Role, placement: Placement | None = None, /
) -> OpenSlot:
    """A dense tensor's slot. With a placement, it is digested where it lies in the whole."""
    on_host = tensor.is_cpu
    if not on_host and (tensor.is_meta or _is_capturing_graph(tensor)):
        return describe(name, tensor)
    dtype = tensor.dtype
    if tensor.is_conj() or tensor.is_neg():
        with private.unobserved():
            tensor = tensor.resolve_conj().resolve_neg()
    item_size = dtype.itemsize
    address = tensor.data_ptr()
    # Sharded training frees a parameter's storage and keeps its shape.
    if address in (0, tensor.storage_offset() * item_size) and tensor.numel():
        return describe(name, tensor)
    strides = () if tensor.is_contiguous() else tensor.stride()
    device = "cpu" if on_host else tensor.device
    site = _site(name, role, dtype, tensor.shape, device, strides, placement)
    if placement is not None and placement.whole != site.shape:
        return OpenSlot(site, digest_placed(tensor, placement))
    if on_host and not defers_on_host():
        return OpenSlot(site, digest_memory(address, item_size, site.shape, strides))
    return OpenSlot(site, defer(tensor))


def _is_capturing_graph(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and captures.is_open()


def _read_later(site: Slot, tensor: torch.Tensor) -> OpenSlot:
    """The end of `read_dense`, for a tensor on a device whose site is known."""
    if _is_capturing_graph(tensor):
        return describe(site.name, tensor)
    return OpenSlot(site, defer(tensor))


# The extension remembers the site that these gave for a name, dtype, device, shape and strides.
with contextlib.suppress(ImportError):
    from .._hot import tensor_functions

    is_dense, describe, read_dense = tensor_functions(
        getattr(torch.Tensor, "__dlpack_c_exchange_api__", None),
        _PLAIN,
        is_dense,
        describe,
        read_dense,
        _read_later,
        defers_on_host,
        digest_memory,
        OpenSlot(_site("", _UNREAD, "", (), "")),
        next_id,
    )


def dense_storage(value: object) -> torch.UntypedStorage | None:
    """The storage of a dense tensor. None for any other value."""
    return value.untyped_storage() if isinstance(value, torch.Tensor) and is_dense(value) else None


def hashed(name: str, data: bytes) -> OpenSlot:
    """A slot that holds only the hash of these bytes."""
    digest = int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")
    return value_slot(name, ValueType.HASH, digest)


def read_value(name: str, value: object, *, show_text: bool = True) -> OpenSlot:
    """A Python value's slot. A number is its digest, so a changing learning rate is no new site."""
    if type(value) is not float and isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float):
        return value_slot(name, ValueType.FLOAT, int.from_bytes(_FLOAT.pack(value), "little"))
    if isinstance(value, bool):
        return value_slot(name, ValueType.BOOL, int(value))
    if isinstance(value, int) and -(2**63) <= value < 2**63:
        return value_slot(name, ValueType.INT, value % 2**64)
    if isinstance(value, np.ndarray):
        return _read_array(name, value)
    text = _stable_repr(value)
    if show_text and len(text) <= LONGEST_TEXT:
        return text_slot(name, text)
    return hashed(name, text.encode(errors="backslashreplace"))


def read_constant(name: str, value: int | tuple[int, ...]) -> OpenSlot:
    """`read_value` for what recurs at every step, such as a dimension or a shape."""
    known = _constant(name, value)
    return OpenSlot(known.site, known.digest)


_constant = functools.lru_cache(MOST_SLOT_SITES, typed=True)(read_value)


def _read_array(name: str, array: np.ndarray) -> OpenSlot:
    if array.dtype.kind not in "biufc" or array.itemsize > 16:
        return hashed(name, _stable_repr(array.tolist()).encode(errors="backslashreplace"))
    dense = np.ascontiguousarray(array)
    digest = digest_memory(dense.ctypes.data, dense.itemsize, dense.shape, ())
    return OpenSlot(_site(name, Role.TENSOR, array.dtype.name, array.shape, "cpu"), digest)


def _stable_repr(value: object) -> str:
    """Text that is the same in every process: no addresses, no set order."""
    if type(value) is str or (type(value) is int and value.bit_length() <= 64):
        return repr(value)
    if isinstance(value, (list, tuple, deque)):
        if set(map(type, value)) == {int} and max(map(abs, value)) < 2**64:
            return repr(list(value))  # the same text, but faster: most views have such a list
        return f"[{', '.join(map(_stable_repr, value))}]"
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(map(_stable_repr, value)))}}}"
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, torch.device):
        return value.type
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format | enum.Enum):
        return str(value)
    if isinstance(value, int) and value.bit_length() > 64:
        return hex(value)
    if isinstance(value, str | bytes | int | float | complex | None):
        return repr(value)
    return f"<{type(value).__name__}>"


def measure(tensor: torch.Tensor) -> Statistics | None:
    """The `STATISTICS` of --stats. None for a dtype that torch stores but cannot compute with."""
    with private.unobserved():
        squares, largest, nans, infs = torch.zeros(4, dtype=torch.float64, device=tensor.device)
        for chunk in torch.split(tensor.reshape(-1), STATS_CHUNK) if tensor.numel() else ():
            try:
                sizes = chunk.to(torch.complex128 if chunk.is_complex() else torch.float64).abs()
            except (NotImplementedError, RuntimeError):
                return None
            nans, infs = nans + sizes.isnan().sum(), infs + sizes.isinf().sum()
            sizes.nan_to_num_(nan=0.0, posinf=0.0)
            largest = torch.maximum(largest, sizes.max())
            squares = squares + sizes.square_().sum()
        stats = torch.stack([squares.sqrt(), largest, nans, infs])
        return stats.tolist() if stats.is_cpu else put(stats)


def stats_table(rows: list[Statistics | None]) -> Table | Callable[[], Table] | None:
    """The slots' statistics as an array, with NaN where a slot has none. None if no slot has.

    If some are on a device, it is a function that waits for them, on any thread.
    """
    if set(map(type, rows)) <= {type(None)}:
        return None
    found = np.full((len(rows), len(STATISTICS)), np.nan)
    pending: dict[int, Pending] = {}
    for at, row in enumerate(rows):
        if isinstance(row, Pending):
            pending[at] = row
        elif row is not None:
            found[at] = row
    if not pending:
        return found
    fetch = start_transfer(list(pending.values()), len(STATISTICS))

    def wait() -> Table:
        found[list(pending)] = fetch().view(np.float64).reshape(-1, len(STATISTICS))
        return found

    return wait
