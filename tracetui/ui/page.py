"""A screen of text under a title, to scroll through."""

from functools import partial
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import Screen

from tracetui.report.lines import Line, Span, Tone

from .chrome import hints, rule
from .widgets import Caption, Layout, Scroller


class Page(Screen[str | None]):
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
