"""Kept tensors: the lists that say where their pieces are, and putting the pieces together."""

import math
import re
from collections.abc import Callable
from functools import cached_property

import numpy as np

from tracetui.trace import limits
from tracetui.trace.errors import Malformed
from tracetui.trace.metadata import TensorKey
from tracetui.trace.text import fit

from .chunks import Chunk, ChunkKind, ChunkSource, Reopen
from .payload import Payload, column, field, maps, text

KEYS_PER_CHUNK = limits.CONTAINER_LENGTH
_MOST_PIECES = limits.TENSOR_BYTES // limits.TENSOR_PIECE_BYTES
_LISTED_DAMAGE = 20
_SIZED_DTYPE = re.compile(r"(?:b?float|u?int|complex)(8|16|32|64|128)(?:_e[0-9a-z]+)?")


def item_size(dtype: str) -> int | None:
    """The bytes in one element, where the dtype's name tells."""
    if match := _SIZED_DTYPE.fullmatch(dtype):
        return int(match[1]) // 8
    return 1 if dtype == "bool" else None


def fits(key: TensorKey, length: int) -> bool:
    """Whether a tensor of this dtype and shape can have this many bytes."""
    if len(key.shape) > limits.DIMENSIONS or not all(0 <= each < 1 << 63 for each in key.shape):
        return False
    elements, size = math.prod(key.shape), item_size(key.dtype)
    if size is None:
        return any(length == elements * each for each in (1, 2, 4, 8, 16))
    return length == elements * size


def encode_key(key: TensorKey) -> Payload:
    shape = np.array(key.shape, "<i8").tobytes()
    return {"digest": int(key.digest), "dtype": fit(key.dtype), "shape": shape}


def decode_key(payload: Payload) -> TensorKey:
    shape = tuple(column(payload, "shape", "<i8", most=limits.DIMENSIONS).tolist())
    digest = field(payload, "digest", int)
    if min((digest, *shape)) < 0:
        raise Malformed("a tensor's digest or shape is negative")
    return TensorKey(digest, text(payload.get("dtype")), shape)


def encode_kept(kept: list[tuple[TensorKey, list[int]]]) -> Payload:
    tensors = [{**encode_key(key), "pieces": np.array(at, "<u8").tobytes()} for key, at in kept]
    return {"tensors": tensors}


class KeptTensors:
    """Reads the lists when a tensor is first asked for. Adds what it finds lost to `damage`."""

    def __init__(self, reopen: Reopen, lists: list[Chunk], damage: list[str]) -> None:
        self._reopen = reopen
        self._lists = lists
        self._damage = damage
        self._reported = 0

    def __contains__(self, key: TensorKey) -> bool:
        return key in self._pieces

    def read(self, key: TensorKey) -> bytes | None:
        if key not in self._pieces:
            return None
        try:
            with self._reopen() as source:
                return _assemble(source, key, self._pieces[key])
        except Malformed:
            name = f"{key.dtype}{list(key.shape)} with digest {key.digest:016x}"
            self._report(f"The kept tensor {name} is damaged and cannot be read.")
            return None

    def verify(self, before_each: Callable[[], None]) -> None:
        for key in self._pieces:
            before_each()
            self.read(key)

    @cached_property
    def _pieces(self) -> dict[TensorKey, list[int]]:
        pieces: dict[TensorKey, list[int]] = {}
        if not self._lists:
            return pieces
        with self._reopen() as source:
            for chunk in self._lists:
                if len(pieces) >= limits.KEPT_TENSORS:
                    self._report("The trace lists more kept tensors than the format allows.")
                    break
                try:
                    pieces |= {
                        decode_key(each): column(each, "pieces", "<u8", most=_MOST_PIECES).tolist()
                        for each in maps(source.payload(chunk), "tensors")
                    }
                except Malformed:
                    span = f"{chunk.offset:,} to {chunk.end - 1:,}"
                    self._report(f"Bytes {span} are damaged: some kept tensors are lost.")
        return pieces

    def _report(self, sentence: str) -> None:
        if self._reported >= _LISTED_DAMAGE:
            sentence = "More kept tensors are damaged."
        if sentence not in self._damage:
            self._damage.append(sentence)
            self._reported += 1


def _assemble(source: ChunkSource, key: TensorKey, offsets: list[int]) -> bytes:
    if len(set(offsets)) < len(offsets):
        raise Malformed("a piece is listed twice")
    pieces = []
    for offset in offsets:
        pieces.append(field(source.payload_at(offset, ChunkKind.PIECE), "bytes", bytes))
        if len(pieces[-1]) > limits.TENSOR_PIECE_BYTES:
            raise Malformed("larger than the format allows")
    if not fits(key, sum(map(len, pieces))):
        raise Malformed("its length does not fit its dtype and shape")
    return b"".join(pieces)
