"""How far two kept tensors are apart: a sentence, and the first differing value bit by bit."""

from collections.abc import Sequence
from itertools import groupby

from tracetui.comparison.result import TensorDifference

from ..lines import LABEL_WIDTH, Line, Span, Tone, plain
from ..summary import Finding, Row
from ..words import count

_COMPLEX_PARTS = 2


def measured(finding: Finding) -> list[Row]:
    """The row that the finding's difference belongs to, if it has one."""
    difference = finding.difference
    return [row for row in finding.rows if difference and row.difference is difference][:1]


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
