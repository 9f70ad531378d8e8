"""A screen's cells, and the fewest bytes that turn one row of them into another.

It uses only codes that xterm, tmux, screen and the Linux console all know.
"""

from functools import lru_cache

from rich.cells import cell_len, split_graphemes

ScreenCell = tuple[str, str]  # a character, or "" after a wide one, and its SGR codes
CellRow = list[ScreenCell]
BLANK: ScreenCell = (" ", "")

_DEFAULT_CODES = {"", "0", "39", "49"}
_INVISIBLE_ON_A_SPACE = {"1", "2", "3", *map(str, range(30, 38)), *map(str, range(90, 98))}
_SHORTEST_JUMP = 4  # bytes
_SHORTEST_ERASE = 9


@lru_cache(4096)
def cells_of(text: str, codes: str) -> CellRow:
    style = _plain_codes(codes)
    space = (" ", style) if _shows_on_a_space(style) else BLANK
    if cell_len(text) == len(text) and all(cell_len(each) == 1 for each in set(text)):
        return [space if each == " " else (each, style) for each in text]
    spans, _ = split_graphemes(text)
    return [
        cell
        for start, end, width in spans
        for cell in [(text[start:end], style), ("", style)][:width]
    ]


@lru_cache(256)
def _plain_codes(codes: str) -> str:
    parts = codes.split(";")
    if "38" in parts or "48" in parts:  # the numbers after them are a colour, not codes
        return codes
    return ";".join(part for part in parts if part not in _DEFAULT_CODES)


@lru_cache(256)
def _shows_on_a_space(style: str) -> bool:
    return bool(style) and not _INVISIBLE_ON_A_SPACE.issuperset(style.split(";"))


class RowPatcher:
    """Collects the bytes that change rows, and tracks the terminal's cursor and style."""

    def __init__(self) -> None:
        self._sent: list[str] = []
        self._style = ""
        self._x = self._y = -1

    def patch(self, y: int, old: CellRow, new: CellRow) -> None:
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

    def finish(self) -> str:
        self._set_style("")
        return "".join(self._sent)

    def _rewrite(self, y: int, cells: CellRow) -> None:
        self._sent.append(f"\x1b[{y + 1}H")
        self._erase("\x1b[K")
        for cell in cells:
            self._put(cell)
        self._y = -1

    def _move_to(self, y: int, x: int, row: CellRow) -> None:
        if y != self._y:
            self._sent.append(f"\x1b[{y + 1};{x + 1}H" if x else f"\x1b[{y + 1}H")
        elif x - self._x <= _SHORTEST_JUMP and all(map(self._is_cheap, row[self._x : x])):
            self._sent += [text for text, _ in row[self._x : x]]
        else:
            self._sent.append(f"\x1b[{x - self._x}C")
        self._x, self._y = x, y

    def _is_cheap(self, cell: ScreenCell) -> bool:
        return cell[0].isascii() and self._has_current_style(cell)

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
