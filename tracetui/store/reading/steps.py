"""Puts a step together from its parts and their layouts."""

from hashlib import blake2b
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracetui.trace import limits
from tracetui.trace.errors import Malformed
from tracetui.trace.records import STATISTICS, Level, Record, Step

from ..cache import Cache
from ..encoding.chunks import ChunkKind, Reopen, decompress
from ..encoding.layout import Layout, decode_layout
from ..encoding.payload import unpack
from ..encoding.rows import Batch, decode_batch

# Shared by all open traces, so that a thousand ranks take no more memory than one. Layouts are
# known by content: ranks and runs of one structure share a tuple of records.
_BATCHES: Cache[Batch] = Cache(16 << 20)  # bytes
_LAYOUTS: Cache[Layout] = Cache(2 * limits.PART_ITEMS)  # records and slots
_JOINED: Cache[tuple[Record, ...]] = Cache(limits.PART_ITEMS)  # records and slots
_LAYOUT_KEYS: Cache[bytes] = Cache(1 << 14)
_ENTRY_WEIGHT = 256  # what even an empty entry costs


class _StepPart(NamedTuple):
    chunk: int
    position: int
    layout: int
    records: int
    slots: int


class StepLoader:
    """Decodes one file's steps, and opens the file only while it reads a chunk."""

    def __init__(self, reopen: Reopen) -> None:
        self._reopen = reopen
        self._cache_key = object()

    def bypass_caches(self) -> None:
        """Read from the file again, not from the caches."""
        self._cache_key = object()

    def load(self, row: np.void) -> Step:
        parts = self._parts(row)
        keys, layouts, digests, stats = [], [], [], []
        slots = 0
        for part in parts:
            key, layout = self._layout(part.layout)
            if (len(layout.records), layout.slots) != (part.records, part.slots):
                raise Malformed("its digests do not fit its records")
            if layout.reach > slots:
                raise Malformed("a link points before its first slot")
            slots += layout.slots
            batch = self._batch(part.chunk)
            start = batch.starts[part.position]
            digests.append(batch.digests[start : start + part.slots])
            stats.append(batch.stats.get(part.position))
            if layout.records:
                keys.append(key)
                layouts.append(layout)
        return Step(
            number=int(row["step"]),
            level=Level(int(row["level"])),
            complete=bool(row["complete"]),
            records=_join(tuple(keys), layouts),
            digests=np.concatenate(digests, dtype=np.uint64),
            stats=_join_stats(parts, stats),
        )

    def _parts(self, row: np.void) -> list[_StepPart]:
        """Follow the step's parts back from its last, and check its size before decoding any."""
        step, chunk = int(row["step"]), int(row["chunk"])
        batch = self._batch(chunk)
        position = batch.positions.get(step, -1)
        if position < 0 or batch.parts["everything"][position] != row["everything"]:
            raise Malformed("it is not what the index says")
        number = int(batch.parts["number"][position])
        if number >= limits.STEP_PARTS:
            raise Malformed("more parts than the format allows")
        parts: list[_StepPart] = []
        items = 0
        while True:
            part = batch.parts[position]
            if position < 0 or part["step"] != step or part["number"] != number:
                raise Malformed("a part is missing")
            sizes = int(part["records"]), int(part["slots"])
            parts.append(_StepPart(chunk, position, int(part["layout"]), *sizes))
            items += sum(sizes)
            if items > limits.STEP_ITEMS:
                raise Malformed("larger than the format allows")
            if not number:
                return parts[::-1]
            number -= 1
            if part["previous"]:
                chunk = int(part["previous"])
                batch = self._batch(chunk)
                position = len(batch.parts)
            position -= 1

    def _batch(self, offset: int) -> Batch:
        key = self._cache_key, offset
        if batch := _BATCHES.get(key):
            return batch
        with self._reopen() as source:
            batch = decode_batch(source.payload(source.find(offset, ChunkKind.STEPS)))
        return _BATCHES.put(key, batch, batch.size + _ENTRY_WEIGHT * len(batch.starts))

    def _layout(self, offset: int) -> tuple[bytes, Layout]:
        key = _LAYOUT_KEYS.get((self._cache_key, offset))
        if key and (layout := _LAYOUTS.get(key)):
            return key, layout
        with self._reopen() as source:
            frame = source.frame(source.find(offset, ChunkKind.LAYOUT))
            key = blake2b(frame, digest_size=16).digest()
            if layout := _LAYOUTS.get(_LAYOUT_KEYS.put((self._cache_key, offset), key)):
                return key, layout
            packed = decompress(frame)
            layout = decode_layout(unpack(packed))
        weight = max(layout.items, len(packed) // 64, _ENTRY_WEIGHT)
        return key, _LAYOUTS.put(key, layout, weight)


def _join_stats(
    parts: list[_StepPart], stats: list[NDArray[np.float64] | None]
) -> NDArray[np.float64] | None:
    if all(rows is None for rows in stats):
        return None
    filled = [
        np.full((part.slots, len(STATISTICS)), np.nan) if rows is None else rows
        for part, rows in zip(parts, stats, strict=True)
    ]
    return np.concatenate(filled, dtype=np.float64)


def _join(keys: tuple[bytes, ...], layouts: list[Layout]) -> tuple[Record, ...]:
    if len(layouts) == 1:
        return layouts[0].records
    if joined := _JOINED.get(keys):
        return joined
    joined = tuple(chain.from_iterable(layout.records for layout in layouts))
    return _JOINED.put(keys, joined, sum(layout.items for layout in layouts) + _ENTRY_WEIGHT)
