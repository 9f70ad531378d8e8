"""What a file holds apart from its steps, as far as its index goes."""

from copy import copy
from dataclasses import dataclass, field, replace

from tracetui.trace import limits
from tracetui.trace.errors import Unsound
from tracetui.trace.metadata import Caveat, Ending, LastPosition
from tracetui.trace.replays import Replays

from ..encoding import notes, payload
from ..encoding.chunks import FIRST_CHUNK, Chunk, ChunkKind, ChunkSource, content_size
from ..encoding.payload import Payload
from ..encoding.replay_notes import decode_replays
from ..encoding.rows import Rows
from ..progress import Progress
from .pages import GrowingIndex, most_steps, read_pages

_NOTES_PER_BYTE = 64  # real notes compress far less, and a bomb far more


@dataclass
class Contents:
    index: GrowingIndex = field(default_factory=GrowingIndex)
    unfinished: Rows | None = None  # the row of a step whose last part has not been seen
    settings: list[bytes] = field(default_factory=list)  # frames, decoded when asked for
    caveats: list[Caveat] = field(default_factory=list)
    ending: Ending | None = None
    last_position: LastPosition | None = None
    kept: list[Chunk] = field(default_factory=list)  # decoded when a tensor is asked for
    replays: Replays | None = None
    damage: list[str] = field(default_factory=list)
    torn: str | None = None  # damage at the file's end, which more bytes may yet mend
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
            raise Unsound("more notes than the format allows")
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
        raise Unsound("more steps than the file can hold")
    contents = Contents(GrowingIndex(steps, min(spare, steps)))
    for offset in read_pages(source, last_page, contents.index.rows, progress):
        chunk = source.chunk_at(offset)
        if chunk is None:
            raise Unsound("a note is missing")
        contents.add_note(source, chunk)
    if replays := payload.optional(totals, "replays", int):
        contents.replays = decode_replays(source.payload(source.find(replays, ChunkKind.REPLAYS)))
    if place := payload.optional(totals, "whereabouts", int):
        chunk = source.find(place, ChunkKind.LAST_POSITION)
        contents.last_position = notes.decode_last_position(source.payload(chunk))
    return contents
