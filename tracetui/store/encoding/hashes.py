"""A step's five hashes, which prove two steps equal without decoding either."""

import struct
from functools import cache
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

from tracetui.trace.records import STATE_KINDS, Level, Phase, Record, decides
from tracetui.trace.text import fit

# One bit for each hash that covers an item: the three levels, then these two.
_STATE = 1 << len(Level)
_EVERYTHING = _STATE << 1
_HASHES = len(Level) + 2
_EMPTY = blake2b(digest_size=8)
_VALUES = struct.Struct(f"<{_HASHES}Q")
_FROM_LEVEL = {level: sum(1 << each for each in Level if each >= level) for level in Level}


def _identity(texts: tuple[str | None, ...], numbers: tuple[int, ...]) -> bytes:
    hashed = blake2b(digest_size=8)
    for each in texts:
        encoded = b"" if each is None else fit(each).encode()
        hashed.update(struct.pack("<i", -1 if each is None else len(encoded)) + encoded)
    hashed.update(struct.pack(f"<{len(numbers)}q", *numbers))
    return hashed.digest()


class HashPlan:
    """What is known from the layout alone: each item's identity, and the hashes that cover it.

    An item is a record, a slot or a kernel. Hashing items one by one makes the result
    independent of where a step was split into parts.
    """

    def __init__(self, records: tuple[Record, ...]) -> None:
        identity = cache(_identity)
        identities, covers, is_slot = bytearray(), bytearray(), bytearray()
        for record in records:
            is_state = record.kind in STATE_KINDS
            deciding = _EVERYTHING | _FROM_LEVEL[record.level]
            if is_state and record.phase is not Phase.INIT:
                deciding |= _STATE
            own = len(covers)
            names = record.kind, record.phase, record.name, record.model, record.module
            identities += identity(names, ())
            covers.append(deciding if is_state else _EVERYTHING)
            for is_output, slots in ((False, record.inputs), (True, record.outputs)):
                for slot in slots:
                    texts = slot.name, slot.dtype, slot.text
                    identities += identity(texts, (is_output, *slot.shape))
                    if decides(record, slot, is_output=is_output):
                        covers[own] = deciding
                        covers.append(deciding)
                    else:
                        covers.append(_EVERYTHING)
            is_slot += b"\0" + b"\1" * (len(covers) - own - 1)
            for kernel in record.kernels:
                launch = len(kernel.grid), *kernel.grid, *kernel.block
                identities += identity((kernel.name,), launch)
                covers.append(_EVERYTHING)
                is_slot.append(False)
        self._items = np.zeros((len(covers), 2), "<u8")  # each one's identity and digest
        self._items[:, 0] = np.frombuffer(identities, "<u8")
        self._digest_places = 2 * np.flatnonzero(np.frombuffer(is_slot, np.bool_)) + 1
        bits = np.frombuffer(covers, np.uint8)
        masks = [((bits & (1 << bit)) != 0).tobytes() for bit in range(_HASHES)]
        distinct = list(dict.fromkeys(masks))  # below kernel level, several hashes cover the same
        self._masks = [np.frombuffer(mask, np.bool_) for mask in distinct]
        self._mask_of_hash = [distinct.index(mask) for mask in masks]

    def covered(self, digests: NDArray[np.uint64]) -> list[bytes]:
        """What each hash takes in."""
        items = self._items.copy()
        items.put(self._digest_places, digests)
        selections = [items.compress(mask, 0).tobytes() for mask in self._masks]
        return [selections[number] for number in self._mask_of_hash]


class StepHashes:
    """The running hashes of one step."""

    def __init__(self) -> None:
        self._hashes = [_EMPTY.copy() for _ in range(_HASHES)]

    def add(self, plan: HashPlan, digests: NDArray[np.uint64]) -> None:
        for hashed, data in zip(self._hashes, plan.covered(digests), strict=True):
            hashed.update(data)

    def copy(self) -> "StepHashes":
        copied = StepHashes()
        copied._hashes = [hashed.copy() for hashed in self._hashes]
        return copied

    def values(self) -> tuple[tuple[int, ...], int, int]:
        """The hash of each level, of the state, and of everything."""
        values = _VALUES.unpack(b"".join([hashed.digest() for hashed in self._hashes]))
        return values[:-2], values[-2], values[-1]
