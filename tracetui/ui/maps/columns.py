"""Columns of steps: which are in view, and the lines drawn along them: statuses and numbers."""

from collections.abc import Iterable, Sequence
from itertools import count

from textual.geometry import clamp

from tracetui.comparison.result import Status
from tracetui.report.lines import Line, Span, Tone
from tracetui.report.views.timeline import split_steps, stride_for

from ..widgets.lines import STATUS_STYLES

_SPACED = 3  # columns this wide show one glyph, and narrower ones repeat it


class Viewport:
    """The steps in view. Columns start at multiples of the stride, so panning keeps the samples."""

    def __init__(self, stride: int | None = None) -> None:
        self.span = range(0)
        self.cursor = 0
        self._room = 1  # in columns
        self._zoom = stride  # None: every step is in view
        self._start = 0

    @property
    def stride(self) -> int:
        whole = stride_for(self.span, self._room)
        return min(self._zoom or whole, whole)

    @property
    def steps(self) -> range:
        return range(self._start, min(self._start + self.stride * self._room, self.span.stop))

    @property
    def columns(self) -> list[range]:
        return split_steps(self.steps, self.stride)

    @property
    def column(self) -> int:
        """The index of the cursor's column."""
        return (self.cursor - self._start) // self.stride

    @property
    def scale(self) -> str:
        return f"{self.stride:,} steps a column" if self.stride > 1 else ""

    def fit(self, span: range, room: int) -> None:
        if span and (span, max(1, room)) != (self.span, self._room):
            self.span, self._room = span, max(1, room)
            self._start_at(self._start)
            self.go(self.cursor)

    def go(self, step: int) -> None:
        self.cursor = clamp(step, self.span.start, self.span.stop - 1) if self.span else step
        if self.span and self.cursor not in self.steps:
            self._start_at(self.cursor - self._room // 2 * self.stride)

    def start_near(self, step: int, before: int) -> None:
        """Set where to open, once the span and the room are known."""
        self.cursor, self._start = step, step - before

    def pan(self, columns: int) -> None:
        self._start_at(self._start + columns * self.stride)
        if self.span:
            self.cursor = clamp(self.cursor, self.steps.start, self.steps.stop - 1)

    def zoom(self, direction: int) -> None:
        """Zoom in for 1, out for -1 and all the way out for 0. The cursor keeps its column."""
        column = self.column * self._room // max(1, len(self.columns))
        if direction > 0:
            self._zoom = 1 << max(0, (self.stride - 1).bit_length() - 1)
        else:
            self._zoom = 1 << self.stride.bit_length()
            if not direction or self._zoom >= stride_for(self.span, self._room):
                self._zoom = None
        self._start_at(self.cursor - column * self.stride)

    def _start_at(self, step: int) -> None:
        last = max(0, stride_for(self.span, self.stride) - self._room)
        column = clamp((step - self.span.start) // self.stride, 0, last)
        self._start = self.span.start + column * self.stride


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
    return Span(style.word, style.tone) if style.glyph.isalpha() else style.legend


def legend(statuses: Iterable[Status]) -> Line:
    shown = set(statuses)
    styles = (style for status, style in STATUS_STYLES.items() if status in shown)
    return [span for style in styles for span in (style.legend, Span("  "))]


def axis(view: Viewport, cells: Sequence[range], width: int, title: str, pointer: str = "") -> Line:
    """The line of step numbers: round ones, each starting at its column, and the cursor's."""
    at, text = middle(cells[view.column]), f"{pointer}{view.cursor}"
    if at + len(text) > width:
        at, text = at - len(text) + 1, f"{view.cursor}{pointer}"
    labels = {0: Span(title if len(title) < at else "", Tone.MUTED)}
    labels[max(0, at)] = Span(text, Tone.STRONG)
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
