"""Values in fixed-width text: A beside B, and how far two tensors are apart."""

import math
from collections.abc import Sequence
from itertools import groupby

from tracetui.comparison.result import TensorDifference
from tracetui.comparison.sizes import Size

from ..lines import LABEL_WIDTH, Line, Span, Tone, plain
from ..summary import Cell, Finding, Row
from ..words import count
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


_COMPLEX_PARTS = 2


def measured(finding: Finding) -> list[Row]:
    """The row that the finding's difference belongs to, if it has one."""
    difference = finding.difference
    found = [row for row in finding.rows if difference and row.difference is difference]
    sized = sorted((row for row in finding.rows if row.size), key=lambda row: not row.is_output)
    return (found or sized)[:1]


def error_words(size: Size) -> str:
    """The relative error and the largest absolute one."""
    if math.isinf(size.largest):
        return "Only one side has some NaN or infinity."
    relative = "infinite (A is all zeros)" if math.isinf(size.relative) else f"{size.relative:.2g}"
    if size.is_exact:
        return f"Relative error {relative}, largest absolute {size.largest:.2g}."
    if not size.largest:
        return "The sketches show no error: it cancels in their sums. --keep would measure it."
    largest = " to ".join(dict.fromkeys(f"{x:.1g}" for x in (size.least_largest, size.largest)))
    return f"Estimated from sketches: relative error {relative}, largest absolute {largest}."


def extent(difference: TensorDifference) -> str:
    """How many elements differ, where, and by how much."""
    one = difference.differing == 1
    share = f"{difference.differing:,} of {count(difference.elements, 'element')}"
    parts = (f"{share} differ{'s' if one else ''}", _region(difference), _distance(difference))
    return ", ".join(filter(None, parts)) + "."


def bit_lines(difference: TensorDifference, sides: Sequence[str], width: int) -> list[Line]:
    """Both values in binary, with a caret under each bit that differs."""
    differs = [a != b for a, b in zip(*difference.bits, strict=True)]
    carets = "".join("^" if each else " " for each in differs)
    at = f"at {_index(difference.first_index)}" if difference.first_index else ""
    at = f"first {at}" if difference.differing > 1 else at
    indent = Span(" " * max(LABEL_WIDTH, *(len(side) + 1 for side in sides)))
    leads = [Span(f"{side} ".rjust(len(indent.text)), Tone.LABEL) for side in sides]
    tones = [Tone.BAD if each else Tone.PLAIN for each in differs]
    bits = [_highlighted(each, tones) for each in difference.bits]
    rows = [[leads[0], *bits[0]], [leads[1], *bits[1]], [indent, Span(carets, Tone.BAD)]]
    remarks = [*map(Span, difference.values), Span(at, Tone.MUTED)]
    beside = [[*row, Span("  "), remark] for row, remark in zip(rows, remarks, strict=True)]
    if all(len(plain(line)) <= width for line in beside):
        return beside
    above = [[lead, remark] for lead, remark in zip(leads, remarks, strict=False)]
    return [*([[indent, remarks[-1]]] if at else []), *above, *rows]


def _highlighted(bits: str, tones: Sequence[Tone]) -> Line:
    runs = groupby(zip(bits, tones, strict=True), key=lambda pair: pair[1])
    return [Span("".join(bit for bit, _ in run), tone) for tone, run in runs]


def _index(parts: Sequence[object]) -> str:
    return f"[{', '.join(map(str, parts))}]"


def _region(difference: TensorDifference) -> str:
    if difference.differing == difference.elements:
        return ""
    if difference.differing == 1:
        return f"at {_index(difference.first_index)}"
    sizes = zip(difference.box, (*difference.shape, _COMPLEX_PARTS), strict=False)
    slices = [_slice(start, stop, size) for (start, stop), size in sizes]
    return "from end to end" if set(slices) == {":"} else f"within {_index(slices)}"


def _slice(start: int, stop: int, size: int) -> str:
    if stop - start == size:
        return ":"
    return str(start) if stop - start == 1 else f"{start}:{stop}"


def _distance(difference: TensorDifference) -> str:
    most, median = difference.most_ulps, difference.median_ulps
    if most is None or median is None:
        return "with a NaN on one side or both"
    if difference.dtype == "bool":
        return ""
    if most == 0:
        return "by 0 ULPs (the sign of a zero)"
    amount = f"{most:,}" if "int" in difference.dtype else count(most, "ULP")
    is_exact = difference.differing == 1 or most == 1
    return f"by {amount}" if is_exact else f"by up to {amount} (median {median:,})"
