"""A tree as fixed-width lines, for the text and the Markdown."""

from tracetui.comparison.result import Status

from ..lines import Line, Span, Tone, fact_lines, hanging
from ..summary import Node, Summary
from . import wording
from .difference import difference_lines
from .outline import PATH_ALONE, WHOLE, Branch, outline
from .table import side_by_side

_INDENT = "  "
_ROWS = 12
_NARROWEST_TABLE = 60


def path_lines(tree: Node) -> list[Line]:
    rows = list(outline(tree, PATH_ALONE).walk())
    return [*(_line(*row, counts=False) for row in rows), [], _legend(rows)]


def subtree_lines(node: Node, summary: Summary, width: int) -> list[Line]:
    """With A beside B under each row that differs, and under the root."""
    rows = list(outline(node, WHOLE).walk())
    lines = []
    for depth, each in rows:
        lines.append(_line(depth, each, counts=True))
        if isinstance(each, Branch) and (not depth or any(row.differs for row in each.node.rows)):
            indent = Span(_INDENT * (depth + 2))
            room = max(_NARROWEST_TABLE, width - len(indent.text))
            lines += hanging(indent, _details(each.node, summary, room, is_root=not depth))
    return [*lines, [], _legend(rows)]


def _details(node: Node, summary: Summary, width: int, *, is_root: bool) -> list[Line]:
    is_whole = is_root or node.status is Status.ORIGIN
    facts = [fact for fact in node.facts if is_whole or fact[0] == "source"]
    rows = [row for row in node.rows if is_whole or row.differs]
    sides = wording.sides(node.rows, summary)
    table = side_by_side(rows, sides, width, limit=_ROWS)
    return fact_lines(facts, width) + table + difference_lines(rows[:_ROWS], sides, width)


def _line(depth: int, each: Branch | str, *, counts: bool) -> Line:
    indent = Span(_INDENT * depth)
    if isinstance(each, str):
        return [indent, Span(f"  ... {each}", Tone.MUTED)]
    hidden = f" ({each.hidden})" if counts and each.hidden else ""
    mark = wording.STATUSES[each.node.status].mark
    return [indent, Span(f"{mark} {each.node.label}"), Span(hidden, Tone.MUTED)]


def _legend(rows: list[tuple[int, Branch | str]]) -> Line:
    shown = {each.node.status for _, each in rows if isinstance(each, Branch)}
    marks = (f"{mark} {word}" for each, (mark, word) in wording.STATUSES.items() if each in shown)
    return [Span("   ".join(marks), Tone.MUTED)]
