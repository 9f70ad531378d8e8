"""The bottom line: a prompt, or else the work under way, the answer to a key, or the main keys."""

from collections.abc import Sequence
from typing import ClassVar

from rich.cells import cell_len
from textual import events
from textual.strip import Strip

from tracetui.report.lines import Line, Span, Tone, fill, plain, wrap

from .chrome import hints, progress_line
from .fitting import clip, shorten
from .jobs import Progress
from .prompt import Prompt
from .widgets import TONE_CLASSES, Caption, light


class Footer(Caption):
    COMPONENT_CLASSES: ClassVar[set[str]] = TONE_CLASSES | {"footer--caret"}

    def __init__(self) -> None:
        super().__init__(self._lines_for, id="footer")
        self.prompt: Prompt | None = None
        self._keys: Sequence[tuple[str, str]] = ()
        self._message: list[Line] = []
        self._progress: Progress | None = None
        self._caret = 0

    def offer(self, keys: Sequence[tuple[str, str]]) -> None:
        self._keys = keys
        self._redraw()

    def say(self, text: str = "", tone: Tone = Tone.WARNING, whole: str = "") -> None:
        """Until the next key. `whole` follows unbroken, so that it can be copied."""
        self._message = [[Span(word, tone)] for word in text.split()] + [[Span(whole)]] * bool(
            whole
        )
        self._redraw()

    def show_progress(self, progress: Progress | None) -> None:
        self._progress = progress
        self._redraw()

    def ask(self, prompt: Prompt | None) -> None:
        self.prompt = prompt
        self._redraw()

    def take(self, event: events.Key | events.Paste) -> bool:
        """Whether a prompt took it."""
        if (prompt := self.prompt) is None:
            self.say()
            return False
        if isinstance(event, events.Paste):
            prompt.insert(" ".join(event.text.strip().splitlines()))
        elif event.key in ("escape", "ctrl+c") or event.key in prompt.shortcuts:
            self.prompt = None
            prompt.shortcuts.get(event.key, lambda: None)()
        elif event.key == "enter" and prompt.accept:
            self.prompt = None
            prompt.accept(prompt.text)
        else:
            prompt.edit(event.key, event.character)
        self._redraw()
        self.refresh()  # the caret may be all that moved
        return True

    def render_line(self, y: int) -> Strip:
        strip = super().render_line(y)
        if self.prompt and self.prompt.accept and y == self.size.height - 1:
            style = self.get_component_rich_style("footer--caret", partial=True)
            return light(strip, self._caret, 1, style)
        return strip

    def _redraw(self) -> None:
        self.show(self._lines_for)

    def _lines_for(self, width: int) -> list[Line]:
        if self.prompt:
            remark = self.prompt.remark
            return [*wrap(remark.text, width, remark.tone), self._typed(self.prompt, width)]
        if self._progress:
            return [progress_line(self._progress, [("Esc", "cancel")], width)]
        return fill(self._message, width) or hints(self._keys, width)

    def _typed(self, prompt: Prompt, width: int) -> Line:
        room = width - cell_len(prompt.label) - 1
        head = shorten(prompt.text[: prompt.caret], room)
        text = head + clip(prompt.text[prompt.caret :], room + 1 - cell_len(head))
        self._caret = cell_len(prompt.label + head)
        line = [Span(prompt.label, Tone.LABEL), Span(text)]
        keys = hints(prompt.keys, width - cell_len(plain(line)) - 3)[0]
        gap = width - cell_len(plain(line + keys))
        return [*line, Span(" " * gap), *keys] if gap > 1 else line
