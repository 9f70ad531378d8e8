"""Facts, statuses, and A beside B."""

import re
from collections.abc import Iterable, Sequence

from tracetui.comparison.result import Status

from ...lines import plain
from ...summary import Cell, Row
from .. import wording
from ..difference import bit_lines, extent
from .markup import Child, Markup, block, joined, row, table, tag

_GLYPHS = {Status.ORIGIN: "●", Status.DOWNSTREAM: "≠", Status.RECEIVED: "←", Status.HEALED: "≈"}
_BITS_WIDTH = 120


def glyph(status: Status) -> str:
    return _GLYPHS.get(status, wording.STATUSES[status].mark)


def legend(statuses: Iterable[Status | None], *more: Child) -> Markup:
    shown = set(statuses)
    entries = [
        tag("span", f"{glyph(status)} {word}", class_=status.value)
        for status, (_, word) in wording.STATUSES.items()
        if status in shown
    ]
    return tag("p", *(part for each in (*entries, *more) for part in (each, " ")), class_="legend")


def prose(text: str, span: re.Pattern[str] = wording.COMMAND_SPAN) -> Markup:
    parts = wording.split_code(text, span)
    return joined(tag("code", part) if is_code else part for part, is_code in parts)


def facts(pairs: Iterable[tuple[str, str]]) -> Markup | None:
    items = [tag("div", tag("dt", name), tag("dd", tag("code", value))) for name, value in pairs]
    return tag("dl", *items) if items else None


def side_by_side(rows: Sequence[Row], sides: Sequence[str], limit: int) -> Markup | None:
    shown, rest = wording.leading_rows(rows, limit)
    if not shown:
        return None
    lines = (
        row(
            tag("b", "≠", class_="differs") if each.differs else None,
            joined(
                [
                    tag("span", "out " if each.is_output else "in ", class_="muted"),
                    tag("code", each.name),
                ]
            ),
            *(_cell(cell, each.differs) for cell in (each.a, each.b)[: len(sides)]),
        )
        for each in shown
    )
    parts = [table(("", "Tensor or value", *sides), lines)]
    parts += [tag("p", f"... {rest}.", class_="muted")] if rest else []
    for each in shown:
        if each.difference:
            parts.append(tag("p", tag("code", each.name), f": {extent(each.difference)}"))
            parts.append(block(map(plain, bit_lines(each.difference, sides, _BITS_WIDTH))))
    return joined(parts)


def _cell(cell: Cell | None, differs: bool) -> Child:
    if cell is None:
        return tag("span", wording.ABSENT, class_="muted")
    about = ", ".join(filter(None, (cell.type, cell.stats)))
    value = tag("code", cell.value, class_="differs" * differs)
    return joined([value, " ", tag("small", about, class_="muted")])
