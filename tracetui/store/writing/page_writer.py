"""Writes the index as the run goes, so that even a killed run opens without reading its steps."""

import numpy as np

from tracetui.trace import limits

from ..encoding.chunks import ChunkKind, ChunkSink
from ..encoding.payload import Payload, pack
from ..encoding.rows import INDEX_ROW, Rows, encode_rows

# At most this much is left for a reader to walk after the last page.
_UNINDEXED_CHUNKS = 64
_UNINDEXED_BYTES = 4 << 20


class PageWriter:
    """The index pages of a file. Each points at the one before, so memory does not grow.

    Small interim pages keep a slow run's index fresh. A full page then repeats their rows and
    points past them, so a reader never reads many small ones.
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

    def add_rows(self, rows: Rows, most_to_come: int) -> None:
        """Take the rows of the steps chunk just written. A page covers all that precedes it."""
        self._rows += rows.tobytes()
        self._steps += len(rows)
        self._chunks += 1
        if len(self._rows) > (limits.ROWS - most_to_come) * INDEX_ROW.itemsize:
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
