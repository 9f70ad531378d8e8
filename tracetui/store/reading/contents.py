"""A file's index and notes: read from its pages, and added to as the file grows."""

import threading
from copy import copy
from dataclasses import dataclass, field, replace

import numpy as np

from tracetui.trace import limits
from tracetui.trace.errors import Malformed
from tracetui.trace.metadata import Caveat, Ending, LastPosition
from tracetui.trace.replays import Replays

from ..encoding import notes, payload
from ..encoding.chunks import FIRST_CHUNK, Chunk, ChunkKind, ChunkSource, content_size
from ..encoding.payload import Payload
from ..encoding.replay_notes import decode_replays
from ..encoding.rows import INDEX_ROW, Rows, fill_rows
from ..progress import Progress

_NOTES_PER_BYTE = 64  # real notes compress far less, and a zip bomb far more
_APPENDING = threading.Lock()


class GrowingIndex:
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

    def by_step(self) -> Rows:
        """Read-only, and in order. Of a step that was written twice, the later one counts."""
        index = self.rows
        steps = index["step"]
        if not (steps[1:] > steps[:-1]).all():
            _, from_end = np.unique(steps[::-1], return_index=True)
            index = index[len(index) - 1 - from_end]
        index.flags.writeable = False
        return index


def _copy(target: Rows, source: Rows) -> None:
    # As bytes: numpy copies structured rows field by field.
    target.view(np.uint8)[:] = source.view(np.uint8)


@dataclass
class Contents:
    """What has been read of a file, apart from its steps."""

    index: GrowingIndex = field(default_factory=GrowingIndex)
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
        index = self.index
        if self.unfinished is not None:
            index = copy(index)
            index.extend(self.unfinished)
        return index.by_step()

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


def from_footer(source: ChunkSource, offset: int, progress: Progress) -> Contents:
    """All of a file that was closed."""
    footer = source.payload(source.find(offset, ChunkKind.FOOTER))
    contents = _from_pages(source, payload.field(footer, "page", int), footer, 0, progress)
    contents.ending, contents.offset = notes.decode_ending(footer), source.size
    return contents


def from_last_page(source: ChunkSource, progress: Progress) -> Contents:
    """What a file that was not closed holds up to its last page."""
    chunk = source.last_chunk(ChunkKind.PAGE)
    if chunk is None:
        return Contents()
    contents = _from_pages(source, chunk.offset, source.payload(chunk), limits.ROWS, progress)
    contents.offset = chunk.end
    return contents


def _from_pages(
    source: ChunkSource, last_page: int, totals: Payload, spare: int, progress: Progress
) -> Contents:
    steps = payload.field(totals, "steps", int)
    if not 0 <= steps <= most_steps(source):
        raise Malformed("more steps than the file can hold")
    contents = Contents(GrowingIndex(steps, min(spare, steps)))
    for offset in _read_pages(source, last_page, contents.index.rows, progress):
        chunk = source.chunk_at(offset)
        if chunk is None:
            raise Malformed("a note is missing")
        contents.add_note(source, chunk)
    if replays := payload.optional(totals, "replays", int):
        contents.replays = decode_replays(source.payload(source.find(replays, ChunkKind.REPLAYS)))
    if position := payload.optional(totals, "whereabouts", int):
        chunk = source.find(position, ChunkKind.LAST_POSITION)
        contents.last_position = notes.decode_last_position(source.payload(chunk))
    return contents


def most_steps(source: ChunkSource) -> int:
    # Keeps the index of a crafted file in proportion to the file.
    return max(source.size, 1 << 16)


def _read_pages(
    source: ChunkSource, last_page: int, index: Rows, progress: Progress
) -> tuple[int, ...]:
    """Fill `index` from this page and those before it. Returns the offsets of their notes."""
    left = len(index)
    notes: set[int] = set()
    later, offset = source.size, last_page
    while offset:
        progress(len(index) - left, len(index))
        page = source.payload(source.find(offset, ChunkKind.PAGE))
        columns = payload.field(page, "rows", dict)
        count = len(payload.column(columns, "step", "<i8", most=limits.ROWS))
        notes.update(payload.column(page, "notes", "<u8", most=limits.ROWS).tolist())
        if offset >= later or count > left or len(notes) > source.size:
            raise Malformed("the index pages do not fit together")
        fill_rows(index[left - count : left], columns)
        left -= count
        later, offset = offset, payload.field(page, "previous", int)
    if left:
        raise Malformed("an index page is missing")
    return tuple(sorted(notes))
