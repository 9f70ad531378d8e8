"""The Textual app: the terminal's own colours, no animation, and nothing sent while idle."""

import sys
from collections.abc import Sequence
from typing import ClassVar

from textual.app import App
from textual.binding import Binding, BindingType
from textual.filter import LineFilter
from textual.screen import Screen

from tracetui.diff.comparison import Comparison

from .bandwidth import Terse
from .charset import AsciiOnly
from .navigator import Navigator


class TraceApp(App[None]):
    TITLE = "tracetui"
    CSS_PATH = "app.tcss"
    ENABLE_COMMAND_PALETTE = False
    ALLOW_SELECT = False
    BINDINGS: ClassVar[list[BindingType]] = [Binding("ctrl+c", "quit", priority=True)]

    def __init__(self, comparison: Comparison, *, ascii_only: bool = False) -> None:
        super().__init__(ansi_color=True)
        self.theme = "ansi-dark"
        self.animation_level = "none"
        self.crash: BaseException | None = None
        self._comparison = comparison
        self._extra_filters = [Terse(), AsciiOnly()] if ascii_only else [Terse()]

    def get_default_screen(self) -> Screen[None]:
        return Navigator(self._comparison)

    def get_line_filters(self) -> Sequence[LineFilter]:
        return [*super().get_line_filters(), *self._extra_filters]

    def bell(self) -> None:
        """Textual has no public hook for a crash, but it rings while it handles the exception."""
        self.crash = self.crash or sys.exc_info()[1]
