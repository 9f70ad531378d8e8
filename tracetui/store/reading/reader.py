"""One rank's trace file. Opening it reads the index; steps are decoded when asked for."""

import os
import threading
from bisect import bisect_left
from functools import cached_property, partial
from hashlib import blake2b
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tracetui.trace import limits
from tracetui.trace.errors import DamagedStep, Malformed
from tracetui.trace.metadata import (
    Caveat,
    Ending,
    EndKind,
    Fingerprint,
    Header,
    LastPosition,
    Replays,
    TensorKey,
)
from tracetui.trace.records import CLOSING_STEP, STATISTICS, Level, Phase, Record, Step
from tracetui.trace.sketch import Sketches

from ..cache import Cache
from ..encoding.chunks import ChunkKind, Reopen, decompress, open_source, signature_of
from ..encoding.kept import KeptTensors
from ..encoding.layout import Layout, decode_layout
from ..encoding.notes import decode_fingerprint, read_header
from ..encoding.payload import unpack
from ..encoding.rows import Batch, Rows, decode_batch
from ..progress import Progress, share, silent
from .contents import Contents, load_contents, scan

_CLEAN_ENDINGS = (EndKind.FINISHED, EndKind.MAX_STEPS, EndKind.DIVERGED, EndKind.RECORDER_FAILED)
_STEPS_PER_REPORT = 64


class RankTrace:
    """One rank's trace. `damage` says in sentences what was lost, and grows as more is found.

    Any number of threads may read at once. A `live` file may still be written to, so an end that
    is not whole is no damage. What an `earlier` opening of the file has read is not read again.
    """

    def __init__(
        self,
        file: Path,
        progress: Progress = silent,
        *,
        live: bool = False,
        earlier: "RankTrace | None" = None,
    ) -> None:
        self._name = str(file)
        self._live = live
        self.file = file.absolute()
        with open_source(self.file, self._name) as source:
            self.header: Header = read_header(source, self._name)
            if earlier and (earlier._salt != source.salt or earlier._size > source.size):
                earlier = None
            if earlier and earlier.ending is None:
                contents = scan(source, earlier._contents, progress, live=live)
            else:
                contents = load_contents(source, progress, live=live)
        self.caveats: tuple[Caveat, ...] = tuple(contents.caveats)
        self.ending: Ending | None = contents.ending
        self.damage: list[str] = contents.all_damage()
        rows = contents.steps()
        has_closing = len(rows) > 0 and rows["step"][-1] == CLOSING_STEP
        self.index: Rows = rows[:-1] if has_closing else rows
        # Only a run that finished has one, and none of format 1.
        self.closing_row: np.void | None = rows[-1] if has_closing else None
        self.last_position: LastPosition | None = _position_if_stalled(contents)
        self.replays: Replays | None = contents.replays
        self.keeps_tensors = bool(contents.kept)
        self._contents: Contents = contents
        self._salt: bytes = source.salt
        self._size: int = source.size
        self._signature = source.signature
        self.modified: float = source.modified  # Unix time, by the file system's clock
        reopen = partial(open_source, self.file, self._name, self._salt)
        self._kept = KeptTensors(reopen, contents.kept, self.damage)
        self._loader: StepLoader = earlier._loader if earlier else StepLoader(reopen)
        self._damaged = _DamagedSteps(self.damage)

    @cached_property
    def fingerprint(self) -> Fingerprint:
        settings: Fingerprint = {}
        for frame in self._contents.settings:
            try:
                settings.update(decode_fingerprint(unpack(decompress(frame))))
            except Malformed:
                self._add_damage(["Some settings of the fingerprint cannot be read."])
        return settings

    @property
    def last_step(self) -> int | None:
        """The last complete one, which at most one incomplete step follows."""
        rows = self.index[-2:]
        steps = rows["step"][rows["complete"]]
        return int(steps[-1]) if len(steps) else None

    @property
    def level(self) -> Level:
        """The header's, unless `tracetui level` raised it."""
        return Level(int(self.index["level"].max(initial=self.header.level)))

    def is_same_recording(self, other: "RankTrace") -> bool:
        """Whether both are one file, or copies of one: each file has a random salt."""
        return self._salt == other._salt and self.header == other.header

    def is_current(self) -> bool:
        """Whether the file is as it was when this was opened."""
        try:
            return signature_of(os.stat(self.file)) == self._signature
        except OSError:
            return False

    def row(self, step: int) -> np.void | None:
        """This step's row of the index."""
        steps = self.index["step"]
        at = bisect_left(steps, step)  # np.searchsorted would copy the whole strided column
        return self.index[at] if at < len(steps) and steps[at] == step else None

    def read(self, step: int) -> Step:
        """Raises KeyError if the trace has no such step, and DamagedStep if it is damaged."""
        if (row := self.row(step)) is None:
            raise KeyError(step)
        try:
            return self._loader.load(row)
        except Malformed as error:
            self._damaged.add(step)
            raise DamagedStep(f"{self._name}: step {step} is damaged ({error})") from error

    def get(self, step: int) -> Step | None:
        """None if the step is missing, or is damaged, which `damage` notes."""
        try:
            return self.read(step)
        except (KeyError, DamagedStep):
            return None

    def closing(self) -> Step | None:
        """The final states and the last saves. None if there are none, or they are damaged."""
        try:
            return None if self.closing_row is None else self._loader.load(self.closing_row)
        except Malformed:
            self._add_damage(["The final state is damaged and cannot be read."])
            return None

    def keeps(self, key: TensorKey) -> bool:
        """Whether the trace lists this tensor. Its bytes are not read."""
        return key in self._kept

    def tensor(self, key: TensorKey) -> bytes | None:
        """Its row-major bytes. None if it was not kept, or is damaged, which `damage` notes."""
        return self._kept.read(key)

    def verify(self, progress: Progress | None = None) -> None:
        """Check every byte of the file, and that steps and tensors decode. Adds to `damage`."""
        walking, decoding = (share(progress or silent, part, 2) for part in range(2))
        with open_source(self.file, self._name) as source:
            if source.salt != self._salt:
                self._add_damage(["The file was replaced after it was opened."])
            else:
                self._add_damage(scan(source, Contents(), walking, live=self._live).all_damage())
        _ = self.fingerprint
        self._kept.verify(lambda: decoding(0, 1))
        self._loader.bypass_caches()
        for done, row in enumerate(self.index):
            if not done % _STEPS_PER_REPORT:
                decoding(done, len(self.index))
            try:
                self._loader.load(row)
            except Malformed:
                self._damaged.add(int(row["step"]))
        self.closing()
        decoding(1, 1)

    def _add_damage(self, found: list[str]) -> None:
        self.damage.extend(sentence for sentence in found if sentence not in self.damage)


def _position_if_stalled(contents: Contents) -> LastPosition | None:
    """The last position written, unless the trace shows that it went on."""
    position = contents.last_position
    if position is None or (contents.ending and contents.ending.kind in _CLEAN_ENDINGS):
        return None
    last = contents.index.rows[-1:]
    passed = position.step + (position.phase is Phase.OPTIMIZER)
    return None if (last["step"] + last["complete"] > passed).any() else position


class _DamagedSteps:
    """Keeps one sentence of `damage` up to date: one bad layout can cost a million steps."""

    def __init__(self, damage: list[str]) -> None:
        self._damage = damage
        self._sentence = ""
        self._steps: set[int] = set()
        self._span: tuple[int, ...] = ()
        self._lock = threading.Lock()

    def add(self, step: int) -> None:
        with self._lock:
            self._steps.add(step)
            first, last = self._span = min((step, *self._span)), max((step, *self._span))
            count = len(self._steps)
            if count == 1:
                subject = f"Step {step} is"
            elif count == last - first + 1:
                subject = f"Steps {first} to {last} are"
            else:
                subject = f"{count:,} of the steps from {first} to {last} are"
            sentence = f"{subject} damaged and cannot be read."
            if self._sentence in self._damage:
                self._damage[self._damage.index(self._sentence)] = sentence
            else:
                self._damage.append(sentence)
            self._sentence = sentence


# Shared by all open traces, so that a thousand ranks take no more memory than one. Layouts are
# known by content: ranks and runs of one structure share a tuple of records.
_BATCHES: Cache[Batch] = Cache(16 << 20)  # bytes
_LAYOUTS: Cache[Layout] = Cache(2 * limits.PART_ITEMS)  # records and slots
_JOINED: Cache[tuple[Record, ...]] = Cache(limits.PART_ITEMS)  # records and slots
# Each run's last step that is too long for those, and would be decoded again at every read.
_LONG_STEPS: Cache[Step] = Cache(2)
_LAYOUT_KEYS: Cache[bytes] = Cache(1 << 14)
_ENTRY_WEIGHT = 256  # what even an empty entry costs
_NO_STATS = np.broadcast_to(np.nan, (limits.PART_ITEMS, len(STATISTICS)))  # takes no memory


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
        key = self._cache_key, row.tobytes()
        step = _LONG_STEPS.get(key) or self._decode(row)
        is_long = len(step.records) + len(step.digests) > limits.PART_ITEMS // 2
        return _LONG_STEPS.put(key, step) if is_long else step

    def _decode(self, row: np.void) -> Step:
        keys, layouts, digests, stats = [], [], [], []
        sketches: list[Sketches | int] = []
        slots, has_stats = 0, False
        for part in self._parts(row):
            key, layout = self._layout(part.layout)
            if (len(layout.records), layout.slots) != (part.records, part.slots):
                raise Malformed("its digests do not fit its records")
            if layout.reach > slots:
                raise Malformed("a link points before its first slot")
            slots += layout.slots
            batch = self._batch(part.chunk)
            start = batch.starts[part.position]
            digests.append(batch.digests[start : start + part.slots])
            has_stats |= part.position in batch.stats
            stats.append(batch.stats.get(part.position, _NO_STATS[: part.slots]))
            sketches.append(batch.sketches.get(part.position, part.slots))
            if layout.records:
                keys.append(key)
                layouts.append(layout)
        return Step(
            number=int(row["step"]),
            level=Level(int(row["level"])),
            complete=bool(row["complete"]),
            records=_join(tuple(keys), layouts),
            digests=np.concatenate(digests, dtype=np.uint64),
            stats=np.concatenate(stats, dtype=np.float64) if has_stats else None,
            sketches=Sketches.joined(sketches),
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
            batch = decode_batch(source.payload_at(offset, ChunkKind.STEPS))
        size = batch.digests.nbytes + sum(rows.nbytes for rows in batch.stats.values())
        size += sum(each.numbers.nbytes + each.table.nbytes for each in batch.sketches.values())
        return _BATCHES.put(key, batch, size + _ENTRY_WEIGHT * len(batch.starts))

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


def _join(keys: tuple[bytes, ...], layouts: list[Layout]) -> tuple[Record, ...]:
    if len(layouts) == 1:
        return layouts[0].records
    if joined := _JOINED.get(keys):
        return joined
    joined = tuple(chain.from_iterable(layout.records for layout in layouts))
    return _JOINED.put(keys, joined, sum(layout.items for layout in layouts) + _ENTRY_WEIGHT)
