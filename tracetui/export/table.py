"""A beside B in fixed-width columns, with only what differs marked."""

from collections.abc import Sequence

from tracetui.diff.result import Cell, Row

from .lines import Line, Span, Tone, plain
from .wording import ABSENT, leading_rows

_DIGEST_WIDTH = 16
_GAP = 2
_NAME_COLUMN = len("! out ")


def side_by_side(
    rows: Sequence[Row], width: int, *, limit: int, alone: bool, mark: str = "!", types: bool = True
) -> list[Line]:
    """One line a row where it fits. `alone` leaves B out. Types that differ are always shown."""
    shown, rest = leading_rows(rows, limit)
    if not shown:
        return []
    sides = 1 if alone else 2
    values = [len(cell.value) for row in shown for cell in (row.a, row.b) if cell]
    widest_value = max(_DIGEST_WIDTH, (width - 32) // sides - _GAP)
    column = max([_DIGEST_WIDTH, *(size for size in values if size <= widest_value)])
    room = width - sides * (column + _GAP)

    shared = [_shared_type(row) if types else "" for row in shown]
    names = max(len(row.name) for row in shown)
    left = _NAME_COLUMN + names + (_GAP + max(map(len, shared)) if any(shared) else 0)
    if left > room:
        left, names = max(room, 0), 0  # lining the types up would cost lines

    heading = [Span("value", Tone.MUTED)] if alone else [Span(side, Tone.LABEL) for side in "AB"]
    lines = [_columns([], left, heading, column)] if room >= 0 else []
    for row, type in zip(shown, shared, strict=True):
        name = _name(row, names, mark)
        lead, after = [*name, Span(" " * _GAP + type if type else "", Tone.MUTED)], []
        if len(plain(name)) <= left < len(plain(lead)):
            lead, after = name, [[Span(" " * _NAME_COLUMN + type, Tone.MUTED)]]
        for cells in _contents(row, sides):
            fits = room >= 0 and all(len(cell.text) <= column for cell in cells)
            if lead and (not fits or len(plain(lead)) > left):
                lines.append(lead)
                lead = []
            lines += [_columns(lead, left, cells, column)] if fits else _stacked(cells)
            lead = []
        lines += after
    if rest:
        lines.append([Span(" " * _NAME_COLUMN + rest, Tone.MUTED)])
    return lines


def _shared_type(row: Row) -> str:
    """Empty when the two sides disagree: each then shows its own."""
    types = {cell.type for cell in (row.a, row.b) if cell}
    return types.pop() if len(types) == 1 else ""


def _name(row: Row, names: int, mark: str) -> Line:
    return [
        Span(f"{mark} ", Tone.BAD) if row.differs else Span("  "),
        Span("out " if row.is_output else "in  ", Tone.MUTED),
        Span(row.name.ljust(names), Tone.STRONG if row.differs else Tone.PLAIN),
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
