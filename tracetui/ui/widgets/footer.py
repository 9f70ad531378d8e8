"""The bottom line: a prompt, or else the work under way, the answer to a key, or the main keys."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar

from rich.cells import cell_len
from textual import events
from textual.strip import Strip

from tracetui.report.lines import Line, Span, Tone, fill, plain, wrap
from tracetui.trace.text import clean

from ..background.threads import WorkProgress
from .lines import KeyHints, clip, hints, progress_line, shorten
from .text import Caption, highlight


@dataclass
class Prompt:
    """A line being typed in the footer.

    Not Textual's Input: that takes keys only once it has the focus, so over a slow link, where
    `/name` arrives in one packet, the name would be run as commands.
    """

    label: str
    accept: Callable[[str], None] | None  # None for a question that only the shortcuts answer
    keys: KeyHints = ()
    remark: Span = field(default_factory=lambda: Span(""))
    text: str = ""  # a suggestion, which the first character typed replaces
    shortcuts: Mapping[str, Callable[[], None]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.caret = len(self.text)
        self.is_suggestion = True

    def edit(self, key: str, character: str | None) -> None:
        head, tail = self.text[: self.caret], self.text[self.caret :]
        edits = {
            "backspace": (head[:-1], tail),
            "delete": (head, tail[1:]),
            "left": (head[:-1], head[-1:] + tail),
            "right": (head + tail[:1], tail[1:]),
            "home": ("", self.text),
            "ctrl+a": ("", self.text),
            "end": (self.text, ""),
            "ctrl+e": (self.text, ""),
            "ctrl+u": ("", tail),
            "ctrl+k": (head, ""),
            "ctrl+w": (re.sub(r"\w*\W*$", "", head), tail),
        }
        if key in edits:
            self._set(*edits[key])
        elif character and character.isprintable():
            self.insert(character)

    def insert(self, text: str) -> None:
        kept = "" if self.is_suggestion else self.text
        self._set(kept[: self.caret] + clean(text), kept[self.caret :])

    def _set(self, head: str, tail: str) -> None:
        if self.accept:
            self.text, self.caret, self.is_suggestion = head + tail, len(head), False


class Footer(Caption):
    COMPONENT_CLASSES: ClassVar[set[str]] = {"footer--caret"}

    def __init__(self) -> None:
        super().__init__(self._lines_for, id="footer")
        self.prompt: Prompt | None = None
        self._keys: KeyHints = ()
        self._message: list[Line] = []
        self._progress: WorkProgress | None = None
        self._caret = 0

    def show_keys(self, keys: KeyHints) -> None:
        self._keys = keys
        self.redraw()

    def say(self, text: str = "", tone: Tone = Tone.WARNING, whole: str = "") -> None:
        """Show a message until the next key. `whole` follows unbroken, so it can be copied."""
        self._message = [[Span(word, tone)] for word in text.split()]
        self._message += [[Span(whole)]] if whole else []
        self.redraw()

    def show_progress(self, progress: WorkProgress | None) -> None:
        self._progress = progress
        self.redraw()

    def ask(self, prompt: Prompt | None) -> None:
        self.prompt = prompt
        self.redraw()

    def take(self, event: events.Key | events.Paste) -> bool:
        """Give a key to the prompt, or else clear the message. True if there was a prompt."""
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
        self.redraw()
        self.refresh()  # the caret may be all that moved
        return True

    def render_line(self, y: int) -> Strip:
        strip = super().render_line(y)
        if self.prompt and self.prompt.accept and y == self.size.height - 1:
            style = self.get_component_rich_style("footer--caret", partial=True)
            return highlight(strip, self._caret, 1, style)
        return strip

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
