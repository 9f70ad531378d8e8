"""Screens to read: the whole summary, and the help."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import Screen

from tracetui.export.lines import Line, Span, Tone, hanging, paragraphs, wrap

from .chrome import hints, rule
from .glyphs import LOOKS
from .views import Caption, Layout, Scroller

_KEY_NAMES = {
    "up": "↑",
    "down": "↓",
    "left": "←",
    "right": "→",
    "pageup": "PgUp",
    "pagedown": "PgDn",
}
_KEY_COLUMN = 16


class Page(Screen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,q,s,?", "dismiss")]

    def __init__(self, title: str, layout: Layout) -> None:
        super().__init__()
        self._title = [Span(title, Tone.STRONG)]
        self._heading = Caption(id="page-rule")
        self._body = Scroller(layout, id="page")

    def compose(self) -> ComposeResult:
        yield self._heading
        yield self._body
        yield Caption(partial(hints, [("↑↓", "scroll"), ("Esc", "back")]), id="footer")

    def on_mount(self) -> None:
        self.watch(self._body, "lines_below", self._retitle)

    def _retitle(self) -> None:
        def layout(width: int) -> list[Line]:
            below = self._body.lines_below
            return rule(self._title, f"↓{below}" if below else "", width, focused=True)

        self._heading.show(layout)


def help_lines(groups: Mapping[str, Iterable[BindingType]], width: int) -> list[Line]:
    """Built from the bindings themselves, so that it cannot go stale."""

    def item(lead: Span, text: str) -> list[Line]:
        lead = lead._replace(text=f"  {lead.text}".ljust(_KEY_COLUMN))
        return hanging(lead, wrap(text, width - _KEY_COLUMN))

    blocks = []
    for title, bindings in groups.items():
        lines = [[Span(title, Tone.STRONG)]]
        for binding in bindings:
            if isinstance(binding, Binding) and binding.description:
                keys = " ".join(map(_key_name, binding.key.split(",")))
                lines += item(Span(keys, Tone.LABEL), binding.description)
        blocks.append(lines)
    legend = [[Span("Glyphs", Tone.STRONG)]]
    for look in LOOKS.values():
        legend += item(Span(f"{look.glyph} {look.word}", look.tone), look.meaning)
    return paragraphs(blocks[0], legend, *blocks[1:])


def _key_name(key: str) -> str:
    return _KEY_NAMES.get(key, key if len(key) == 1 else key.title())
