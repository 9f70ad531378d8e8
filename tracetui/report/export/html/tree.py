"""A step's tree as nested <details>, which fold with no script."""

from collections.abc import Iterator
from itertools import groupby

from tracetui.comparison.result import Status

from ...summary import Node, NodeKind, Summary
from ..outline import Branch, Size, outline
from ..wording import STATUSES, sides
from .markup import Markup, joined, tag
from .values import facts, glyph, legend, side_by_side

_SIZE = Size(rows=1500, children=120)
_ROWS = 8
_FOLDED = 4  # equal rows in a row
_TABLES = 250  # rows that open to their values, besides the origin


def tree(node: Node, summary: Summary) -> Markup:
    root = outline(node, _SIZE)
    nodes = [each.node for _, each in root.walk() if isinstance(each, Branch)]
    leaves = sorted(
        (each for each in nodes if not each.children or each.kind is NodeKind.OP),
        key=lambda each: (each.status is not Status.ORIGIN, each.status is Status.EQUAL),
    )
    detailed = {node, *leaves[:_TABLES]}

    def listed(parent: Branch) -> Iterator[Markup]:
        for is_equal, run in groupby(parent.children, key=_is_equal):
            rows = [branch(each) for each in run]
            if is_equal and len(rows) >= _FOLDED and parent.node.status is not Status.EQUAL:
                title = tag(
                    "summary",
                    tag("b", "=", class_="equal"),
                    f"{len(rows):,} equal rows",
                    class_="muted",
                )
                rows = [tag("details", title, tag("div", *rows, class_="children"))]
            yield from rows

    def branch(each: Branch | str) -> Markup:
        if isinstance(each, str):
            return tag("div", f"... {each}", class_="leaf muted")
        own = each.node
        title = [
            tag("b", glyph(own.status), class_=own.status.value, title=STATUSES[own.status].word),
            tag("span", own.label, class_="origin") if own.status is Status.ORIGIN else own.label,
            tag("span", f" ({each.hidden})", class_="muted") if each.hidden else None,
        ]
        inside: list[Markup | None] = []
        if own.children and len(own.facts) == 1:
            title.append(tag("span", " ({} {})".format(*own.facts[0]), class_="muted"))
        elif own in detailed:
            inside = [facts(own.facts), side_by_side(own.rows, sides(own.rows, summary), _ROWS)]
        inside += listed(each)
        if not any(inside):
            return tag("div", *title, class_="leaf")
        is_open = own is node or own.status is Status.ORIGIN
        body = tag("div", *inside, class_="children")
        return tag("details", tag("summary", *title), body, open=is_open)

    return joined([legend(each.status for each in nodes), tag("div", branch(root), class_="tree")])


def _is_equal(each: Branch | str) -> bool:
    return isinstance(each, Branch) and each.node.status is Status.EQUAL
