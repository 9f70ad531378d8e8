"""A beside B in fixed-width columns, with only what differs marked."""

from collections.abc import Sequence

from tracetui.diff.result import Cell, Row

from .lines import Line, Span, Tone, plain
from .wording import ABSENT, leading_rows

_DIGEST_WIDTH = 16
_GAP = 2
_NAME_COLUMN = len("! out ")


def side_by_side(
    rows: Sequence[Row], width: int, *, limit: int, alone: bool, mark: str = "!"
) -> list[Line]:
    """One line a row where it fits. `alone` leaves B out, for a single trace."""
    shown, rest = leading_rows(rows, limit)
    if not shown:
        return []
    sides = 1 if alone else 2
    values = [len(cell.value) for row in shown for cell in (row.a, row.b) if cell]
    widest_value = max(_DIGEST_WIDTH, (width - 32) // sides - _GAP)
    column = max([_DIGEST_WIDTH, *(size for size in values if size <= widest_value)])
    room = width - sides * (column + _GAP)

    names = max(len(row.name) for row in shown)
    if _NAME_COLUMN + names + _GAP + max(len(_shared_type(row)) for row in shown) > room:
        names = 0  # lining the types up would cost lines
    subjects = [_subject(row, names, mark) for row in shown]
    left = max((size for size in map(len, map(plain, subjects)) if size <= room), default=room)
    left = max(left, 0)

    heading = [Span("value", Tone.MUTED)] if alone else [Span(side, Tone.LABEL) for side in "AB"]
    lines = [_columns([], left, heading, column)]
    for row, subject in zip(shown, subjects, strict=True):
        lead = subject
        for cells in _contents(row, sides):
            fits = room >= 0 and all(len(cell.text) <= column for cell in cells)
            if lead and (not fits or len(plain(lead)) > left):
                lines.append(lead)
                lead = []
            lines += [_columns(lead, left, cells, column)] if fits else _stacked(cells)
            lead = []
    if rest:
        lines.append([Span(" " * _NAME_COLUMN + rest, Tone.MUTED)])
    return lines if room >= 0 else lines[1:]


def _shared_type(row: Row) -> str:
    """Empty when the two sides disagree: each then shows its own."""
    types = {cell.type for cell in (row.a, row.b) if cell}
    return types.pop() if len(types) == 1 else ""


def _subject(row: Row, names: int, mark: str) -> Line:
    shared = _shared_type(row)
    return [
        Span(f"{mark} ", Tone.BAD) if row.differs else Span("  "),
        Span("out " if row.is_output else "in  ", Tone.MUTED),
        Span(row.name.ljust(names), Tone.STRONG if row.differs else Tone.PLAIN),
        Span(" " * _GAP + shared if shared else "", Tone.MUTED),
    ]


def _contents(row: Row, sides: int) -> list[list[Span]]:
    """The row's values, after its types if those differ."""

    def value(cell: Cell | None, other: Cell | None) -> Span:
        if cell is None:
            return Span(ABSENT, Tone.WARNING)
        lit = row.differs and (other is None or other.value != cell.value)
        return Span(cell.value, Tone.BAD if lit else Tone.PLAIN)

    values = [value(row.a, row.b), value(row.b, row.a)][:sides]
    if row.a and row.b and row.a.type != row.b.type:
        tone = Tone.BAD if row.differs else Tone.MUTED
        return [[Span(row.a.type, tone), Span(row.b.type, tone)], values]
    return [values]


def _columns(lead: Line, left: int, cells: list[Span], column: int) -> Line:
    line = list(lead)
    for index, cell in enumerate(cells):
        start = left + _GAP + index * (column + _GAP)
        line += [Span(" " * (start - len(plain(line)))), cell]
    return line


def _stacked(cells: list[Span]) -> list[Line]:
    indent = Span(" " * (_NAME_COLUMN + _GAP))
    if len(cells) == 1:
        return [[indent, cells[0]]]
    return [
        [indent, Span(f"{side} ", Tone.LABEL), cell] for side, cell in zip("AB", cells, strict=True)
    ]
