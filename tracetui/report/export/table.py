"""A beside B in fixed-width columns, with only what differs marked."""

from collections.abc import Sequence

from ..lines import Line, Span, Tone, plain
from ..summary import Cell, Row
from .wording import ABSENT, REPLAY, leading_rows

_DIGEST_WIDTH = 16
_GAP = 2
_NAME_COLUMN = len("! out ")


def side_by_side(
    rows: Sequence[Row],
    sides: Sequence[str],
    width: int,
    *,
    limit: int,
    mark: str = "!",
    brief: bool = False,
) -> list[Line]:
    """One line a row where it fits. `brief` leaves out statistics, and the types that agree."""
    shown, rest = leading_rows(rows, limit)
    if not shown:
        return []
    values = [len(cell.value) for row in shown for cell in (row.a, row.b) if cell]
    widest_value = max(_DIGEST_WIDTH, (width - 32) // len(sides) - _GAP)
    column = max([_DIGEST_WIDTH, *(size for size in values if size <= widest_value)])
    room = width - len(sides) * (column + _GAP)

    shared = ["" if brief else _shared_type(row) for row in shown]
    names = max(len(row.name) for row in shown)
    left = _NAME_COLUMN + names + (_GAP + max(map(len, shared)) if any(shared) else 0)
    if left > room:
        left, names = max(room, 0), 0  # lining the types up would cost lines
    stats = [len(cell.stats) for row in shown for cell in (row.a, row.b) if cell and not brief]
    if left + len(sides) * (max(stats, default=0) + _GAP) <= width:
        column = max([column, *stats])

    heading = [Span(side, Tone.LABEL if sides[1:] else Tone.MUTED) for side in sides]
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
            lines += [_columns(lead, left, cells, column)] if fits else _stacked(cells, sides)
            lead = []
        stats_lines = [] if brief else _stats(row, sides, column)
        lines += _under_the_digests(stats_lines, after, left + _GAP, width)
    if rest:
        lines.append([Span(" " * _NAME_COLUMN + rest, Tone.MUTED)])
    return lines


def _shared_type(row: Row) -> str:
    """Empty when the two sides disagree: each then shows its own."""
    types = {cell.type for cell in (row.a, row.b) if cell}
    return types.pop() if len(types) == 1 else ""


def _name(row: Row, names: int, mark: str) -> Line:
    flag = Span(f"{mark} ", Tone.BAD) if row.differs else Span("  ")
    role = Span("out " if row.is_output else "in  ", Tone.MUTED)
    return [flag, role, Span(row.name.ljust(names), Tone.STRONG if row.differs else Tone.PLAIN)]


def _contents(row: Row, sides: Sequence[str]) -> list[list[Span]]:
    """The row's values, after its types if those differ."""

    def value(cell: Cell | None, other: Cell | None) -> Span:
        if cell is None:
            is_unreplayed = sides == REPLAY and not row.differs
            return Span("" if is_unreplayed else ABSENT, Tone.WARNING)
        differs = row.differs and (other is None or other.value != cell.value)
        return Span(cell.value, Tone.BAD if differs else Tone.PLAIN)

    values = [value(row.a, row.b), value(row.b, row.a)][: len(sides)]
    if row.a and row.b and row.a.type != row.b.type:
        tone = Tone.BAD if row.differs else Tone.MUTED
        return [[Span(row.a.type, tone), Span(row.b.type, tone)], values]
    return [values]


def _stats(row: Row, sides: Sequence[str], column: int) -> list[Line]:
    """In columns if they fit. Otherwise a side to a line, or once if the sides agree."""
    texts = [cell.stats if cell else "" for cell in (row.a, row.b)][: len(sides)]
    if not any(texts):
        return []
    agree = len(set(texts)) == 1
    cells = [Span(text, Tone.MUTED if agree else Tone.WARNING) for text in texts]
    if max(map(len, texts)) <= column:
        return [_columns([], -_GAP, cells, column)]
    return [cells[:1]] if agree else [line[1:] for line in _stacked(cells, sides) if line[-1].text]


def _under_the_digests(stats: list[Line], after: list[Line], start: int, width: int) -> list[Line]:
    """The statistics, sharing a line with the type when that was moved down."""
    if not stats:
        return after
    start = max(_NAME_COLUMN, min(start, width - max(len(plain(line)) for line in stats)))
    lines = [[Span(" " * start), *line] for line in stats]
    if after and (gap := start - len(plain(after[0]))) >= _GAP:
        return [[*after[0], Span(" " * gap), *stats[0]], *lines[1:]]
    return after + lines


def _columns(lead: Line, left: int, cells: list[Span], column: int) -> Line:
    line = list(lead)
    for index, cell in enumerate(cells):
        start = left + _GAP + index * (column + _GAP)
        line += [Span(" " * (start - len(plain(line)))), cell]
    return line


def _stacked(cells: list[Span], sides: Sequence[str]) -> list[Line]:
    indent = Span(" " * (_NAME_COLUMN + _GAP))
    if len(cells) == 1:
        return [[indent, cells[0]]]
    labels = (Span(f"{side:{max(map(len, sides))}} ", Tone.LABEL) for side in sides)
    return [[indent, label, cell] for label, cell in zip(labels, cells, strict=True)]
