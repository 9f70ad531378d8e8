"""How two tensors differ, element by element, from their bytes.

numpy lacks bfloat16 and float8, so every dtype is read as unsigned words.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .result import TensorDifference

Words = NDArray[np.unsignedinteger[Any]]
CHUNK = 1 << 16  # elements at a time, so that temporaries stay at a few MiB
_RADIX_BITS = 16
PICTURE = 8, 32  # the most rows and columns
SHADES = 4


def _top_bit(size: int) -> int:
    return 1 << (8 * size - 1)


@dataclass(frozen=True)
class _Integer:
    size: int  # bytes
    signed: bool
    is_bool: bool = False

    def is_nan(self, words: Words) -> NDArray[np.bool_]:
        return np.zeros(len(words), np.bool_)

    def ordered(self, words: Words) -> Words:
        """Unsigned integers in the order of the values, with neighbours one apart."""
        return words ^ words.dtype.type(_top_bit(self.size)) if self.signed else words

    def decimal(self, word: int) -> str:
        if self.is_bool:
            return str(bool(word))
        return str(word - 2 * (word & _top_bit(self.size)) if self.signed else word)

    def numbers(self, words: Words) -> NDArray[np.float64]:
        return words.view(f"<{'i' if self.signed else 'u'}{self.size}").astype(np.float64)

    def binary(self, word: int) -> str:
        return f"{word:0{8 * self.size}b}"


class _NaN(Enum):
    ABOVE_INFINITY = auto()  # IEEE 754; the others have no infinity
    ALL_ONES = auto()
    NEGATIVE_ZERO = auto()


@dataclass(frozen=True)
class _Float:
    size: int  # bytes
    exponent: int  # bits
    fraction: int
    bias: int
    nan: _NaN = _NaN.ABOVE_INFINITY

    @property
    def _magnitude(self) -> int:
        return (1 << (self.exponent + self.fraction)) - 1

    def is_nan(self, words: Words) -> NDArray[np.bool_]:
        word = words.dtype.type
        magnitude = words & word(self._magnitude)
        if self.nan is _NaN.ABOVE_INFINITY:
            return magnitude > word(self._magnitude >> self.fraction << self.fraction)  # infinity
        if self.nan is _NaN.ALL_ONES:
            return np.asarray(magnitude == word(self._magnitude))
        return np.asarray(words == word(_top_bit(self.size)))

    def ordered(self, words: Words) -> Words:
        if self._magnitude & _top_bit(self.size):  # no sign bit
            return words
        # Both zeros land on the middle, and an infinity is one step past the largest number.
        middle = words.dtype.type(_top_bit(self.size))
        magnitude = words & words.dtype.type(self._magnitude)
        return np.where(words == magnitude, middle + magnitude, middle - magnitude)

    def decimal(self, word: int) -> str:
        if self.is_nan(np.array([word], f"<u{self.size}"))[0]:
            return "nan"
        magnitude = word & self._magnitude
        value = self._value(magnitude) * (1 if word == magnitude else -1)
        # float32's shortest form tells apart the values of every narrower type too.
        return repr(value) if self.size == 8 else str(np.float32(value))

    def numbers(self, words: Words) -> NDArray[np.float64]:
        if self.size > 2:
            with np.errstate(invalid="ignore"):  # a signalling NaN
                return words.view(f"<f{self.size}").astype(np.float64)
        return self._every_number[words]

    @cached_property
    def _every_number(self) -> NDArray[np.float64]:
        words = np.arange(1 << 8 * self.size, dtype=f"<u{self.size}")
        magnitudes = words & words.dtype.type(self._magnitude)
        values = np.array([self._value(each) for each in range(self._magnitude + 1)])[magnitudes]
        return np.where(self.is_nan(words), np.nan, np.where(words == magnitudes, values, -values))

    def _value(self, magnitude: int) -> float:
        exponent, fraction = divmod(magnitude, 1 << self.fraction)
        if self.nan is _NaN.ABOVE_INFINITY and exponent == (1 << self.exponent) - 1:
            return math.inf
        if exponent == 0 and self.fraction:
            return math.ldexp(fraction, 1 - self.bias - self.fraction)
        return math.ldexp(fraction + (1 << self.fraction), exponent - self.bias - self.fraction)

    def binary(self, word: int) -> str:
        bits = f"{word:0{8 * self.size}b}"
        sign, point = len(bits) - self.exponent - self.fraction, len(bits) - self.fraction
        return f"{bits[:sign]} {bits[sign:point]} {bits[point:]}".strip()


_HALF, _SINGLE, _DOUBLE = _Float(2, 5, 10, 15), _Float(4, 8, 23, 127), _Float(8, 11, 52, 1023)
# Of one element, or of one part if it is complex.
_ENCODINGS: dict[str, _Integer | _Float] = {
    "float64": _DOUBLE,
    "float32": _SINGLE,
    "float16": _HALF,
    "bfloat16": _Float(2, 8, 7, 127),
    "float8_e5m2": _Float(1, 5, 2, 15),
    "float8_e5m2fnuz": _Float(1, 5, 2, 16, _NaN.NEGATIVE_ZERO),
    "float8_e4m3fn": _Float(1, 4, 3, 7, _NaN.ALL_ONES),
    "float8_e4m3fnuz": _Float(1, 4, 3, 8, _NaN.NEGATIVE_ZERO),
    "float8_e8m0fnu": _Float(1, 8, 0, 127, _NaN.ALL_ONES),
    "complex128": _DOUBLE,
    "complex64": _SINGLE,
    "complex32": _HALF,
    "bool": _Integer(1, signed=False, is_bool=True),
    **{f"int{8 * size}": _Integer(size, signed=True) for size in (1, 2, 4, 8)},
    **{f"uint{8 * size}": _Integer(size, signed=False) for size in (1, 2, 4, 8)},
}


@dataclass(frozen=True)
class _TensorPair:
    a: Words
    b: Words
    encoding: _Integer | _Float

    def positions(self) -> Iterator[NDArray[np.intp]]:
        """The flat indices of the elements that differ, a chunk at a time."""
        for start in range(0, len(self.a), CHUNK):
            chunk = slice(start, start + CHUNK)
            if len(found := np.flatnonzero(self.a[chunk] != self.b[chunk])):
                yield found + start

    def distances(self, at: NDArray[np.intp]) -> NDArray[np.uint64]:
        """The steps from each value to its partner, leaving out pairs that hold a NaN."""
        a, b, encoding = self.a[at], self.b[at], self.encoding
        comparable = ~(encoding.is_nan(a) | encoding.is_nan(b))
        x, y = encoding.ordered(a[comparable]), encoding.ordered(b[comparable])
        return np.asarray(np.maximum(x, y) - np.minimum(x, y), np.uint64)


def tensor_difference(
    a: bytes, b: bytes, dtype: str, shape: tuple[int, ...]
) -> TensorDifference | None:
    """Compares row-major little-endian bytes.

    None if they are equal, the dtype is unknown, or their length does not fit the shape.
    A complex tensor is read as `torch.view_as_real` gives it: indices gain a last dimension.
    """
    encoding = _ENCODINGS.get(dtype)
    if encoding is None or any(size < 0 for size in shape):
        return None
    dims = (*shape, 2) if dtype.startswith("complex") else shape
    elements = math.prod(dims)
    if not len(a) == len(b) == elements * encoding.size or a == b:
        return None
    word = f"<u{encoding.size}"
    pair = _TensorPair(np.frombuffer(a, word), np.frombuffer(b, word), encoding)

    differing = measured = most = 0
    axes = [(size, math.prod(dims[axis + 1 :])) for axis, size in enumerate(dims)]
    box = [(size, 0) for size in dims]
    for at in pair.positions():
        differing += len(at)
        for axis, (size, stride) in enumerate(axes):
            low, high = box[axis]
            if high - low < size:
                along = at // stride % size
                box[axis] = min(low, int(along.min())), max(high, int(along.max()) + 1)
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
        first_index=tuple(first // stride % size for size, stride in axes),
        most_ulps=most if measured else None,
        median_ulps=_select(pair, (measured - 1) // 2, most) if measured else None,
        values=(encoding.decimal(word_a), encoding.decimal(word_b)),
        bits=(encoding.binary(word_a), encoding.binary(word_b)),
        picture=_picture(pair, *as_matrix(elements, shape)) if elements > 1 else (),
    )


def numbers_in(data: bytes, dtype: str) -> Iterator[NDArray[np.float64]] | None:
    """The values, a chunk at a time. None if the dtype is unknown."""
    if (encoding := _ENCODINGS.get(dtype)) is None:
        return None
    words = np.frombuffer(data, f"<u{encoding.size}", len(data) // encoding.size)
    return (encoding.numbers(words[at : at + CHUNK]) for at in range(0, len(words), CHUNK))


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
        last_row = len(pair.a) - (height - 1) * width
        held[-1] = np.clip(last_row - np.arange(columns) * across, 1, across)
    counts = differing.reshape(rows, columns)
    shades = np.where(counts == held, SHADES, -(-counts * (SHADES - 1) // held))
    return tuple(map(tuple, shades.tolist()))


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
