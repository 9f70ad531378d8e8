"""The single lines that the pictures share: statuses, step numbers and a legend."""

from collections.abc import Iterable, Sequence
from itertools import count

from tracetui.comparison.result import Status
from tracetui.report.lines import Line, Span, Tone

from ..widgets.glyphs import STATUS_STYLES
from .viewport import Viewport

_SPACED = 3  # columns this wide show one glyph, and narrower ones repeat it


def middle(cells: range) -> int:
    return cells.start + (len(cells) - 1) // 2


def status_strip(statuses: Sequence[Status | None], cells: Sequence[range], fill: str) -> Line:
    is_spaced = min(map(len, cells), default=0) >= _SPACED
    line = []
    for status, room in zip(statuses, cells, strict=True):
        glyph, tone = STATUS_STYLES[status].mark if status else Span(" ")
        if is_spaced and status:
            left = middle(room) - room.start
            line.append(Span((fill * left + glyph).ljust(len(room) - 1, fill) + " ", tone))
        else:
            line.append(Span(glyph * len(room), tone))
    return line


def status_words(status: Status | None) -> Span:
    if status is None:
        return Span("not recorded", Tone.MUTED)
    style = STATUS_STYLES[status]
    return Span(style.word, style.tone) if style.glyph.isalpha() else _explained(status)


def _explained(status: Status) -> Span:
    style = STATUS_STYLES[status]
    return Span(f"{style.glyph} {style.word}", style.tone)


def legend(statuses: Iterable[Status]) -> Line:
    shown = set(statuses)
    return [
        span for each in STATUS_STYLES if each in shown for span in (_explained(each), Span("  "))
    ]


def axis(view: Viewport, cells: Sequence[range], width: int, title: str, pointer: str = "") -> Line:
    """The line of step numbers: round ones, each starting at its column, and the cursor's."""
    at, text = middle(cells[view.column]), f"{pointer}{view.cursor}"
    if at + len(text) > width:
        at, text = at - len(text) + 1, f"{view.cursor}{pointer}"
    labels = {
        0: Span(title if len(title) < at else "", Tone.MUTED),
        max(0, at): Span(text, Tone.STRONG),
    }
    steps, size = view.steps, len(str(view.steps.stop))
    cells_per_step = (cells[-1].stop - cells[0].start) / (steps.stop - steps.start)
    rounds = (first * 10**power for power in count() for first in (1, 2, 5))
    every = next(each for each in rounds if each * cells_per_step >= size + 2 + 3 * (each > 1))
    for step in range(-(-steps.start // every) * every, steps.stop, every):
        x, number = middle(cells[(step - steps.start) // view.stride]), str(step)
        if (x + len(number) < at or x > at + len(text)) and x + len(number) <= width:
            labels[x] = Span(number, Tone.MUTED)
    line, used = [], 0
    for x, label in sorted(labels.items()):
        if x >= used:
            line += [Span(" " * (x - used), Tone.MUTED), label]
            used = x + len(label.text)
    return line


def scale_words(view: Viewport) -> str:
    return f"{view.stride:,} steps a column" if view.stride > 1 else ""
