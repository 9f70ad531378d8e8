"""Send the terminal only the cells that changed. Textual sends whole lines of whole widgets."""

import re
from collections import defaultdict

from .cells import BLANK, CellRow, Pen, ScreenCell, cells_of

_TOKEN = re.compile(r"\x1b\[(\d+);(\d+)H|\x1b\[([\d;]*)m|([^\x1b\n]+)")
_FRAME = re.compile(r"\x1b\[\d+;\d+H")
_ALTERNATE_SCREEN = "\x1b[?1049h"
_WORTH_A_SCROLL = 300  # bytes
_FEWEST_SCROLLED = 4


class Painter:
    def __init__(self) -> None:
        self._width = 0
        self._wanted: list[CellRow] = []
        self._shown: list[CellRow] | None = None  # None: unknown

    def resize(self, width: int, height: int) -> None:
        rows = [*self._wanted, *[[]] * height][:height]
        self._wanted = [(row + [BLANK] * width)[:width] for row in rows]
        self._width = width
        self.forget()

    def forget(self) -> None:
        """The next frame clears the terminal and is sent whole."""
        self._shown = None

    def translate(self, data: str) -> str:
        """What to send in place of Textual's output. All but frames passes as it is."""
        if data == _ALTERNATE_SCREEN:
            self.forget()
        if not (self._wanted and _FRAME.match(data)):
            return data
        self._draw(data)
        shown, start = self._shown, ""
        if shown is None:
            shown, start = [self._blank_row()] * len(self._wanted), "\x1b[m\x1b[2J"
        sent = start + _changes(shown, self._wanted)
        if len(sent) > _WORTH_A_SCROLL and not start:
            sent = min([sent, *self._by_scrolling(shown)], key=lambda text: len(text.encode()))
        self._shown = [list(row) for row in self._wanted]
        return sent

    def _blank_row(self) -> CellRow:
        return [BLANK] * self._width

    def _draw(self, frame: str) -> None:
        x = y = 0
        style = ""
        for line, column, codes, text in _TOKEN.findall(frame):
            if line:
                y, x = int(line) - 1, int(column) - 1
            elif not text:
                style = codes
            elif y < len(self._wanted) and x < self._width:
                cells = cells_of(text, style)[: self._width - x]
                self._wanted[y][x : x + len(cells)] = cells
                x += len(cells)

    def _by_scrolling(self, shown: list[CellRow]) -> list[str]:
        """The frame as a scroll of some rows and a repair, for each panel that may have moved."""
        found = []
        for panel in slice(0, self._width * 2 // 5), slice(self._width // 2, None):
            if not (scroll := _likeliest_scroll(shown, self._wanted, panel)):
                continue
            top, bottom, shift = scroll
            region, gap = shown[top:bottom], [self._blank_row()] * abs(shift)
            if shift > 0:
                region, how = region[shift:] + gap, f"\x1b[{bottom};1H" + "\x1bD" * shift
            else:
                region, how = gap + region[:shift], f"\x1b[{top + 1};1H" + "\x1bM" * -shift
            repair = _changes(shown[:top] + region + shown[bottom:], self._wanted)
            found.append(f"\x1b[{top + 1};{bottom}r{how}\x1b[r{repair}")
        return found


def _likeliest_scroll(
    old: list[CellRow], new: list[CellRow], panel: slice
) -> tuple[int, int, int] | None:
    """The first row, the row after the last, and how far up they moved."""
    before, after = ([tuple(row[panel]) for row in rows] for rows in (old, new))
    places: dict[tuple[ScreenCell, ...], list[int]] = defaultdict(list)
    for y, row in enumerate(before):
        places[row].append(y)
    moved: dict[int, list[int]] = defaultdict(list)
    for y, row in enumerate(after):
        if row != before[y] and row.count(BLANK) < len(row):
            for place in places.get(row, ()):
                moved[place - y].append(y)
    shift, rows = max(moved.items(), key=lambda each: len(each[1]), default=(0, []))
    if len(rows) < _FEWEST_SCROLLED:
        return None
    return rows[0] + min(shift, 0), rows[-1] + 1 + max(shift, 0), shift


def _changes(old: list[CellRow], new: list[CellRow]) -> str:
    pen = Pen()
    for y, (before, after) in enumerate(zip(old, new, strict=True)):
        if before != after:
            pen.repair(y, before, after)
    return pen.finish()
