"""Ask for a file name, and write the summary there."""

import os
from functools import partial
from pathlib import Path
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.screen import ModalScreen
from textual.widgets import Input

from tracetui import export
from tracetui.diff.result import Summary
from tracetui.export.lines import Span, Tone, wrap

from .chrome import hints, rule
from .views import Caption

_FORMATS = "The suffix chooses the format: .md, .txt or .json."


class ExportPrompt(ModalScreen[Path]):
    """Dismissed with the file that it wrote, or with None."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "dismiss"),
        Binding("y", "overwrite(True)"),
        Binding("n", "overwrite(False)"),
    ]

    def __init__(self, summary: Summary) -> None:
        super().__init__()
        self._summary = summary
        self._input = Input("tracetui-summary.md", compact=True)
        self._input.cursor_blink = False
        self._message = Caption(id="export-message")
        self._footer = Caption(id="footer")

    def compose(self) -> ComposeResult:
        title = [Span("Export the summary to", Tone.STRONG)]
        with Vertical():
            yield Caption(partial(rule, title, "", focused=True), id="export-rule")
            yield self._input
            yield self._message
            yield self._footer

    def on_mount(self) -> None:
        self._ask(_FORMATS, Tone.MUTED)

    def on_input_submitted(self) -> None:
        self._write(force=False)

    def action_overwrite(self, agreed: bool) -> None:
        if not self._input.disabled:
            return
        if agreed:
            self._write(force=True)
        else:
            self._ask(_FORMATS, Tone.MUTED)

    def _write(self, *, force: bool) -> None:
        name = self._input.value.strip()
        path = Path(os.path.expanduser(name))
        try:
            format = export.format_for(name)
        except export.ExportError:
            self._ask("End the name in .md, .txt or .json.")
            return
        # A stream would draw over the screen, and a pipe with no reader would freeze it.
        if name == "-" or (os.path.exists(path) and not os.path.isfile(path)):
            self._ask("That is not a file. Type a file's name.")
            return
        try:
            export.write(self._summary, path, format, force=force)
        except export.FileInTheWayError:
            self._input.disabled = True
            self._say("That file exists. Overwrite it?", Tone.WARNING)
            self._footer.show(partial(hints, [("y", "overwrite"), ("n", "choose another name")]))
        except export.ExportError as error:
            self._ask(str(error))
        else:
            self.dismiss(path.absolute())

    def _ask(self, message: str, tone: Tone = Tone.BAD) -> None:
        self._input.disabled = False
        self._input.focus()
        self._say(message, tone)
        self._footer.show(partial(hints, [("Enter", "write"), ("Esc", "cancel")]))

    def _say(self, message: str, tone: Tone) -> None:
        self._message.show(lambda width: wrap(message, width, tone))
