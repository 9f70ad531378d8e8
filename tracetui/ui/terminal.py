"""Output to the terminal: only the cells that changed, and only characters that it can show.

Textual sends whole lines of whole widgets. The codes sent in their place are those that xterm,
tmux, screen and the Linux console all know.
"""

import os
import re
import sys
from collections import defaultdict
from contextlib import suppress
from functools import lru_cache
from typing import Any

from rich.cells import cell_len, split_graphemes
from rich.segment import Segment
from textual.color import Color
from textual.drivers.linux_driver import LinuxDriver
from textual.filter import LineFilter

from .widgets.lines import ASCII

ScreenCell = tuple[str, str]  # a character, or "" after a wide one, and its SGR codes
CellRow = list[ScreenCell]
BLANK: ScreenCell = (" ", "")

_TOKEN = re.compile(r"\x1b\[(\d+);(\d+)H|\x1b\[([\d;]*)m|([^\0-\x1f\x7f-\x9f]+)|(.)", re.DOTALL)
# Output that neither draws nor moves: private modes and queries, the bell, and OSC commands.
_DRAWS_NOTHING = re.compile(r"(\x1b\[[?<>=][\d;]*\$?[a-z]|\a|\x1b\][^\a\x1b]*(\a|\x1b\\))*")
_RESETS = ("", "0")
_ALTERNATE_SCREEN = "\x1b[?1049h"
_WORTH_A_SCROLL = 300  # bytes
_FEWEST_SCROLLED = 4
_DEFAULT_CODES = {"", "0", "39", "49"}
_INVISIBLE_ON_A_SPACE = {"1", "2", "3", *map(str, range(30, 38)), *map(str, range(90, 98))}
_SHORTEST_JUMP = 4  # bytes
_SHORTEST_ERASE = 9


class DiffingDriver(LinuxDriver):
    """Textual's driver, with its output passed through the app's `differ`."""

    def __init__(self, app: Any, **options: Any) -> None:
        super().__init__(app, **options)
        self._differ: FrameDiffer = app.differ

    def write(self, data: str) -> None:
        if sent := self._differ.translate(data):
            super().write(sent)

    def run_input_thread(self) -> None:
        """Drop input that is not UTF-8: a key in a Latin-1 locale, or a click in an old screen."""
        while True:
            with suppress(UnicodeDecodeError):
                return super().run_input_thread()


def terminal_is_utf8() -> bool:
    """Whether the environment names UTF-8. SSH clients often name a locale that the host lacks."""
    names = ["LC_ALL", "LC_CTYPE", "LANG"]
    # Started in the C locale, Python sets LC_CTYPE to UTF-8 and turns UTF-8 mode on unasked.
    asked = os.environ.get("PYTHONUTF8") == "1" or sys.version_info >= (3, 15)
    if sys.flags.utf8_mode and not asked and os.environ.get("LC_CTYPE") == "C.UTF-8":
        names.remove("LC_CTYPE")
    locale = next(filter(None, map(os.environ.get, names)), "C")
    return re.search("utf-?8", locale, re.IGNORECASE) is not None


class AsciiOnly(LineFilter):
    """Translates glyphs on the way out, so that the rest of the UI can draw in Unicode."""

    def apply(self, segments: list[Segment], background: Color) -> list[Segment]:
        return [
            segment if segment.text.isascii() else segment._replace(text=_ascii(segment.text))
            for segment in segments
        ]


def _ascii(text: str) -> str:
    """ASCII text of the same width in cells, so that the layout holds."""
    return re.sub(r"[^\0-\x7f]+", lambda run: "?" * cell_len(run[0]), text.translate(ASCII))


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
            shown, start = [[BLANK] * self._width] * len(self._target), "\x1b[m\x1b[2J"
        sent = start + _RowPatcher().changes(shown, self._target)
        if len(sent) > _WORTH_A_SCROLL and not start:
            sent = min([sent, *self._by_scrolling(shown)], key=lambda text: len(text.encode()))
        self._shown = [list(row) for row in self._target]
        return sent

    def _by_scrolling(self, shown: list[CellRow]) -> list[str]:
        """The frame as a scroll of some rows and a patch, for each panel that may have moved."""
        found = []
        for panel in slice(0, self._width * 2 // 5), slice(self._width // 2, None):
            if not (scroll := _likeliest_scroll(shown, self._target, panel)):
                continue
            top, bottom, shift = scroll
            region, gap = shown[top:bottom], [[BLANK] * self._width] * abs(shift)
            if shift > 0:
                region, how = region[shift:] + gap, f"\x1b[{bottom};1H" + "\x1bD" * shift
            else:
                region, how = gap + region[:shift], f"\x1b[{top + 1};1H" + "\x1bM" * -shift
            patch = _RowPatcher().changes(shown[:top] + region + shown[bottom:], self._target)
            found.append(f"\x1b[{top + 1};{bottom}r{how}\x1b[r{patch}")
        return found


def _parse_frame(frame: str) -> list[tuple[int, int, CellRow]] | None:
    """A frame's text by row and column. None unless all is at known places, a style at a time."""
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
            runs.append((y, x, cells := _cells_of(text, style)))
            x += len(cells)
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


@lru_cache(4096)
def _cells_of(text: str, codes: str) -> CellRow:
    style = _plain_codes(codes)
    space = (" ", style) if _shows_on_a_space(style) else BLANK
    if cell_len(text) == len(text) and all(cell_len(each) == 1 for each in set(text)):
        return [space if each == " " else (each, style) for each in text]
    spans, _ = split_graphemes(text)
    graphemes = ((text[start:end], width) for start, end, width in spans)
    return [(part, style) for each, width in graphemes for part in (each, "")[:width]]


@lru_cache(256)
def _plain_codes(codes: str) -> str:
    parts = codes.split(";")
    if "38" in parts or "48" in parts:  # the numbers after them are a colour, not codes
        return codes
    return ";".join(part for part in parts if part not in _DEFAULT_CODES)


@lru_cache(256)
def _shows_on_a_space(style: str) -> bool:
    return bool(style) and not _INVISIBLE_ON_A_SPACE.issuperset(style.split(";"))


class _RowPatcher:
    """Collects the bytes that change rows, and tracks the terminal's cursor and style."""

    def __init__(self) -> None:
        self._sent: list[str] = []
        self._style = ""
        self._x = self._y = -1

    def changes(self, old: list[CellRow], new: list[CellRow]) -> str:
        for y, (before, after) in enumerate(zip(old, new, strict=True)):
            if before != after:
                self._patch(y, before, after)
        self._set_style("")
        return "".join(self._sent)

    def _patch(self, y: int, old: CellRow, new: CellRow) -> None:
        end = len(new)
        while end and new[end - 1] == BLANK:
            end -= 1
        if any(len(text) != 1 for text, _ in (*old, *new)):
            self._rewrite(y, new[:end])  # terminals disagree on such characters' widths
            return
        changed = [x for x, cell in enumerate(new) if cell != old[x]]
        done = 0
        for x in changed:
            if x < done:
                continue
            self._move_to(y, x, new)
            if x >= end:
                self._erase("\x1b[K")
                return
            done = x
            while new[done] == BLANK:
                done += 1
            if sum(cell != BLANK for cell in old[x:done]) >= _SHORTEST_ERASE:
                self._erase(f"\x1b[{done - x}X")
            else:
                self._put(new[x])
                done = x + 1

    def _rewrite(self, y: int, cells: CellRow) -> None:
        self._sent.append(f"\x1b[{y + 1}H")
        self._erase("\x1b[K")
        for cell in cells:
            self._put(cell)
        self._y = -1

    def _move_to(self, y: int, x: int, row: CellRow) -> None:
        skipped = row[self._x : x]
        is_cheap = (cell[0].isascii() and self._has_current_style(cell) for cell in skipped)
        if y != self._y:
            self._sent.append(f"\x1b[{y + 1};{x + 1}H" if x else f"\x1b[{y + 1}H")
        elif len(skipped) <= _SHORTEST_JUMP and all(is_cheap):
            self._sent += [text for text, _ in skipped]
        else:
            self._sent.append(f"\x1b[{x - self._x}C")
        self._x, self._y = x, y

    def _has_current_style(self, cell: ScreenCell) -> bool:
        return cell[1] == self._style or (cell == BLANK and not _shows_on_a_space(self._style))

    def _put(self, cell: ScreenCell) -> None:
        if not self._has_current_style(cell):
            self._set_style(cell[1])
        self._sent.append(cell[0])
        self._x += 1

    def _erase(self, code: str) -> None:
        if not self._has_current_style(BLANK):
            self._set_style("")
        self._sent.append(code)

    def _set_style(self, style: str) -> None:
        if style != self._style:
            self._sent.append(f"\x1b[{'0;' * bool(self._style and style)}{style}m")
            self._style = style
