"""Glyphs, and lines fitted to a width: cut and broken text, titles, key hints and progress."""

import re
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from rich.cells import cell_len, chop_cells, set_cell_size

from tracetui.comparison.result import Status
from tracetui.report.export import wording
from tracetui.report.lines import Line, Span, Tone, plain
from tracetui.report.views.checkpoints import CheckpointOutcome

from ..background.threads import WorkProgress


class StatusStyle(NamedTuple):
    glyph: str
    tone: Tone
    word: str

    @property
    def mark(self) -> Span:
        return Span(self.glyph, self.tone)

    @property
    def legend(self) -> Span:
        return Span(f"{self.glyph} {self.word}", self.tone)


_TONES = {
    **dict.fromkeys([Status.ORIGIN, Status.FIRST_SEEN], Tone.BAD),
    Status.EQUAL: Tone.GOOD,
    Status.WITHIN: Tone.GOOD,
    **dict.fromkeys([Status.RECORDED, Status.MEASURED, Status.UNCHECKED], Tone.MUTED),
    **dict.fromkeys([Status.BEYOND, Status.NEAR], Tone.WARNING),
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
    CheckpointOutcome.FAILED: Span("≠", Tone.BAD),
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
    **str.maketrans("✓○◐△░▒▓", "+o%^:+%"),
    **str.maketrans("▲▁▂▃▄▅▆▇█", "^_.,:;+%#"),
    **{code: "'" if code & 0x09 else "-" if code & 0x36 else "." for code in _BRAILLE},
}


_BAR_CELLS = 20
KeyHints = Sequence[tuple[str, str]]  # keys, and what they do


def break_lines(lines: Sequence[Line], width: int) -> list[Line]:
    """Continue on the next line whatever is too wide: a long path is shown, not cut."""
    folded: list[Line] = []
    for line in lines:
        if cell_len(whole := plain(line)) <= width:
            folded.append(line)
            continue
        margin = len(whole) - len(whole.lstrip())
        indent = Span(" " * min(margin and margin + 2, width // 3))
        folded.append([])
        for text, tone in line:
            while (room := width - cell_len(plain(folded[-1]))) < cell_len(text):
                is_fresh = not plain(folded[-1]).strip() and room > width // 2
                head = chop_cells(text, max(room, 1))[0] if room > 1 or is_fresh else ""
                if (space := head.rfind(" ") + 1) > len(head) // 2:
                    head = head[:space]
                folded[-1].append(Span(head, tone))
                folded.append([indent])
                text = text[len(head) :]
            folded[-1].append(Span(text, tone))
    return folded


def bytes_to_send(line: Line) -> int:
    """About how many bytes it takes to send: the text, a move to it, and its changes of tone."""
    tones = groupby(span.tone for span in line if span.text.strip())
    return len(re.sub(" {4,}", "    ", plain(line)).encode()) + 7 * (1 + sum(1 for _ in tones))


def shorten(text: str, width: int) -> str:
    """Keep the end, which says most in a path or a dotted name."""
    if cell_len(text) <= width:
        return text
    while text and cell_len(text) >= width:
        text = text[max(1, len(text) - width) :]
    return ELLIPSIS + text if width > 0 else ""


def clip(text: str, width: int) -> str:
    """Keep the start, which says most in a kernel's name."""
    if cell_len(text) <= width:
        return text
    return set_cell_size(text, width - 1) + ELLIPSIS if width > 0 else ""


def elide(text: str, width: int) -> str:
    """Keep both ends: a kernel's row starts with its name and ends with its launch shape."""
    if cell_len(text) <= width:
        return text
    end = shorten(text, width * 4 // 9)
    return set_cell_size(text, max(0, width - cell_len(end))) + end


def rule(title: Line, hint: str, width: int, *, focused: bool) -> list[Line]:
    """A title over a panel. The focused panel gets the heavy line."""
    bar, tone = ("━", Tone.LABEL) if focused else ("─", Tone.MUTED)
    hint = f" {hint} " if hint else ""
    gap = max(0, width - cell_len(plain(title)) - len(hint) - 4)
    line = [Span(f"{bar} ", tone), *title, Span(f" {bar * gap}", tone)]
    line += [Span(hint, Tone.MUTED), Span(bar, tone)]
    return [line if cell_len(plain(line)) <= width else [Span(bar * width, tone)]]


def hints(pairs: KeyHints, width: int) -> list[Line]:
    """Keys and what they do. The last two always stay; others go, from the right, to fit."""
    pairs = list(pairs)
    while True:
        line: Line = []
        for key, action in pairs:
            line += [Span("  " * bool(line) + key, Tone.LABEL), Span(f" {action}")]
        if len(pairs) <= 2 or len(plain(line)) <= width:
            return [line]
        del pairs[-3]


def progress_line(progress: WorkProgress, keys: KeyHints, width: int) -> Line:
    end = [Span("  "), *hints(keys, width)[0]]
    if progress.total:
        share = min(progress.done / progress.total, 1)
        full = int(share * _BAR_CELLS)
        bar = [Span("━" * full, Tone.LABEL), Span("─" * (_BAR_CELLS - full), Tone.MUTED)]
        end = [Span("  "), *bar, Span(f" {share:4.0%}"), *end]
    return [Span(clip(progress.work, width - cell_len(plain(end)))), *end]
