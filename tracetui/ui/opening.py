"""The screen that shows while the traces are read, compared or waited for."""

from functools import partial
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import Screen

from tracetui.report.lines import Span, Tone

from .chrome import hints, progress_line, rule
from .jobs import Progress
from .widgets import Caption


class Opening(Screen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,q", "app.quit", "cancel")]

    def __init__(self) -> None:
        super().__init__()
        self._progress = Caption(id="progress")

    def compose(self) -> ComposeResult:
        title = [Span("tracetui", Tone.STRONG)]
        yield Caption(partial(rule, title, "", focused=True), id="page-rule")
        yield self._progress
        yield Caption(partial(hints, [("Esc", "cancel")]), id="footer")

    def show(self, progress: Progress) -> None:
        self._progress.show(lambda width: [progress_line(progress, [], min(width, 100))])
