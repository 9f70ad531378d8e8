"""Send the terminal only the cells that changed. Textual sends whole lines of whole widgets."""

import re
from collections import defaultdict
from typing import NamedTuple

from .cells import BLANK, CellRow, RowPatcher, ScreenCell, cells_of

_TOKEN = re.compile(r"\x1b\[(\d+);(\d+)H|\x1b\[([\d;]*)m|([^\0-\x1f\x7f-\x9f]+)|(.)", re.DOTALL)
# Output that neither draws nor moves: private modes and queries, the bell, and OSC commands.
_DRAWS_NOTHING = re.compile(r"(\x1b\[[?<>=][\d;]*\$?[a-z]|\a|\x1b\][^\a\x1b]*(\a|\x1b\\))*")
_RESETS = ("", "0")
_ALTERNATE_SCREEN = "\x1b[?1049h"
_WORTH_A_SCROLL = 300  # bytes
_FEWEST_SCROLLED = 4


class _TextRun(NamedTuple):
    y: int
    x: int
    cells: CellRow


class FrameDiffer:
    """Keeps a copy of the screen, and turns Textual's frames into changes to it.

    The form of those frames is no promise of Textual's. After the first output that is not
    understood the copy may be wrong, so from then on all output passes as it is.
    """

    def __init__(self) -> None:
        self.is_passing_through = False
        self._width = 0
        self._target: list[CellRow] = []
        self._shown: list[CellRow] | None = None  # None: unknown

    def resize(self, width: int, height: int) -> None:
        rows = [*self._target, *[[]] * height][:height]
        self._target = [(row + [BLANK] * width)[:width] for row in rows]
        self._width = width
        self.forget()

    def forget(self) -> None:
        """The next frame clears the terminal and is sent whole."""
        self._shown = None

    def translate(self, data: str) -> str:
        """What to send in place of Textual's output. All but frames passes as it is."""
        if data == _ALTERNATE_SCREEN:
            self.forget()
        if self.is_passing_through or not self._target or _DRAWS_NOTHING.fullmatch(data):
            return data
        if (runs := _parse_frame(data)) is None:
            self.is_passing_through = True
            return data
        for y, x, cells in runs:
            if y < len(self._target) and x < self._width:
                self._target[y][x : x + len(cells)] = cells[: self._width - x]
        shown, start = self._shown, ""
        if shown is None:
            shown, start = [self._blank_row()] * len(self._target), "\x1b[m\x1b[2J"
        sent = start + _changes(shown, self._target)
        if len(sent) > _WORTH_A_SCROLL and not start:
            sent = min([sent, *self._by_scrolling(shown)], key=lambda text: len(text.encode()))
        self._shown = [list(row) for row in self._target]
        return sent

    def _blank_row(self) -> CellRow:
        return [BLANK] * self._width

    def _by_scrolling(self, shown: list[CellRow]) -> list[str]:
        """The frame as a scroll of some rows and a patch, for each panel that may have moved."""
        found = []
        for panel in slice(0, self._width * 2 // 5), slice(self._width // 2, None):
            if not (scroll := _likeliest_scroll(shown, self._target, panel)):
                continue
            top, bottom, shift = scroll
            region, gap = shown[top:bottom], [self._blank_row()] * abs(shift)
            if shift > 0:
                region, how = region[shift:] + gap, f"\x1b[{bottom};1H" + "\x1bD" * shift
            else:
                region, how = gap + region[:shift], f"\x1b[{top + 1};1H" + "\x1bM" * -shift
            patch = _changes(shown[:top] + region + shown[bottom:], self._target)
            found.append(f"\x1b[{top + 1};{bottom}r{how}\x1b[r{patch}")
        return found


def _parse_frame(frame: str) -> list[_TextRun] | None:
    """A frame's text, or None unless it is all at known positions and in one style at a time."""
    runs = []
    x, y, style = -1, -1, ""
    for line, column, codes, text, other in _TOKEN.findall(frame):
        if line:
            y, x = int(line) - 1, int(column) - 1
        elif other == "\n":
            y = -1  # the next text must say where it goes
        elif other or (text and min(x, y) < 0):
            return None
        elif text:
            runs.append(_TextRun(y, x, cells_of(text, style)))
            x += len(runs[-1].cells)
        elif style in _RESETS or codes in _RESETS:
            style = codes
        else:
            return None
    return runs


def _likeliest_scroll(
    old: list[CellRow], new: list[CellRow], panel: slice
) -> tuple[int, int, int] | None:
    """The rows that seem to have scrolled: the first, the one after the last, and how far up."""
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
    patcher = RowPatcher()
    for y, (before, after) in enumerate(zip(old, new, strict=True)):
        if before != after:
            patcher.patch(y, before, after)
    return patcher.finish()
