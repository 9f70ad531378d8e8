"""The glyph and the words for each status, and every glyph's ASCII replacement."""

from typing import NamedTuple

from tracetui.comparison.result import Status
from tracetui.report.lines import Span, Tone
from tracetui.report.views.checkpoints import CheckpointOutcome


class StatusStyle(NamedTuple):
    glyph: str
    tone: Tone
    word: str
    meaning: str

    @property
    def mark(self) -> Span:
        return Span(self.glyph, self.tone)


# Most severe first.
STATUS_STYLES = {
    Status.ORIGIN: StatusStyle(
        "●", Tone.BAD, "origin", "where the bits part, or a row that holds it"
    ),
    Status.DOWNSTREAM: StatusStyle("≠", Tone.WARNING, "downstream", "differs, after the origin"),
    Status.RECEIVED: StatusStyle("←", Tone.WARNING, "received", "came in through a collective"),
    Status.HEALED: StatusStyle(
        "≈", Tone.CODE, "healed", "differs inside, and ends with equal state"
    ),
    Status.UNREADABLE: StatusStyle("?", Tone.WARNING, "unreadable", "damaged, so not compared"),
    Status.ONLY_A: StatusStyle("A", Tone.LABEL, "only in A", "B has no counterpart"),
    Status.ONLY_B: StatusStyle("B", Tone.LABEL, "only in B", "A has no counterpart"),
    Status.NOTE: StatusStyle("i", Tone.CODE, "note", "differs, and training does not depend on it"),
    Status.WAIVED: StatusStyle("w", Tone.CODE, "waived", "differs, and matches --ignore"),
    Status.EQUAL: StatusStyle("=", Tone.GOOD, "equal", "the same bits in A and B"),
    Status.RECORDED: StatusStyle(
        "·", Tone.MUTED, "recorded", "there is no other trace to compare with"
    ),
}

OUTCOME_MARKS = {
    CheckpointOutcome.PASSED: Span("✓", Tone.GOOD),
    CheckpointOutcome.FAILED: Span("✗", Tone.BAD),
    CheckpointOutcome.NOT_EXAMINED: Span("○", Tone.MUTED),
}

SHADES = ".░▒▓█"  # from no element that differs to all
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
