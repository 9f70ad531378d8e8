"""Turns steps and notes into chunks and index pages, on the writer's thread, in bounded memory."""

from dataclasses import dataclass, field, replace
from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracetui.trace import limits
from tracetui.trace.metadata import Caveat, Ending, Fingerprint, LastPosition, Replays, TensorKey
from tracetui.trace.records import STATISTICS, Level, Record
from tracetui.trace.sketch import SKETCH_LENGTH, Sketches

from ..cache import Cache
from ..encoding import notes
from ..encoding.chunks import ChunkKind, ChunkSink
from ..encoding.hashes import HashPlan, StepHashes
from ..encoding.kept import KEYS_PER_CHUNK, encode_kept
from ..encoding.layout import Layout, encode_layout, layout_of, within_limits
from ..encoding.payload import Payload, pack
from ..encoding.rows import INDEX_ROW, PART_ROW, Rows, encode_batch, encode_rows, index_rows

_BATCH_BYTES = 64 << 10  # reading one step decodes its whole batch, on each of a thousand ranks
_BATCH_PARTS = 1024
_RECENT_LAYOUTS = 32
_RECENT_ITEMS = 200_000
_KNOWN_LAYOUTS = 4096
# At most this much is left for a reader to walk after the last index page.
_UNINDEXED_CHUNKS = 64
_UNINDEXED_BYTES = 4 << 20


class _StoredLayout(NamedTuple):
    layout: Layout
    offset: int
    plan: HashPlan


@dataclass
class _OpenStep:
    number: int
    level: Level
    rollups: StepHashes = field(default_factory=StepHashes)
    parts: int = 0
    records: int = 0
    slots: int = 0
    chunk: int = 0  # of its latest part; 0 while that part is still in the batch

    def check(self, layout: Layout, digests: NDArray[np.uint64]) -> None:
        """Refuse a part that a reader would call damage."""
        number = self.number
        if not -(1 << 63) <= number < 1 << 63:
            raise ValueError(f"step {number} is out of range")
        if digests.shape != (layout.slots,):
            raise ValueError(f"step {number} has {layout.slots} slots but {digests.size} digests")
        if layout.reach > self.slots:
            raise ValueError(f"a link of step {number} points before its first slot")
        items = self.records + self.slots + layout.items
        if items > limits.STEP_ITEMS or self.parts >= limits.STEP_PARTS:
            raise ValueError(f"step {number} is larger than a trace can hold")


class Encoder:
    def __init__(self, sink: ChunkSink) -> None:
        self._sink = sink
        self._recent: list[_StoredLayout] = []  # newest first
        self._offsets: Cache[int] = Cache(_KNOWN_LAYOUTS)  # by content, for those not recent
        self._step: _OpenStep | None = None
        self._parts: list[tuple[Any, ...]] = []
        self._digests = bytearray()
        self._measured = bytearray()  # a flag for each part
        self._stats = bytearray()
        self._sketches: dict[int, Sketches] = {}  # by the part's place in the batch
        self._kept: list[tuple[TensorKey, list[int]]] = []
        self._pages = _PageWriter(sink)

    def needs_flush(self) -> bool:
        return bool(self._parts or self._kept)

    def add_part(
        self,
        number: int,
        level: Level,
        records: tuple[Record, ...],
        digests: NDArray[np.uint64],
        stats: NDArray[np.float64] | None = None,
        sketches: Sketches | None = None,
        *,
        last: bool,
        complete: bool,
    ) -> None:
        if self._step and self._step.number != number:
            self._end_open_step()
        is_too_large = sketches is not None and len(sketches.table) > limits.PART_SKETCHES
        if is_too_large or (stored := self._store(records)) is None:
            half = len(records) // 2
            if not half:
                raise ValueError(f"a record of step {number} is larger than a trace can hold")
            cut = layout_of(records[:half]).slots
            front = records[:half], digests[:cut], None if stats is None else stats[:cut]
            back = records[half:], digests[cut:], None if stats is None else stats[cut:]
            early, late = (sketches and sketches.cut(*at) for at in ((0, cut), (cut, len(digests))))
            self.add_part(number, level, *front, early, last=False, complete=False)
            self.add_part(number, level, *back, late, last=last, complete=complete)
            return

        step = self._step or _OpenStep(number, level)
        step.check(stored.layout, digests)
        if stats is not None and stats.shape != (len(digests), len(STATISTICS)):
            raise ValueError(f"step {number} has {len(digests)} slots but statistics {stats.shape}")
        if sketches is not None and len(sketches.table):
            if (*sketches.numbers.shape, *sketches.table.shape[1:]) != (
                len(digests),
                SKETCH_LENGTH,
            ):
                raise ValueError(f"the sketches of step {number} do not fit its slots")
            self._sketches[len(self._parts)] = sketches
        step.rollups.add(stored.plan, digests)
        summary = number, level, complete, *step.rollups.values()
        location = last, step.parts, step.chunk, stored.offset, len(records), len(digests)
        self._parts.append((*summary, *location))
        self._digests += digests.tobytes()
        self._measured.append(stats is not None)
        self._stats += b"" if stats is None else stats.tobytes()
        step.level = level
        step.parts += 1
        step.records += len(records)
        step.slots += len(digests)
        step.chunk = 0
        self._step = None if last else step
        size = len(self._digests) + len(self._stats)
        size += sum(each.table.nbytes for each in self._sketches.values())
        if size >= _BATCH_BYTES or len(self._parts) >= _BATCH_PARTS:
            self.flush()

    def add_draft(
        self, number: int, level: Level, records: tuple[Record, ...], digests: NDArray[np.uint64]
    ) -> None:
        """Write a part that nothing will point at: it counts only while no other part follows."""
        self.flush()
        step = self._step
        self._step = step and replace(step, rollups=step.rollups.copy())
        self.add_part(number, level, records, digests, last=False, complete=False)
        self.flush()
        self._step = step

    def add_last_position(self, position: LastPosition) -> None:
        packed = pack(notes.encode_last_position(position))
        self._pages.latest["whereabouts"] = self._sink.append(ChunkKind.LAST_POSITION, packed)

    def add_fingerprint(self, fingerprint: Fingerprint) -> None:
        for payload in notes.encode_fingerprint(fingerprint):
            self._add_note(ChunkKind.FINGERPRINT, payload)

    def add_caveat(self, caveat: Caveat) -> None:
        self._add_note(ChunkKind.CAVEAT, notes.encode_caveat(caveat))

    def add_piece(self, pieces: list[int], data: bytes) -> None:
        """Write a piece of a tensor, and add its offset to `pieces`."""
        pieces.append(self._sink.append(ChunkKind.PIECE, pack({"bytes": data})))

    def add_kept(self, key: TensorKey, pieces: list[int]) -> None:
        self._kept.append((key, pieces))
        if len(self._kept) == KEYS_PER_CHUNK:
            self._write_kept()

    def add_replays(self, replays: Replays) -> None:
        self._write_kept()  # after a kill, replays must not name inputs that cannot be found
        packed = pack(notes.encode_replays(replays))
        self._pages.latest["replays"] = self._sink.append(ChunkKind.REPLAYS, packed)

    def flush(self) -> None:
        self._write_kept()
        if not self._parts:
            return
        parts = np.array(self._parts, PART_ROW)
        columns = bytes(self._digests), bytes(self._measured), bytes(self._stats)
        batch = encode_batch(parts, *columns, self._sketches)
        for held in (self._parts, self._digests, self._measured, self._stats, self._sketches):
            held.clear()
        chunk = self._sink.append(ChunkKind.STEPS, pack(batch))
        if self._step:
            self._step.chunk = chunk
        if len(rows := index_rows(parts[parts["last"]], chunk)):
            self._pages.add_rows(rows)
        self._sink.check_exists()

    def finish(self, ending: Ending) -> None:
        self._end_open_step()
        self.flush()
        footer = notes.encode_ending(ending) | self._pages.finish()
        self._sink.point_at(self._sink.append(ChunkKind.FOOTER, pack(footer)))

    def _end_open_step(self) -> None:
        if step := self._step:
            nothing = np.empty(0, np.uint64)
            self.add_part(step.number, step.level, (), nothing, last=True, complete=False)

    def _add_note(self, kind: ChunkKind, payload: Payload) -> None:
        self._pages.add_note(self._sink.append(kind, pack(payload)))

    def _write_kept(self) -> None:
        if kept := self._kept:
            self._kept = []
            self._add_note(ChunkKind.KEPT, encode_kept(kept))

    def _store(self, records: tuple[Record, ...]) -> _StoredLayout | None:
        """Find or write the layout of these records. None if they are too many for one."""
        # Comparing beats hashing: it passes shared records at once, and stops at a difference.
        for at, stored in enumerate(self._recent):
            known = stored.layout.records
            if known is records or (len(known) == len(records) and known == records):
                self._recent.insert(0, self._recent.pop(at))
                return stored
        payload = encode_layout(records)
        if not within_limits(payload):
            return None
        packed = pack(payload)
        key = blake2b(packed, digest_size=16).digest()
        if (offset := self._offsets.get(key)) is None:
            offset = self._offsets.put(key, self._sink.append(ChunkKind.LAYOUT, packed))
        stored = _StoredLayout(layout_of(records), offset, HashPlan(records))
        del self._recent[_RECENT_LAYOUTS - 1 :]
        while sum(each.layout.items for each in self._recent) > _RECENT_ITEMS:
            self._recent.pop()
        self._recent.insert(0, stored)
        return stored


class _PageWriter:
    """Writes the index as the run goes, so that even a killed run opens without reading its steps.

    Each page points at the one before, so memory does not grow. Small interim pages keep a slow
    run's index fresh. A full page then repeats their rows and points past them, so a reader never
    reads many small ones.
    """

    def __init__(self, sink: ChunkSink) -> None:
        self.latest: dict[str, int] = {}  # the last chunk of each kind where only that counts
        self._sink = sink
        self._steps = 0
        self._rows = bytearray()  # since the last full page, as are the notes
        self._notes: list[int] = []
        self._paged = 0, 0  # how much of these two the interim pages hold
        self._last_full = self._last = 0
        self._chunks = 0  # since the last page

    def add_note(self, offset: int) -> None:
        self._notes.append(offset)
        if len(self._notes) == limits.ROWS:
            self._write_full()

    def add_rows(self, rows: Rows) -> None:
        """Take the rows of the steps chunk just written. A page covers all that precedes it."""
        self._rows += rows.tobytes()
        self._steps += len(rows)
        self._chunks += 1
        if len(self._rows) > (limits.ROWS - _BATCH_PARTS) * INDEX_ROW.itemsize:
            self._write_full()
        elif self._chunks >= _UNINDEXED_CHUNKS or self._sink.size - self._last > _UNINDEXED_BYTES:
            self._write(*self._paged, self._last)
            self._paged = len(self._rows), len(self._notes)

    def finish(self) -> Payload:
        """Write the last page, and return what the footer says of the index."""
        self._write_full()
        return {"page": self._last, "steps": self._steps, **self.latest}

    def _write_full(self) -> None:
        self._write(0, 0, self._last_full)
        self._last_full = self._last
        self._rows, self._notes, self._paged = bytearray(), [], (0, 0)

    def _write(self, first_byte: int, first_note: int, previous: int) -> None:
        page = {
            "rows": encode_rows(np.frombuffer(self._rows[first_byte:], INDEX_ROW)),
            "notes": np.array(self._notes[first_note:], "<u8").tobytes(),
            "previous": previous,
            "steps": self._steps,
            **self.latest,
        }
        self._last = self._sink.append(ChunkKind.PAGE, pack(page))
        self._chunks = 0
