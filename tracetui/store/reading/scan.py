"""Finds what a file holds: from its index where there is one, else by walking its chunks."""

from contextlib import suppress

from tracetui.trace.errors import Malformed

from ..encoding import notes
from ..encoding.chunks import TRAILER_SIZE, Chunk, ChunkKind, ChunkSource
from ..encoding.replay_notes import decode_replays
from ..encoding.rows import decode_batch, index_rows
from ..progress import Progress
from .contents import Contents, from_footer, from_last_page, most_steps

_LISTED_DAMAGE = 20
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
            return from_footer(source, footer, progress)
        return scan(source, from_last_page(source, progress), progress, live=live)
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
        self._take_replays()
        if self._unlisted:
            contents.damage.append(f"{self._unlisted:,} more stretches are damaged.")
        if self._footer is not None or pointer is not None:
            contents.unfinished = None
        contents.offset = self._footer or offset
        if self._live and pointer is None and source.size - offset < TRAILER_SIZE:
            contents.ending = None
        elif self._footer is not None:
            if pointer != self._footer or offset < end:
                contents.bad_end = (
                    "The end of the file is cut off or damaged; no step is lost to that."
                )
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
                self._take_steps(chunk)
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

    def _take_steps(self, chunk: Chunk) -> None:
        contents = self._contents
        if len(contents.index.rows) > most_steps(self._source):
            raise Malformed("more steps than the file can hold")
        parts = decode_batch(self._source.payload(chunk)).parts
        rows = index_rows(parts, chunk.offset)
        contents.index.extend(rows[parts["last"]])
        contents.unfinished = None if parts["last"][-1] else rows[-1:]

    def _take_replays(self) -> None:
        if chunk := self._replays:
            try:
                self._contents.replays = decode_replays(self._source.payload(chunk))
            except Malformed:
                self._report(chunk.offset, chunk.end, "what --replay found is lost")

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
