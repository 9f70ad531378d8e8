"""How two tensors differ, element by element, from their bytes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .encodings import Encoding, Words, encoding_of
from .result import TensorDifference

CHUNK = 1 << 16  # elements at a time, so that temporaries stay at a few MiB
_RADIX_BITS = 16
PICTURE = 8, 32  # the most rows and columns
SHADES = 4


@dataclass(frozen=True)
class _TensorPair:
    a: Words
    b: Words
    encoding: Encoding

    def positions(self) -> Iterator[NDArray[np.intp]]:
        """The flat indices of the elements that differ, a chunk at a time."""
        for start in range(0, len(self.a), CHUNK):
            chunk = slice(start, start + CHUNK)
            found = np.flatnonzero(self.a[chunk] != self.b[chunk])
            if len(found):
                yield found + start

    def distances(self, at: NDArray[np.intp]) -> NDArray[np.uint64]:
        return self.encoding.distances(self.a[at], self.b[at])


def tensor_difference(
    a: bytes, b: bytes, dtype: str, shape: tuple[int, ...]
) -> TensorDifference | None:
    """Compares row-major little-endian bytes.

    None if they are equal, the dtype is unknown, or their length does not fit the shape.
    A complex tensor is read as `torch.view_as_real` gives it: indices gain a last dimension.
    """
    encoding = encoding_of(dtype)
    if encoding is None or any(size < 0 for size in shape):
        return None
    dims = (*shape, 2) if dtype.startswith("complex") else shape
    elements = math.prod(dims)
    if not len(a) == len(b) == elements * encoding.size or a == b:
        return None
    pair = _TensorPair(encoding.words(a), encoding.words(b), encoding)

    differing = measured = most = 0
    box = [(size, 0) for size in dims]
    for at in pair.positions():
        differing += len(at)
        box = _widened(box, at, dims)
        distances = pair.distances(at)
        measured += len(distances)
        most = max(most, int(distances.max(initial=0)))

    first = int(next(pair.positions())[0])
    word_a, word_b = int(pair.a[first]), int(pair.b[first])
    return TensorDifference(
        dtype=dtype,
        shape=shape,
        elements=elements,
        differing=differing,
        box=tuple(box),
        first_index=tuple(first // stride % size for size, stride in _strided(dims)),
        most_ulps=most if measured else None,
        median_ulps=_select(pair, (measured - 1) // 2, most) if measured else None,
        values=(encoding.decimal(word_a), encoding.decimal(word_b)),
        bits=(encoding.binary(word_a), encoding.binary(word_b)),
        picture=_picture(pair, *as_matrix(elements, shape)) if elements > 1 else (),
    )


def as_matrix(elements: int, shape: tuple[int, ...]) -> tuple[int, int]:
    """Rows and columns: the last dimension across. A vector is wrapped, and may end short."""
    long = [size for size in shape if size > 1]
    if len(long) > 1:
        rows = math.prod(long[:-1])
        return rows, elements // rows
    columns = max(min(elements, PICTURE[1]), math.ceil(elements / PICTURE[0]))
    return math.ceil(elements / columns), columns


def _picture(pair: _TensorPair, height: int, width: int) -> tuple[tuple[int, ...], ...]:
    down, across = math.ceil(height / PICTURE[0]), math.ceil(width / PICTURE[1])
    rows, columns = math.ceil(height / down), math.ceil(width / across)
    differing = np.zeros(rows * columns, np.int64)
    for at in pair.positions():
        cells = at // width // down * columns + at % width // across
        differing += np.bincount(cells, minlength=len(differing))
    # How many elements each cell holds: those at the edges may hold fewer.
    lengths = np.minimum(down, height - np.arange(rows) * down)
    held = np.outer(lengths, np.minimum(across, width - np.arange(columns) * across))
    if height * width > len(pair.a):
        held[-1] = np.clip(
            len(pair.a) - (height - 1) * width - np.arange(columns) * across, 1, across
        )
    counts = differing.reshape(rows, columns)
    shades = np.where(counts == held, SHADES, -(-counts * (SHADES - 1) // held))
    return tuple(map(tuple, shades.tolist()))


def _strided(dims: tuple[int, ...]) -> list[tuple[int, int]]:
    return [(size, math.prod(dims[axis + 1 :])) for axis, size in enumerate(dims)]


def _widened(
    box: list[tuple[int, int]], at: NDArray[np.intp], dims: tuple[int, ...]
) -> list[tuple[int, int]]:
    widened = []
    for (low, high), (size, stride) in zip(box, _strided(dims), strict=True):
        if high - low < size:
            along = at // stride % size
            low, high = min(low, int(along.min())), max(high, int(along.max()) + 1)
        widened.append((low, high))
    return widened


def _select(pair: _TensorPair, rank: int, most: int) -> int:
    """The `rank`-th smallest distance, 16 bits a pass, without holding all the distances."""
    buckets = 1 << _RADIX_BITS
    prefix = 0
    for shift in reversed(range(0, most.bit_length(), _RADIX_BITS)):
        counts = np.zeros(buckets, np.int64)
        for at in pair.positions():
            upper = pair.distances(at) >> np.uint64(shift)
            digits = upper[upper >> np.uint64(_RADIX_BITS) == prefix] & np.uint64(buckets - 1)
            counts += np.bincount(digits.astype(np.intp), minlength=buckets)
        digit = int(np.searchsorted(counts.cumsum(), rank, side="right"))
        rank -= int(counts[:digit].sum())
        prefix = prefix << _RADIX_BITS | digit
    return prefix
