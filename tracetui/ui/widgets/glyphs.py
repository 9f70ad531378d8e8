"""The glyph and colour of each status, and every glyph's ASCII replacement."""

from typing import NamedTuple

from tracetui.comparison.result import Status
from tracetui.report.export import wording
from tracetui.report.lines import Span, Tone
from tracetui.report.views.checkpoints import CheckpointOutcome


class StatusStyle(NamedTuple):
    glyph: str
    tone: Tone
    word: str

    @property
    def mark(self) -> Span:
        return Span(self.glyph, self.tone)


_TONES = {
    Status.ORIGIN: Tone.BAD,
    Status.EQUAL: Tone.GOOD,
    Status.RECORDED: Tone.MUTED,
    **dict.fromkeys([Status.DOWNSTREAM, Status.RECEIVED, Status.UNREADABLE], Tone.WARNING),
    **dict.fromkeys([Status.HEALED, Status.NOTE, Status.WAIVED], Tone.CODE),
    **dict.fromkeys([Status.ONLY_A, Status.ONLY_B], Tone.LABEL),
}
# Most severe first.
STATUS_STYLES = {
    status: StatusStyle("·" if status is Status.RECORDED else each.glyph, _TONES[status], each.word)
    for status, each in wording.MARKERS.items()
}
OUTCOME_MARKS = {
    CheckpointOutcome.PASSED: Span("✓", Tone.GOOD),
    CheckpointOutcome.FAILED: Span("✗", Tone.BAD),
    CheckpointOutcome.NOT_EXAMINED: Span("○", Tone.MUTED),
}

DIFFERS = "≠"
OPEN = "▾"
CLOSED = "▸"
PATH = " › "  # noqa: RUF001
ELLIPSIS = "…"

_BRAILLE = range(0x2801, 0x2900)
ASCII: dict[int, int | str] = {
    **str.maketrans("●≠≈·▾▸›…─━│↑↓←→", "*!~.-+>*-=|^v<>"),  # noqa: RUF001
    **str.maketrans("✓✗○░▒▓", "+xo:+%"),
    **str.maketrans("▲▁▂▃▄▅▆▇█", "^_.,:;+%#"),
    **{code: "'" if code & 0x09 else "-" if code & 0x36 else "." for code in _BRAILLE},
}
