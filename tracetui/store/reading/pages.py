"""The index: read from its pages, and added to as a file grows."""

import threading

import numpy as np

from tracetui.trace import limits
from tracetui.trace.errors import Unsound

from ..encoding import payload
from ..encoding.chunks import ChunkKind, ChunkSource
from ..encoding.rows import INDEX_ROW, Rows, fill_rows
from ..progress import Progress

_APPENDING = threading.Lock()


def most_steps(source: ChunkSource) -> int:
    # Keeps the index of a crafted file in proportion to the file.
    return max(source.size, 1 << 16)


def read_pages(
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
            raise Unsound("the index pages do not fit together")
        fill_rows(index[left - count : left], columns)
        left -= count
        later, offset = offset, payload.field(page, "previous", int)
    if left:
        raise Unsound("an index page is missing")
    return tuple(sorted(notes))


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
        """Read-only, and in order. Of a step that was written twice, the later one stands."""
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
