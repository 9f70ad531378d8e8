"""The tensor digest in numpy: an exact, order-sensitive weighted sum of words, mod 2^64."""

import re
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

_MASK = (1 << 64) - 1
_GOLDEN = 0x9E3779B97F4A7C15
_FIRST = 0xBF58476D1CE4E5B9
_SECOND = 0x94D049BB133111EB
_ROW = 1024  # words that share a row key
_BLOCK = 64 * _ROW  # 8-byte elements mixed at a time, so that the temporaries stay in cache
_KEYED_ROWS = 1024


def _mix(z: NDArray[np.uint64]) -> NDArray[np.uint64]:
    # Arrays wrap around silently; numpy's scalars would warn.
    z = z ^ (z >> np.uint64(30))
    z *= np.uint64(_FIRST)
    z ^= z >> np.uint64(27)
    z *= np.uint64(_SECOND)
    z ^= z >> np.uint64(31)
    return z


@lru_cache(maxsize=64)
def _keys(start: int, count: int) -> NDArray[np.uint64]:
    ordinals = np.arange(start + 1, start + 1 + count, dtype=np.uint64)
    return _mix(ordinals * np.uint64(_GOLDEN)) | np.uint64(1)


_COLUMN_KEYS = _keys(0, _ROW)


def digest_bytes(data: NDArray[np.uint8], *, wide: bool = False, offset: int = 0) -> int:
    """Digest contiguous bytes; `wide` says that they are 8-byte elements.

    `offset` is the index of the first word (of the first element, if `wide`) in the whole
    tensor, so that the digests of its pieces add up to the tensor's, mod 2^64.
    """
    data = data.reshape(-1)
    size, word = (8, "<u8") if wide else (4, "<u4")
    count, spare = divmod(data.size, size)
    total = _weighted_sum(data[: count * size].view(word), wide, offset) if count else 0
    if spare:
        padded = np.frombuffer(data[-spare:].tobytes().ljust(size, b"\0"), word)
        total += _weighted_sum(padded, wide, offset + count)
    return total & _MASK


def _weighted_sum(words: NDArray[np.uint64], wide: bool, offset: int) -> int:
    total = start = 0
    while start < words.size:
        row, column = divmod(offset + start, _ROW)
        keyed_block, keyed_row = divmod(row, _KEYED_ROWS)
        left = words.size - start
        width = min(_ROW - column, left)
        rows = min(left // _ROW, _KEYED_ROWS - keyed_row) if width == _ROW else 1
        if wide:
            rows = min(rows, _BLOCK // _ROW)
        block = words[start : start + rows * width].reshape(rows, width)
        column_keys = _COLUMN_KEYS[column : column + width]
        sums = np.einsum("ij,j->i", _mix(block) if wide else block, column_keys)
        row_keys = _keys(_ROW + keyed_block * _KEYED_ROWS, _KEYED_ROWS)
        total += int(np.einsum("i,i->", sums, row_keys[keyed_row : keyed_row + rows]))
        start += rows * width
    return total


_FIRST_KEY_INVERSE = pow(int(_COLUMN_KEYS[0]) * int(_keys(_ROW, 1)[0]), -1, 1 << 64)
_RECOVERABLE = re.compile(r"float(16|32|64)|u?int(8|16|32|64)|bool")


def _unmix(z: int) -> int:
    z ^= z >> 31 ^ z >> 62
    z = z * pow(_SECOND, -1, 1 << 64) & _MASK
    z ^= z >> 27 ^ z >> 54
    z = z * pow(_FIRST, -1, 1 << 64) & _MASK
    return z ^ z >> 30 ^ z >> 60


def recover(digest: int, dtype: str, shape: tuple[int, ...]) -> float | int | bool | None:
    """The value of a one-element tensor, such as a loss: its digest can be inverted."""
    if any(length != 1 for length in shape):
        return None
    word = int(digest) * _FIRST_KEY_INVERSE & _MASK
    if dtype == "bfloat16":
        word, dtype = word << 16, "float32"
    if not _RECOVERABLE.fullmatch(dtype):
        return None
    element = np.dtype(dtype).newbyteorder("<")
    size = element.itemsize
    if size == 8:
        word = _unmix(word)
    if word >> 8 * size:
        return None
    value: float | int | bool = np.frombuffer(word.to_bytes(size, "little"), element).item()
    return value
