"""The HTML back end: one page that needs no network and no script."""

from collections.abc import Iterable, Sequence
from html import escape

from tracetui.trace.text import clean
from tracetui.trace.version import VERSION

from ..lines import Tone, plain
from . import model
from .model import Markup
from .style import STYLE

Child = Markup | str | None

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_MOST_ROWS = 100
_PREFORMATTED_WIDTH = 120


def tag(element: str, /, *children: Child, **attributes: str | float | bool) -> Markup:
    """An element, in which a plain string can only ever be text.

    `class_="x"` gives `class="x"`, and `aria_label` gives `aria-label`.
    """
    pairs = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_attribute(value)}"'
        for key, value in attributes.items()
        if value is not False and value != ""
    )
    rest = "" if element == "meta" else f"{joined(children).source}</{element}>"
    return Markup(f"<{element}{pairs}>{rest}")


def joined(children: Iterable[Child]) -> Markup:
    sources = (
        child.source if isinstance(child, Markup) else escape(clean(child or ""), quote=False)
        for child in children
    )
    return Markup("".join(sources))


def _attribute(value: str | float) -> str:
    if isinstance(value, str):
        return escape(clean(value))
    return "" if value is True else f"{round(value, 1):g}"


def render(document: model.Document) -> str:
    headline = document.headline.text
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("title", f"tracetui: {headline}"),
        tag("style", Markup(STYLE)),
    )
    badge = tag("span", document.verdict, class_=f"badge {document.tone.value}")
    body = tag(
        "body",
        tag("header", badge, tag("h1", headline)),
        _blocks(document.blocks),
        tag("footer", f"Written by tracetui {VERSION}"),
    )
    return f"<!DOCTYPE html>\n{tag('html', head, body, lang='en').source}\n"


def _blocks(blocks: Iterable[model.Block]) -> Markup | None:
    markup = joined(map(_block, blocks))
    return markup if markup.source else None


def _block(block: model.Block) -> Markup | None:
    match block:
        case model.Paragraph(phrases):
            return tag("p", *map(_phrase, phrases)) if phrases else None
        case model.FactList(facts):
            pairs = (tag("div", tag("dt", name), tag("dd", tag("code", v))) for name, v in facts)
            return tag("dl", *pairs) if facts else None
        case model.BulletList(items):
            return tag("ul", *(tag("li", _block(item)) for item in items)) if items else None
        case model.CodeBlock(lines):
            return _pre(lines) if lines else None
        case model.Preformatted():
            return _pre(map(plain, block.lines(_PREFORMATTED_WIDTH)))
        case model.Table():
            return _table(block.capped(_MOST_ROWS)) if block.rows else None
        case model.Tree(root, legend):
            return joined([_legend(legend), tag("div", _tree(root), class_="tree")])
        case model.Figure(svg, legend):
            return joined([tag("div", svg, class_="scrolls"), _legend(legend)])
        case model.Collapsed(title, blocks):
            body = _blocks(blocks)
            return body and tag("details", tag("summary", title, class_="muted"), body)
        case model.Section(title, blocks):
            body = _blocks(blocks)
            return tag("section", tag("h2", title), body) if title and body else body
        case model.Field():
            return _blocks(block.run_in())


def _phrase(phrase: model.Phrase) -> Markup:
    tone = "" if phrase.tone is Tone.PLAIN else phrase.tone.value
    if phrase.code is True:
        return tag("code", phrase.text, class_=tone)
    parts = (tag("code", part) if is_code else part for part, is_code in phrase.parts())
    return tag("span", *parts, class_=tone) if tone else joined(parts)


def _pre(lines: Iterable[str]) -> Markup:
    return tag("pre", *(part for line in lines for part in (line, Markup("\n"))))


def _table(table: model.Table) -> Markup:
    head = tag("thead", tag("tr", *(tag("th", name) for name in table.heading)))
    rows = (tag("tr", *(tag("td", *map(_phrase, c.phrases)) for c in row)) for row in table.rows)
    whole = tag("table", head, tag("tbody", *rows), class_=table.kind)
    more = tag("p", f"... {table.more}.", class_="muted") if table.more else None
    return joined([tag("div", whole, class_="scrolls"), more])


def _legend(markers: Sequence[model.Marker]) -> Markup:
    entries = (tag("span", f"{each.glyph} {each.word}", class_=each.name) for each in markers)
    return tag("p", *(part for entry in entries for part in (entry, " ")), class_="legend")


def _tree(item: model.TreeItem) -> Markup:
    """Nested <details>, which fold with no script."""
    if (marker := item.marker) is None:
        return tag("div", item.label, class_="leaf muted")
    title = [
        tag("b", marker.glyph, class_=marker.name, title=marker.word),
        tag("span", item.label, class_=marker.name) if item.is_highlighted else item.label,
        tag("span", item.remark, class_="muted") if item.remark else None,
    ]
    inside = [_blocks(item.details), *map(_tree, item.children)]
    if not any(inside):
        return tag("div", *title, class_="leaf")
    body = tag("div", *inside, class_="children")
    return tag("details", tag("summary", *title), body, open=item.is_open)
