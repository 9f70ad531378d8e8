"""What a file holds, found from its index or, failing that, by walking its chunks."""

from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from . import limits, notes, payload
from .chunks import FIRST_CHUNK, TRAILER_SIZE, Chunk, ChunkKind, ChunkSource
from .errors import Unsound
from .metadata import Caveat, Ending, Fingerprint
from .replay_notes import decode_replays
from .replays import Replays
from .rows import INDEX_ROW, Rows, decode_batch, decode_rows, index_rows

_LISTED_DAMAGE = 20
_NOTES_PER_BYTE = 64  # characters; real notes compress far less, and a bomb far more
_LOSSES: dict[bytes, str] = {
    ChunkKind.HEADER: "the header is lost",
    ChunkKind.LAYOUT: "the steps that share the structure stored there cannot be read",
    ChunkKind.FINGERPRINT: "settings of the fingerprint are lost",
    ChunkKind.CAVEAT: "a caveat of the recorder is lost",
    ChunkKind.PIECE: "a kept tensor is lost",
    ChunkKind.KEPT: "some kept tensors are lost",
    ChunkKind.REPLAYS: "one report of what --replay found is lost",
    ChunkKind.PAGE: "they held a part of the index, which is rebuilt from the steps",
    ChunkKind.FOOTER: "how the run ended is lost",
}


@dataclass
class Contents:
    index: Rows = field(default_factory=lambda: np.empty(0, INDEX_ROW))
    fingerprint: Fingerprint = field(default_factory=dict)
    caveats: list[Caveat] = field(default_factory=list)
    ending: Ending | None = None
    kept: list[Chunk] = field(default_factory=list)  # decoded when a tensor is asked for
    replays: Replays | None = None
    damage: list[str] = field(default_factory=list)
    note_size: int = 0

    def add_note(self, source: ChunkSource, chunk: Chunk) -> None:
        if self.note_size > limits.FRAME_BYTES + _NOTES_PER_BYTE * source.size:
            raise Unsound("more notes than the format allows")
        if chunk.kind == ChunkKind.FINGERPRINT:
            settings = notes.decode_fingerprint(source.payload(chunk))
            self.note_size += sum(len(key) + len(str(value)) for key, value in settings.items())
            self.fingerprint.update(settings)
        elif chunk.kind == ChunkKind.CAVEAT:
            self.caveats.append(notes.decode_caveat(source.payload(chunk)))
            self.note_size += len(self.caveats[-1].text)
        elif chunk.kind == ChunkKind.KEPT:
            self.kept.append(chunk)


def load_contents(source: ChunkSource) -> Contents:
    footer = source.footer_offset()
    if footer is None:
        return scan_contents(source)
    with suppress(Unsound):
        return _from_index(source, footer)
    contents = scan_contents(source)
    if not contents.damage:
        contents.damage.append("The index is damaged, and was rebuilt from the steps.")
    return contents


def _most_steps(source: ChunkSource) -> int:
    # Keeps the index of a crafted file in proportion to the file.
    return max(source.size, 1 << 16)


def _from_index(source: ChunkSource, footer_offset: int) -> Contents:
    footer = source.payload(source.find(footer_offset, ChunkKind.FOOTER))
    left = payload.field(footer, "steps", int)
    if not 0 <= left <= _most_steps(source):
        raise Unsound("more steps than the file can hold")
    index = np.empty(left, INDEX_ROW)
    note_offsets: set[int] = set()
    later, offset = footer_offset, payload.field(footer, "page", int)
    while offset:
        page = source.payload(source.find(offset, ChunkKind.PAGE))
        rows = decode_rows(payload.field(page, "rows", dict), INDEX_ROW)
        note_offsets.update(payload.column(page, "notes", "<u8", most=limits.ROWS).tolist())
        if offset >= later or len(rows) > left or len(note_offsets) > source.size:
            raise Unsound("the index pages do not fit together")
        index[left - len(rows) : left] = rows
        left -= len(rows)
        later, offset = offset, payload.field(page, "previous", int)
    if left:
        raise Unsound("an index page is missing")
    contents = Contents(_sorted(index), ending=notes.decode_ending(footer))
    for offset in sorted(note_offsets):
        chunk = source.chunk_at(offset)
        if chunk is None:
            raise Unsound("a note is missing")
        contents.add_note(source, chunk)
    if replays := payload.optional(footer, "replays", int):
        contents.replays = decode_replays(source.payload(source.find(replays, ChunkKind.REPLAYS)))
    return contents


def _sorted(index: Rows) -> Rows:
    """Order by step. Of a step that was written twice, the later one stands."""
    steps = index["step"]
    if not (steps[1:] > steps[:-1]).all():
        _, from_end = np.unique(steps[::-1], return_index=True)
        index = index[len(index) - 1 - from_end]
    index.flags.writeable = False
    return index


def scan_contents(source: ChunkSource) -> Contents:
    """Check every chunk, and take up the walk again after each damaged stretch."""
    return _Scan(source).run()


class _Scan:
    def __init__(self, source: ChunkSource) -> None:
        self._source = source
        self._contents = Contents()
        self._rows = bytearray()
        self._unfinished = b""  # the row of a step whose last part has not been seen
        self._last_step: int | None = None
        self._footer: int | None = None
        self._replays: Chunk | None = None
        self._unlisted = 0

    def run(self) -> Contents:
        source = self._source
        pointer = source.footer_offset()
        end = source.size - (0 if pointer is None else TRAILER_SIZE)
        offset = FIRST_CHUNK
        while offset < end:
            chunk = source.chunk_at(offset)
            if chunk and chunk.end <= end:
                self._take(chunk)
                offset = chunk.end
            elif following := source.next_chunk(offset + 1):
                self._report(offset, following, None)
                offset = following
            else:
                break
        self._take_replays()
        if self._footer is not None:
            if pointer != self._footer or offset < end:
                self._note("The end of the file is cut off or damaged; no step is lost to that.")
        elif offset < end:
            self._note(
                f"The file is cut off or damaged from byte {offset:,} on: "
                f"whatever was recorded {self._place()} is lost."
            )
        if self._unlisted:
            self._contents.damage.append(f"{self._unlisted:,} more stretches are damaged.")
        if self._footer is None and pointer is None:
            self._rows += self._unfinished
        self._contents.index = _sorted(np.frombuffer(self._rows, INDEX_ROW))
        return self._contents

    def _take(self, chunk: Chunk) -> None:
        try:
            if chunk.kind == ChunkKind.STEPS:
                self._take_steps(chunk)
            elif chunk.kind == ChunkKind.FOOTER:
                self._contents.ending = notes.decode_ending(self._source.payload(chunk))
                self._footer = chunk.offset
            elif chunk.kind in (ChunkKind.FINGERPRINT, ChunkKind.CAVEAT):
                self._contents.add_note(self._source, chunk)
            else:
                self._source.frame(chunk)
                if chunk.kind == ChunkKind.KEPT:
                    self._contents.kept.append(chunk)
                elif chunk.kind == ChunkKind.REPLAYS:
                    self._replays = chunk
        except Unsound:
            self._report(chunk.offset, chunk.end, _LOSSES.get(chunk.kind))

    def _take_steps(self, chunk: Chunk) -> None:
        if len(self._rows) > _most_steps(self._source) * INDEX_ROW.itemsize:
            raise Unsound("more steps than the file can hold")
        parts = decode_batch(self._source.payload(chunk)).parts
        rows = index_rows(parts, chunk.offset)
        finished = rows[parts["last"]]
        self._rows += finished.tobytes()
        self._unfinished = b"" if parts["last"][-1] else rows[-1:].tobytes()
        if len(finished):
            self._last_step = int(finished["step"][-1])

    def _take_replays(self) -> None:
        if chunk := self._replays:
            try:
                self._contents.replays = decode_replays(self._source.payload(chunk))
            except Unsound:
                self._report(chunk.offset, chunk.end, "what --replay found is lost")

    def _place(self) -> str:
        return "from the start" if self._last_step is None else f"after step {self._last_step}"

    def _report(self, start: int, end: int, loss: str | None) -> None:
        self._unfinished = b""
        if loss is None:
            place = "near its start" if self._last_step is None else self._place()
            loss = f"a part of the run {place} is lost"
        self._note(f"Bytes {start:,} to {end - 1:,} are damaged: {loss}.")

    def _note(self, sentence: str) -> None:
        if len(self._contents.damage) < _LISTED_DAMAGE:
            self._contents.damage.append(sentence)
        else:
            self._unlisted += 1
