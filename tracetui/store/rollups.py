"""A step's five hashes, which prove two steps equal without decoding either."""

import struct
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

from .records import STATE_KINDS, Level, Phase, Record, decides
from .text import fit

# One bit for each hash that covers an item: the three levels, then these two.
_STATE = 1 << len(Level)
_EVERYTHING = _STATE << 1
_HASHES = len(Level) + 2
_FROM_LEVEL = {level: sum(1 << each for each in Level if each >= level) for level in Level}


def _identity(texts: tuple[str | None, ...], numbers: tuple[int, ...]) -> bytes:
    hashed = blake2b(digest_size=8)
    for each in texts:
        encoded = b"" if each is None else fit(each).encode()
        hashed.update(struct.pack("<i", -1 if each is None else len(encoded)) + encoded)
    hashed.update(struct.pack(f"<{len(numbers)}q", *numbers))
    return hashed.digest()


class _Identities(dict[tuple[tuple[str | None, ...], tuple[int, ...]], bytes]):
    def __missing__(self, key: tuple[tuple[str | None, ...], tuple[int, ...]]) -> bytes:
        identity = self[key] = _identity(*key)
        return identity


class RollupPlan:
    """What is known from the layout alone: each item's identity, and the hashes that cover it.

    An item is a record, a slot or a kernel. Hashing items one by one makes the result
    independent of where a step was split into parts.
    """

    def __init__(self, records: tuple[Record, ...]) -> None:
        known = _Identities()
        identities = bytearray()
        covers = bytearray()
        is_slot = bytearray()
        for record in records:
            is_state = record.kind in STATE_KINDS
            deciding = _EVERYTHING | _FROM_LEVEL[record.level]
            if is_state and record.phase is not Phase.INIT:
                deciding |= _STATE
            own = len(covers)
            names = record.kind, record.phase, record.name, record.model, record.module
            identities += known[names, ()]
            covers.append(deciding if is_state else _EVERYTHING)
            for is_output, slots in ((False, record.inputs), (True, record.outputs)):
                for slot in slots:
                    texts = slot.name, slot.dtype, slot.text
                    identities += known[texts, (is_output, *slot.shape)]
                    if decides(record, slot, is_output=is_output):
                        covers[own] = deciding
                        covers.append(deciding)
                    else:
                        covers.append(_EVERYTHING)
            is_slot += b"\0" + b"\1" * (len(covers) - own - 1)
            for kernel in record.kernels:
                launch = len(kernel.grid), *kernel.grid, *kernel.block
                identities += known[(kernel.name,), launch]
                covers.append(_EVERYTHING)
                is_slot.append(False)
        self.identities = np.frombuffer(identities, "<u8")
        self.is_slot = np.frombuffer(is_slot, np.bool_)
        bits = np.frombuffer(covers, np.uint8)
        self.masks = [(bits & (1 << bit)) != 0 for bit in range(_HASHES)]


class Rollups:
    """The running hashes of one step."""

    def __init__(self) -> None:
        self._hashes = [blake2b(digest_size=8) for _ in range(_HASHES)]

    def add(self, plan: RollupPlan, digests: NDArray[np.uint64]) -> None:
        pairs = np.zeros((len(plan.identities), 2), "<u8")
        pairs[:, 0] = plan.identities
        pairs[:, 1][plan.is_slot] = digests
        for hashed, mask in zip(self._hashes, plan.masks, strict=True):
            hashed.update(pairs.compress(mask, axis=0).tobytes())

    def values(self) -> tuple[tuple[int, ...], int, int]:
        """The hash of each level, of the state, and of everything."""
        packed = b"".join([hashed.digest() for hashed in self._hashes])
        *levels, state, everything = struct.unpack(f"<{_HASHES}Q", packed)
        return tuple(levels), state, everything
