"""Whole screens under a title, and the help page's text."""

from collections.abc import Iterable, Mapping
from functools import partial
from itertools import zip_longest
from typing import ClassVar, TypeVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import Screen
from textual.widget import Widget

from tracetui.report.lines import Line, Span, Tone, hanging, paragraphs, plain, wrap
from tracetui.report.views import captions

from .glyphs import STATUS_STYLES
from .lines import KeyHints, hints, rule
from .text import Caption, LinesForWidth, Scroller

_Chosen = TypeVar("_Chosen")
SCROLL_HINTS = (("↑↓", "scroll"), ("Esc", "back"))
_KEY_NAMES = {
    "up": "↑",
    "down": "↓",
    "left": "←",
    "right": "→",
    "pageup": "PgUp",
    "pagedown": "PgDn",
    "escape": "Esc",
    "comma": ",",
    "full_stop": ".",
}
_KEY_COLUMN = 20
_HELP_COLUMN = 88


class TitledScreen(Screen[_Chosen]):
    """One widget between a title and key hints. If it scrolls, the title counts the lines below."""

    def __init__(self, title: str, body: Widget, keys: KeyHints, hint: str = "") -> None:
        super().__init__()
        self._rule = partial(rule, [Span(title, Tone.STRONG)], focused=True)
        self._heading = Caption(partial(self._rule, hint), id="page-rule")
        self._widgets = self._heading, body, Caption(partial(hints, keys), id="footer")

    def compose(self) -> ComposeResult:
        yield from self._widgets

    def on_mount(self) -> None:
        for body in self.query(Scroller):
            self.watch(body, "lines_below", self._show_lines_below)

    def _show_lines_below(self, below: int) -> None:
        self._heading.show(partial(self._rule, f"↓{below}" if below else ""))


class TextPage(TitledScreen[str | None]):
    """Text to scroll through."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,q,s,?", "dismiss")]

    def __init__(self, title: str, layout: LinesForWidth) -> None:
        super().__init__(title, Scroller(layout, id="page"), SCROLL_HINTS)


def help_lines(groups: Mapping[str, Iterable[BindingType]], width: int) -> list[Line]:
    """The keys and the glyphs, built from the bindings themselves so that it cannot go stale."""
    columns = 2 if width >= 2 * _HELP_COLUMN else 1
    width = min(width, _HELP_COLUMN)

    def item(lead: Span, text: str) -> list[Line]:
        lead = lead._replace(text=f"  {lead.text}".ljust(_KEY_COLUMN))
        return hanging(lead, wrap(text, width - _KEY_COLUMN))

    blocks = []
    for title, bindings in groups.items():
        lines = [[Span(title, Tone.STRONG)]]
        for binding in bindings:
            if isinstance(binding, Binding) and binding.description:
                keys = " ".join(map(_key_name, binding.key.split(",")))
                text = binding.description
                lines += item(Span(keys, Tone.LABEL), text[0].lower() + text[1:])
        blocks.append(lines)
    legend = [[Span("Glyphs", Tone.STRONG)]]
    for status, style in STATUS_STYLES.items():
        mark = Span(f"{style.glyph} {style.word}", style.tone)
        legend += item(mark, captions.STATUS_MEANINGS[status])
    if columns == 1:
        return paragraphs(*blocks[:2], legend, *blocks[2:])
    both = zip_longest(
        paragraphs(*blocks[:2], legend), paragraphs(*blocks[2:]), fillvalue=[Span("")]
    )
    return [[*left, Span(" " * (width - len(plain(left)))), *right] for left, right in both]


def _key_name(key: str) -> str:
    return _KEY_NAMES.get(key, key if len(key) == 1 else key.title())
