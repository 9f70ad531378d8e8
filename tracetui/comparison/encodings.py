"""What the bits of each dtype mean. numpy lacks bfloat16 and float8, so all are read as words."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.unsignedinteger[Any]]


@dataclass(frozen=True)
class Encoding(ABC):
    size: int  # bytes

    @property
    def top_bit(self) -> int:
        return 1 << (8 * self.size - 1)

    def words(self, data: bytes) -> Words:
        return np.frombuffer(data, f"<u{self.size}")

    def distances(self, a: Words, b: Words) -> NDArray[np.uint64]:
        """The steps from each value to its partner, leaving out pairs that hold a NaN."""
        comparable = ~(self.is_nan(a) | self.is_nan(b))
        x, y = self.ordered(a[comparable]), self.ordered(b[comparable])
        distances: NDArray[np.uint64] = (np.maximum(x, y) - np.minimum(x, y)).astype(np.uint64)
        return distances

    @abstractmethod
    def is_nan(self, words: Words) -> NDArray[np.bool_]: ...

    @abstractmethod
    def ordered(self, words: Words) -> Words:
        """Unsigned integers in the order of the values, with neighbours one apart."""

    @abstractmethod
    def decimal(self, word: int) -> str: ...

    @abstractmethod
    def binary(self, word: int) -> str: ...


@dataclass(frozen=True)
class _Integer(Encoding):
    signed: bool

    def is_nan(self, words: Words) -> NDArray[np.bool_]:
        return np.zeros(len(words), np.bool_)

    def ordered(self, words: Words) -> Words:
        return words ^ words.dtype.type(self.top_bit) if self.signed else words

    def decimal(self, word: int) -> str:
        return str(word - 2 * (word & self.top_bit) if self.signed else word)

    def binary(self, word: int) -> str:
        return f"{word:0{8 * self.size}b}"


class _Boolean(_Integer):
    def decimal(self, word: int) -> str:
        return str(bool(word))


class _NaN(Enum):
    ABOVE_INFINITY = auto()  # IEEE 754; the others have no infinity
    ALL_ONES = auto()
    NEGATIVE_ZERO = auto()


@dataclass(frozen=True)
class _Float(Encoding):
    exponent: int  # bits
    fraction: int
    bias: int
    nan: _NaN = _NaN.ABOVE_INFINITY

    @property
    def _magnitude(self) -> int:
        return (1 << (self.exponent + self.fraction)) - 1

    @property
    def _infinity(self) -> int:
        return self._magnitude >> self.fraction << self.fraction

    def is_nan(self, words: Words) -> NDArray[np.bool_]:
        word = words.dtype.type
        magnitude = words & word(self._magnitude)
        found: NDArray[np.bool_]
        if self.nan is _NaN.ABOVE_INFINITY:
            found = magnitude > word(self._infinity)
        elif self.nan is _NaN.ALL_ONES:
            found = magnitude == word(self._magnitude)
        else:
            found = words == word(self.top_bit)
        return found

    def ordered(self, words: Words) -> Words:
        if self._magnitude & self.top_bit:  # no sign bit
            return words
        # Both zeros land on the middle, and an infinity is one step past the largest number.
        middle = words.dtype.type(self.top_bit)
        magnitude = words & words.dtype.type(self._magnitude)
        return np.where(words == magnitude, middle + magnitude, middle - magnitude)

    def decimal(self, word: int) -> str:
        if self.is_nan(np.array([word], f"<u{self.size}"))[0]:
            return "nan"
        magnitude = word & self._magnitude
        value = self._value(magnitude) * (1 if word == magnitude else -1)
        # float32's shortest form tells apart the values of every narrower type too.
        return repr(value) if self.size == 8 else str(np.float32(value))

    def _value(self, magnitude: int) -> float:
        if self.nan is _NaN.ABOVE_INFINITY and magnitude == self._infinity:
            return math.inf
        exponent, fraction = divmod(magnitude, 1 << self.fraction)
        if exponent == 0 and self.fraction:
            return math.ldexp(fraction, 1 - self.bias - self.fraction)
        return math.ldexp(fraction + (1 << self.fraction), exponent - self.bias - self.fraction)

    def binary(self, word: int) -> str:
        bits = f"{word:0{8 * self.size}b}"
        sign, point = len(bits) - self.exponent - self.fraction, len(bits) - self.fraction
        return f"{bits[:sign]} {bits[sign:point]} {bits[point:]}".strip()


_HALF, _SINGLE, _DOUBLE = _Float(2, 5, 10, 15), _Float(4, 8, 23, 127), _Float(8, 11, 52, 1023)
_ENCODINGS: dict[str, Encoding] = {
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
    "bool": _Boolean(1, signed=False),
    **{f"int{8 * size}": _Integer(size, signed=True) for size in (1, 2, 4, 8)},
    **{f"uint{8 * size}": _Integer(size, signed=False) for size in (1, 2, 4, 8)},
}


def encoding_of(dtype: str) -> Encoding | None:
    """The encoding of one element of `dtype`, or of one part if it is complex."""
    return _ENCODINGS.get(dtype)
