"""Build HTML so that a plain string can only ever be text."""

from collections.abc import Iterable
from dataclasses import dataclass
from html import escape

from tracetui.trace.text import clean

_VOID = frozenset({"meta", "br"})


@dataclass(frozen=True)
class Markup:
    source: str


Child = Markup | str | None


def tag(element: str, /, *children: Child, **attributes: str | float | bool) -> Markup:
    """`class_="x"` gives `class="x"`, and `aria_label` gives `aria-label`."""
    pairs = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_attribute(value)}"'
        for key, value in attributes.items()
        if value is not False and value != ""
    )
    rest = "" if element in _VOID else f"{joined(children).source}</{element}>"
    return Markup(f"<{element}{pairs}>{rest}")


def joined(children: Iterable[Child]) -> Markup:
    sources = (
        child.source if isinstance(child, Markup) else escape(clean(child or ""), quote=False)
        for child in children
    )
    return Markup("".join(sources))


def block(lines: Iterable[str]) -> Markup:
    return tag("pre", *(part for line in lines for part in (line, Markup("\n"))))


def table(heading: Iterable[str], rows: Iterable[Markup]) -> Markup:
    head = tag("thead", tag("tr", *(tag("th", name) for name in heading)))
    return tag("div", tag("table", head, tag("tbody", *rows)), class_="scrolls")


def row(*cells: Child) -> Markup:
    return tag("tr", *(tag("td", cell) for cell in cells))


def _attribute(value: str | float) -> str:
    if isinstance(value, str):
        return escape(clean(value))
    return "" if value is True else f"{round(value, 1):g}"
