"""Finds what a file holds: from its index pages where it has them, else by walking its chunks."""

import threading
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace

import numpy as np

from tracetui.trace import limits
from tracetui.trace.errors import Malformed
from tracetui.trace.metadata import Caveat, Ending, LastPosition, Replays

from ..encoding import notes, payload
from ..encoding.chunks import FIRST_CHUNK, TRAILER_SIZE, Chunk, ChunkKind, ChunkSource, content_size
from ..encoding.payload import Payload
from ..encoding.rows import INDEX_ROW, Rows, decode_batch, fill_rows, index_rows
from ..progress import Progress

_NOTES_PER_BYTE = 64  # real notes compress far less, and a zip bomb far more
_APPENDING = threading.Lock()


class _GrowingIndex:
    """Rows in the order written. A `copy.copy` shares their memory, and grows on its own."""

    def __init__(self, count: int = 0, spare: int = 0) -> None:
        self._memory = np.empty(count + spare, INDEX_ROW)
        self._count = count
        self._filled = [count]  # by whichever copy has gone furthest

    @property
    def rows(self) -> Rows:
        return self._memory[: self._count]

    def extend(self, rows: Rows) -> None:
        count = self._count + len(rows)
        with _APPENDING:
            if self._filled[0] != self._count or count > len(self._memory):
                memory = np.empty(count + count // 4, INDEX_ROW)
                _copy(memory[: self._count], self.rows)
                self._memory, self._filled = memory, [count]
            _copy(self._memory[self._count : count], rows)
            self._filled[0] = self._count = count


def _copy(target: Rows, source: Rows) -> None:
    # As bytes: numpy copies structured rows field by field.
    target.view(np.uint8)[:] = source.view(np.uint8)


@dataclass
class Contents:
    """What has been read of a file, apart from its steps."""

    index: _GrowingIndex = field(default_factory=_GrowingIndex)
    unfinished: Rows | None = None  # the row of a step whose last part has not been seen
    settings: list[bytes] = field(default_factory=list)  # frames, decoded when asked for
    caveats: list[Caveat] = field(default_factory=list)
    ending: Ending | None = None
    last_position: LastPosition | None = None
    kept: list[Chunk] = field(default_factory=list)  # decoded when a tensor is asked for
    replays: Replays | None = None
    damage: list[str] = field(default_factory=list)
    bad_end: str | None = None  # damage at the file's end, which more bytes may yet repair
    note_size: int = 0
    offset: int = FIRST_CHUNK  # where what has not been read begins

    def copy(self) -> "Contents":
        lists = ("index", "settings", "caveats", "kept", "damage")
        return replace(self, **{name: copy(getattr(self, name)) for name in lists})

    def steps(self) -> Rows:
        """Read-only, and in order. Of a step that was written twice, the later one counts."""
        written = copy(self.index)
        if self.unfinished is not None:
            written.extend(self.unfinished)
        index, steps = written.rows, written.rows["step"]
        if not (steps[1:] > steps[:-1]).all():
            _, from_end = np.unique(steps[::-1], return_index=True)
            index = index[len(index) - 1 - from_end]
        index.flags.writeable = False
        return index

    def all_damage(self) -> list[str]:
        return self.damage + ([self.bad_end] if self.bad_end else [])

    def add_note(self, source: ChunkSource, chunk: Chunk) -> None:
        if self.note_size > limits.FRAME_BYTES + _NOTES_PER_BYTE * source.size:
            raise Malformed("more notes than the format allows")
        if chunk.kind == ChunkKind.FINGERPRINT:
            frame = source.frame(chunk)
            self.note_size += content_size(frame)
            self.settings.append(frame)
        elif chunk.kind == ChunkKind.CAVEAT:
            self.caveats.append(notes.decode_caveat(source.payload(chunk)))
            self.note_size += len(self.caveats[-1].text)
        elif chunk.kind == ChunkKind.KEPT:
            self.kept.append(chunk)


def _from_pages(
    source: ChunkSource, last_page: int, totals: Payload, spare: int, progress: Progress
) -> Contents:
    steps = payload.field(totals, "steps", int)
    if not 0 <= steps <= _most_steps(source):
        raise Malformed("more steps than the file can hold")
    contents = Contents(_GrowingIndex(steps, min(spare, steps)))
    for offset in _read_pages(source, last_page, contents.index.rows, progress):
        if (chunk := source.chunk_at(offset)) is None:
            raise Malformed("a note is missing")
        contents.add_note(source, chunk)
    if replays := payload.optional(totals, "replays", int):
        contents.replays = notes.decode_replays(source.payload_at(replays, ChunkKind.REPLAYS))
    if position := payload.optional(totals, "whereabouts", int):
        chunk = source.find(position, ChunkKind.LAST_POSITION)
        contents.last_position = notes.decode_last_position(source.payload(chunk))
    return contents


def _most_steps(source: ChunkSource) -> int:
    # Keeps the index of a crafted file in proportion to the file.
    return max(source.size, 1 << 16)


def _read_pages(
    source: ChunkSource, last_page: int, index: Rows, progress: Progress
) -> tuple[int, ...]:
    """Fill `index` from this page and those before it. Returns the offsets of their notes."""
    left = len(index)
    offsets: set[int] = set()
    later, offset = source.size, last_page
    while offset:
        progress(len(index) - left, len(index))
        page = source.payload_at(offset, ChunkKind.PAGE)
        columns = payload.field(page, "rows", dict)
        count = len(payload.column(columns, "step", "<i8", most=limits.ROWS))
        offsets.update(payload.column(page, "notes", "<u8", most=limits.ROWS).tolist())
        if offset >= later or count > left or len(offsets) > source.size:
            raise Malformed("the index pages do not fit together")
        fill_rows(index[left - count : left], columns)
        left -= count
        later, offset = offset, payload.field(page, "previous", int)
    if left:
        raise Malformed("an index page is missing")
    return tuple(sorted(offsets))


_LISTED_DAMAGE = 20
_DAMAGED_TRAILER = "The end of the file is cut off or damaged; no step is lost to that."
_WHAT_IS_LOST: dict[bytes, str] = {
    ChunkKind.HEADER: "the header is lost",
    ChunkKind.LAYOUT: "the steps that share the structure stored there cannot be read",
    ChunkKind.FINGERPRINT: "settings of the fingerprint are lost",
    ChunkKind.CAVEAT: "a caveat of the recorder is lost",
    ChunkKind.PIECE: "a kept tensor is lost",
    ChunkKind.KEPT: "some kept tensors are lost",
    ChunkKind.REPLAYS: "one report of what --replay found is lost",
    ChunkKind.LAST_POSITION: "a note of where the run stood is lost",
    ChunkKind.PAGE: "they held a part of the index, which is rebuilt from the steps",
    ChunkKind.FOOTER: "how the run ended is lost",
}


def load_contents(source: ChunkSource, progress: Progress, *, live: bool) -> Contents:
    footer = source.footer_offset()
    with suppress(Malformed):
        if footer is not None:
            totals = source.payload_at(footer, ChunkKind.FOOTER)
            contents = _from_pages(source, payload.field(totals, "page", int), totals, 0, progress)
            contents.ending, contents.offset = notes.decode_ending(totals), source.size
            return contents
        contents = Contents()
        if page := source.last_chunk(ChunkKind.PAGE):  # the file was not closed
            contents = _from_pages(source, page.offset, source.payload(page), limits.ROWS, progress)
            contents.offset = page.end
        return scan(source, contents, progress, live=live)
    contents = scan(source, Contents(), progress, live=live)
    if footer is not None and not (contents.damage or contents.bad_end):
        contents.damage.append("The index is damaged, and was rebuilt from the steps.")
    return contents


def scan(source: ChunkSource, known: Contents, progress: Progress, *, live: bool) -> Contents:
    """Check every chunk after those known, and go on after damage.

    In a `live` file, an end that is not whole is still being written.
    """
    return _Scan(source, known.copy(), live).run(progress)


class _Scan:
    def __init__(self, source: ChunkSource, contents: Contents, live: bool) -> None:
        self._source = source
        self._contents = contents
        self._live = live
        self._footer: int | None = None
        self._replays: Chunk | None = None
        self._unlisted = 0

    def run(self, progress: Progress) -> Contents:
        source, contents = self._source, self._contents
        pointer = source.footer_offset()
        end = source.size - (0 if pointer is None else TRAILER_SIZE)
        start = offset = contents.offset
        contents.ending = contents.bad_end = None
        while offset < end:
            progress(offset - start, end - start)
            chunk = source.chunk_at(offset)
            if chunk and chunk.end <= end:
                self._take(chunk)
                offset = chunk.end
            elif following := source.next_chunk(offset + 1):
                self._report(offset, following, None)
                offset = following
            else:
                break
        if chunk := self._replays:
            try:
                contents.replays = notes.decode_replays(source.payload(chunk))
            except Malformed:
                self._report(chunk.offset, chunk.end, "what --replay found is lost")
        if self._unlisted:
            contents.damage.append(f"{self._unlisted:,} more stretches are damaged.")
        if self._footer is not None or pointer is not None:
            contents.unfinished = None
        contents.offset = self._footer or offset
        if self._live and pointer is None and source.size - offset < TRAILER_SIZE:
            contents.ending = None
        elif self._footer is not None:
            if pointer != self._footer or offset < end:
                contents.bad_end = _DAMAGED_TRAILER
        elif offset < end and not (self._live and pointer is None):
            contents.bad_end = (
                f"The file is cut off or damaged from byte {offset:,} on: "
                f"whatever was recorded {self._after() or 'from the start'} is lost."
            )
        return contents

    def _take(self, chunk: Chunk) -> None:
        source, contents = self._source, self._contents
        try:
            if chunk.kind == ChunkKind.STEPS:
                if len(contents.index.rows) > _most_steps(source):
                    raise Malformed("more steps than the file can hold")
                parts = decode_batch(source.payload(chunk)).parts
                rows = index_rows(parts, chunk.offset)
                contents.index.extend(rows[parts["last"]])
                contents.unfinished = None if parts["last"][-1] else rows[-1:]
            elif chunk.kind == ChunkKind.FOOTER:
                contents.ending = notes.decode_ending(source.payload(chunk))
                self._footer = chunk.offset
            elif chunk.kind == ChunkKind.LAST_POSITION:
                contents.last_position = notes.decode_last_position(source.payload(chunk))
            elif chunk.kind in (ChunkKind.FINGERPRINT, ChunkKind.CAVEAT):
                contents.add_note(source, chunk)
            else:
                source.frame(chunk)
                if chunk.kind == ChunkKind.KEPT:
                    contents.kept.append(chunk)
                elif chunk.kind == ChunkKind.REPLAYS:
                    self._replays = chunk
        except Malformed:
            self._report(chunk.offset, chunk.end, _WHAT_IS_LOST.get(chunk.kind))

    def _after(self) -> str | None:
        steps = self._contents.index.rows["step"]
        return f"after step {steps[-1]}" if len(steps) else None

    def _report(self, start: int, end: int, lost: str | None) -> None:
        self._contents.unfinished = None
        lost = lost or f"a part of the run {self._after() or 'near its start'} is lost"
        if len(self._contents.damage) < _LISTED_DAMAGE:
            self._contents.damage.append(f"Bytes {start:,} to {end - 1:,} are damaged: {lost}.")
        else:
            self._unlisted += 1
