"""Digest host memory in place.

It is read through its address: `Tensor.numpy()` would mark the storage as not resizable, and
rejects bfloat16 and fp8.
"""

import ctypes
import math
import sys
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from tracetui.trace.digest import digest_bytes

CHUNK_ELEMENTS = 1 << 18

MemoryDigest = Callable[[int, int, tuple[int, ...], tuple[int, ...]], int]


def memory_at(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_ubyte * size).from_address(address))


def numpy_digest(
    address: int, item_size: int, shape: tuple[int, ...], strides: tuple[int, ...]
) -> int:
    """The digest without the C extension. `strides` counts elements, and is () if contiguous."""
    count = math.prod(shape)
    if count == 0:
        return 0
    wide = item_size == 8
    if not strides:
        memory = memory_at(address, count * item_size)
        return digest_bytes(np.frombuffer(memory, np.uint8), wide=wide)

    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    memory = memory_at(address, span * item_size)
    dtype = np.dtype(f"u{item_size}" if item_size <= 8 else f"V{item_size}")
    view = np.ndarray(shape, dtype, memory, strides=[each * item_size for each in strides])
    total = 0
    for start in range(0, count, CHUNK_ELEMENTS):
        chunk = view.flat[start : start + CHUNK_ELEMENTS] if count > CHUNK_ELEMENTS else view.copy()
        offset = start if wide else start * item_size // 4
        total += digest_bytes(chunk.reshape(-1).view(np.uint8), wide=wide, offset=offset)
    return total % 2**64


digest_memory: MemoryDigest = numpy_digest
with suppress(ImportError):
    from ._native import digest

    digest_memory = digest if sys.byteorder == "little" else numpy_digest
