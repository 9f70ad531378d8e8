"""A line being typed in the footer.

Not an Input: that takes the keys only once it has the focus, so over a slow link, where `/name`
arrives in one packet, the name would be run as commands.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tracetui.report.lines import Span
from tracetui.trace.text import clean


@dataclass
class Prompt:
    label: str
    accept: Callable[[str], None] | None  # None for a question that only the shortcuts answer
    keys: Sequence[tuple[str, str]] = ()  # hints
    remark: Span = field(default_factory=lambda: Span(""))
    text: str = ""  # a suggestion, which the first character typed replaces
    shortcuts: dict[str, Callable[[], None]] = field(default_factory=dict)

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
