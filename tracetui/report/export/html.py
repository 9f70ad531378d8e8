"""The HTML back end: one page that needs no network and no script."""

from collections.abc import Iterable, Sequence
from html import escape

from tracetui.trace.text import clean
from tracetui.trace.version import VERSION

from ..lines import Tone, plain
from . import model
from .model import Markup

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
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("title", f"tracetui: {document.headline.text}"),
        tag("style", Markup(_STYLE)),
    )
    badge = tag("span", document.verdict, class_=f"badge {document.tone.value}")
    header = tag("header", badge, tag("h1", document.headline.text))
    footer = tag("footer", f"Written by tracetui {VERSION}")
    body = tag("body", header, _blocks(document.blocks), footer)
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


# It names no font, image or other file that would have to be fetched.
_STYLE = """
:root {
  color-scheme: light dark;
  --page: #fff; --panel: #f6f7f9; --line: #d8dce3; --text: #1c2128; --muted: #5c6672;
  --good: #1a7f37; --bad: #cf222e; --warning: #a35c00; --blue: #0b62d6; --teal: #087b86;
  --amber: #f0b23e;
}
@media (prefers-color-scheme: dark) {
  :root {
    --page: #0f1318; --panel: #181d24; --line: #303843; --text: #e3e8ee; --muted: #939eab;
    --good: #4ac26b; --bad: #ff7b72; --warning: #e3a93c; --blue: #68aaff; --teal: #4cc7d2;
    --amber: #c08a24;
  }
}
* { box-sizing: border-box; }
body {
  margin: 0 auto; padding: 2rem 1.25rem; max-width: 66rem; overflow-wrap: anywhere;
  background: var(--page); color: var(--text); font: 15px/1.5 system-ui, sans-serif;
}
h1 { font-size: 1.45rem; line-height: 1.3; margin: .6rem 0 1.2rem; }
h2 { font-size: 1.1rem; margin: 2rem 0 .7rem; padding-bottom: .3rem;
     border-bottom: 1px solid var(--line); }
li p { margin: 0; }
p { margin: .5rem 0; }
code, pre, .tree, svg { font: 13px/1.5 ui-monospace, Menlo, Consolas, monospace; }
p code, li code { background: var(--panel); padding: .1em .3em; border-radius: 4px; }
pre { background: var(--panel); border: 1px solid var(--line); border-radius: 6px;
      padding: .7rem .9rem; margin: .6rem 0; overflow-x: auto; }
footer { margin-top: 2.5rem; font-size: .85rem; }
summary { cursor: pointer; }

.strong, span.bad { font-weight: 700; }
.muted, .recorded, .unchecked, .measured, footer, th, dt { color: var(--muted); }
.good, .equal, .within { color: var(--good); }
.bad, .origin, .first-seen { color: var(--bad); }
.warning, .downstream, .received, .unreadable, .beyond, .near, .b { color: var(--warning); }
.healed, .note, .waived { color: var(--teal); }
.only-a, .only-b, .a { color: var(--blue); }

.badge { border: 1.5px solid; border-radius: 1em; padding: .15em .8em; font-size: .8rem;
         font-weight: 700; letter-spacing: .06em; text-transform: uppercase; }
.checkpoints thead { display: none; }
.checkpoints tbody { display: grid; gap: .6rem;
                     grid-template-columns: repeat(auto-fit, minmax(10.5rem, 1fr)); }
.checkpoints tr { background: var(--panel); border-top: 3px solid var(--muted);
                  border-radius: 0 0 6px 6px; padding: .5rem .75rem .6rem; }
.checkpoints tr:has(.good) { border-color: var(--good); }
.checkpoints tr:has(.bad) { border-color: var(--bad); }
.checkpoints td { display: block; border: 0; padding: 0; }
.checkpoints td:first-child { color: var(--muted); font-size: .88em; }
.checkpoints .good::before { content: "✓ "; }
.checkpoints .bad::before { content: "● "; }
.checkpoints .muted::before { content: "○ "; }
dl { display: flex; flex-wrap: wrap; gap: .4rem 1.8rem; margin: .5rem 0; }
dt { font-size: .8rem; }
dd { margin: 0; }

.scrolls { overflow-x: auto; margin: .6rem 0; }
table { border-collapse: collapse; min-width: 100%; overflow-wrap: break-word; }
th, td { text-align: left; vertical-align: baseline; padding: .3rem 1rem .3rem 0;
         border-bottom: 1px solid var(--line); }
th { font-size: .8rem; font-weight: 600; }
td > span:first-child { white-space: nowrap; }
td > code.muted { font-size: 11px; }
.settings code { overflow-wrap: anywhere; }
.settings td { min-width: 7rem; }

svg { display: block; width: 100%; min-width: 44rem; font-size: 12px; }
svg text, svg rect, svg circle { fill: currentColor; }
svg path { fill: none; stroke: currentColor; stroke-width: 1.8; stroke-linejoin: round;
           stroke-linecap: round; }
svg path.a { stroke-width: 2.4; }
svg path.b { color: var(--amber); stroke-dasharray: 5 5; }
svg path.grid { color: var(--line); stroke-width: 1; }
svg path.origin { stroke-width: 1; stroke-dasharray: 3 3; }
svg path.floor { color: var(--blue); stroke-width: 1.2; }
svg path.band { fill: var(--blue); stroke: none; opacity: .14; }
svg path.distance { stroke-width: 1.5; }
svg rect.equal, svg rect.recorded, svg rect.unchecked { opacity: .25; }
svg rect.within, svg rect.measured { opacity: .4; }
svg rect.downstream, svg rect.received, svg .beyond, svg .near { fill: var(--amber); }
svg rect.received, svg .near { opacity: .55; }
svg rect.hover { opacity: 0; }
svg rect.hover:hover { opacity: .1; }
svg text.inside { color: var(--text); font-weight: 700; }
svg rect.origin + text, svg rect.healed + text, svg rect.only-a + text, svg rect.only-b + text,
svg rect.first-seen + text, svg rect.unreadable + text { color: var(--page); }
.legend span { margin-right: 1.2rem; white-space: nowrap; font-size: .88rem; }

.tree .children { margin-left: .45rem; padding-left: .9rem; border-left: 1px solid var(--line); }
.tree .leaf { padding-left: 1.06em; }
.tree summary:hover { background: var(--panel); }
.tree b { display: inline-block; width: 1.4em; }
.tree .children > dl, .tree .children > .scrolls { margin: .3rem 0 .6rem; }
"""
