"""Where two kept tensors differ, drawn as a matrix."""

import math
from collections.abc import Sequence
from itertools import groupby, zip_longest

from tracetui.comparison.result import TensorDifference
from tracetui.comparison.tensors import as_matrix
from tracetui.report.lines import LABEL_WIDTH, Line, Span, Tone, labelled, wrap
from tracetui.report.summary import Row

from ..glyphs import SHADES


def picture_lines(rows: Sequence[Row], width: int) -> list[Line]:
    """Of the first output that has one, or else of the first input."""
    pictured = [(row, row.difference) for row in rows if row.difference and row.difference.picture]
    if not pictured:
        return []
    row, difference = min(pictured, key=lambda each: not each[0].is_output)
    columns = len(difference.picture[0])
    room = width - LABEL_WIDTH - columns - 2
    drawn = [_shaded(cells) for cells in difference.picture]
    legend = wrap(_legend(row.name, difference), room, Tone.MUTED)
    both = zip_longest(drawn, legend, fillvalue=None)
    return labelled(
        "Where",
        [[*(left or [Span(" " * columns)]), Span("  "), *(right or [])] for left, right in both],
    )


def _shaded(cells: Sequence[int]) -> Line:
    runs = groupby(cells, bool)
    return [
        Span("".join(SHADES[cell] for cell in run), Tone.BAD if differs else Tone.MUTED)
        for differs, run in runs
    ]


def _legend(name: str, difference: TensorDifference) -> str:
    height, width = as_matrix(difference.elements, difference.shape)
    down = math.ceil(height / len(difference.picture))
    across = math.ceil(width / len(difference.picture[0]))
    if down * across == 1:
        return f"{name} as {height} x {width}, an element a cell: {SHADES[-1]} differs."
    return (
        f"{name} as {height:,} x {width:,}, up to {down:,} x {across:,} elements a cell: "
        f"{SHADES[1]} a few differ, {SHADES[-1]} all do."
    )
