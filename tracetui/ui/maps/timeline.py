"""The timeline: every step's status, under plots of both losses and of the gap between them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, TypeGuard

from textual import events
from textual.binding import Binding, BindingType
from textual.message import Message

from tracetui.report.comparison import Comparison
from tracetui.report.lines import Line, Span, Tone, plain
from tracetui.report.views import captions
from tracetui.report.views.losses import Losses, LossLag, StepLoss
from tracetui.report.views.timeline import StepStatuses

from ..background.tasks import UiTask
from ..pages import TitledScreen
from ..widgets.plots import BRAILLE, Spot, line_dots
from .canvas import CanvasLine, StepAndRank, StepCanvas
from .columns import axis, legend, middle, status_strip, status_words

# The height from which each part is drawn.
_AXIS, _CAPTION, _PLOTS, _TWO_CAPTIONS, _LEGEND = 2, 3, 4, 10, 16
TIMELINE_HINTS = (("←→", "step"), ("+ -", "zoom"), ("0", "all"), ("Enter", "go there"))
GUTTER = 13
_BARS = " ▁▂▃▄▅▆▇█"
_SIDES = {"A": Tone.LABEL, "B": Tone.WARNING}
_NOT_FINITE = Span("!", Tone.BAD)
_TALLEST_BARS = 3  # a taller plot is a line, which costs far fewer bytes


@dataclass
class StepChosen(Message):
    step: int
    rank: int


class TimelineChart(StepCanvas):
    """One rank's timeline. It draws as many of its parts as its height allows."""

    DEFAULT_CSS = "TimelineChart { height: 1; }"

    def __init__(self, comparison: Comparison, rank: int, *, id: str | None = None) -> None:
        super().__init__(comparison, rank, id=id)
        self._to_show = comparison, rank
        self._losses: Losses | None = None  # until the first comparison is loaded
        self._lag: LossLag | None = None
        self._lag_asked: Losses | None = None
        self._is_pair = len(comparison.summary.runs) > 1
        self._plotted: tuple[object, list[Line]] = None, []

    def show(self, comparison: Comparison, rank: int) -> None:
        """Show another comparison or rank. The zoom and cursor stay, and the picture until then."""

        def loaded(steps: StepStatuses) -> None:
            self.steps, self.rank = steps, rank
            self._losses, self._lag = Losses(comparison, rank), None

        self._to_show = comparison, rank
        if self.is_attached:
            self.decode(UiTask.LOAD, lambda _: StepStatuses(comparison.stretches(rank)), loaded)

    def mark(self, step: int) -> None:
        self.view.go(step)
        self.redraw()

    def on_mount(self) -> None:
        self.show(*self._to_show)

    def on_focus(self) -> None:
        self.redraw()

    def on_blur(self) -> None:
        self.call_later(self.redraw)

    def on_click(self, event: events.Click) -> None:
        if not self.dragged and (cell := event.get_content_offset(self)) and self.point_at(cell.x):
            self.redraw()
            self.action_choose()

    def action_choose(self) -> None:
        if self.steps.status(self.view.cursor):
            self.post_message(StepChosen(self.view.cursor, self.rank))

    def draw(self) -> list[CanvasLine]:
        losses, (width, height) = self._losses, self.size
        if losses is None or not self.steps.span:
            empty = Span("none" if losses else "", Tone.MUTED)
            return [CanvasLine([Span("steps ", Tone.LABEL), empty])]
        digits = len(str(self.steps.span.stop - 1))
        left = GUTTER if height >= _PLOTS else len("steps ") + (digits + 1) * (height < _AXIS)
        right = (digits + 1) * (height < _AXIS)
        room = range(left, max(left + 1, width - right))
        cells = self.place_columns(self.steps.span, room, 1, width)
        columns = [self.steps.column(each) for each in self.view.columns]

        lead, tail = [Span("steps".ljust(left), Tone.LABEL)], []
        if height < _AXIS:
            shown = self.view.steps
            lead = [Span("steps ", Tone.LABEL), Span(f"{shown.start:>{digits}} ", Tone.MUTED)]
            tail = [Span(f" {shown.stop - 1}", Tone.MUTED)]
        strip = status_strip([each.status for each in columns], cells, "─")
        at = middle(cells[self.view.column])
        lines = [CanvasLine([*lead, *strip, *tail], range(at, at + 1))]
        if height >= _AXIS:
            is_sampled = height >= _PLOTS and self.view.stride > 1
            title = f"1 in {self.view.stride:,}" if is_sampled else ""
            lines.append(CanvasLine(axis(self.view, cells, width, title, "▲")))
        if height < _CAPTION:
            return lines

        lines += map(CanvasLine, self._captions(losses))
        rows = height - len(lines)
        sampled = [each.step for each in columns] if rows else []
        is_reading = self.read_steps(losses, [self.view.cursor, *sampled])
        if self._lag_asked is not losses:
            self._lag_asked = losses
            self.decode(UiTask.LOSS_LAG, losses.lag, partial(self._show_lag, losses))
        # The old plots stay for the moment that reading takes, so that they do not flicker.
        if not is_reading or len(self._plotted[1]) != rows:
            self._plot(list(map(losses.known, sampled)), cells, rows)
        return [*map(CanvasLine, self._plotted[1]), *lines]

    def _show_lag(self, losses: Losses, lag: LossLag | None) -> None:
        if losses is self._losses:
            self._lag = lag

    def _plot(self, losses: list[StepLoss | None], cells: list[range], rows: int) -> None:
        if self._plotted[0] != (key := (losses, cells, rows)):
            gap = max(1, rows // 3) if self._is_pair and rows else 0
            lines = loss_plot(losses, cells, rows - gap) if rows > gap else []
            self._plotted = key, lines + (gap_plot(losses, cells, gap) if gap else [])

    def _captions(self, losses: Losses) -> list[Line]:
        width, height = self.size
        step = self.view.cursor
        step_line = [Span(f"step {step} ", Tone.STRONG), status_words(self.steps.status(step))]
        step_line += captions.loss_caption(losses.known(step), self._is_pair)
        sentence = [Span(self._lag.sentence)] if self._lag else []
        scale = self.view.scale
        if height >= _LEGEND:
            sampled = f"{scale}: the gravest status, and that step's loss" if scale else ""
            return [step_line, sentence, legend(self.steps.statuses), [Span(sampled, Tone.MUTED)]]
        if height >= _TWO_CAPTIONS:
            return [_beside(step_line, [Span(scale, Tone.MUTED)], width), sentence]
        if self.has_focus or not sentence:
            return [_beside(step_line, sentence or [Span(scale, Tone.MUTED)], width)]
        return [_beside(sentence, step_line, width)]


def _beside(left: Line, right: Line, width: int) -> Line:
    """Two texts at the ends of one line. `right` is left out if there is no room for it."""
    gap = width - len(plain(left)) - len(plain(right))
    return [*left, Span(" " * gap), *right] if gap >= 2 else left


class TimelinePage(TitledScreen[StepAndRank | None]):
    """The timeline on the whole screen. It is dismissed with the step and rank chosen, if any."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,q,t,3", "dismiss")]

    def __init__(self, comparison: Comparison, rank: int, step: int) -> None:
        timeline = TimelineChart(comparison, rank, id="whole-timeline")
        timeline.view.go(step)
        hint = f"rank {rank}" if comparison.ranks[1:] else ""
        super().__init__("Timeline", timeline, [*TIMELINE_HINTS, ("Esc", "back")], hint)

    def on_step_chosen(self, chosen: StepChosen) -> None:
        self.dismiss((chosen.step, chosen.rank))


def loss_plot(losses: Sequence[StepLoss | None], cells: Sequence[range], height: int) -> list[Line]:
    """Both losses in braille dots. Once apart, each has its own colour and ends in its letter."""
    series = [[each and each.a for each in losses], [each and each.b for each in losses]]
    finite = [value for side in series for value in side if _is_finite(value)]
    low, high = min(finite, default=0), max(finite, default=0)
    a, b = (_line_dots(side, cells, low, high, height) for side in series)
    spans = {}
    for place in {*a, *b}:
        tone = Tone.PLAIN if not b or (place in a and place in b) else _SIDES["AB"[place in b]]
        spans[place] = Span(chr(BRAILLE | a.get(place, 0) | b.get(place, 0)), tone)
    for name, own, other in (("A", a, b), ("B", b, a)):
        if other and (apart := own.keys() - other.keys()):
            spans[max(apart, key=lambda place: place[::-1])] = Span(name, _SIDES[name])
    for side in series:
        for value, room in zip(side, cells, strict=True):
            if value is not None and not math.isfinite(value):
                spans[0, middle(room)] = _NOT_FINITE
    ends = (_number(high), _number(low)) if finite else ("", "")
    return _framed("loss", ends, spans, cells, height)


def gap_plot(losses: Sequence[StepLoss | None], cells: Sequence[range], height: int) -> list[Line]:
    """The gap between the losses, on a log scale."""
    gaps = [each.gap if each else None for each in losses]
    powers = [math.log10(gap) if gap else None for gap in gaps]
    finite = list(filter(_is_finite, powers))
    low, high = math.floor(min(finite, default=0)), math.floor(max(finite, default=0)) + 1
    spans = {}
    if height > _TALLEST_BARS:
        dots = _line_dots(powers, cells, low, high, height)
        spans = {place: Span(chr(BRAILLE | bits), Tone.WARNING) for place, bits in dots.items()}
    for gap, power, room in zip(gaps, powers, cells, strict=True):
        if gap == 0:
            xs = [middle(room)] if room[2:] else room
            spans |= {(height - 1, x): Span("·", Tone.MUTED) for x in xs}
        elif gap == math.inf:
            spans[0, middle(room)] = _NOT_FINITE
        elif power is not None and height <= _TALLEST_BARS:
            eighths = max(1, round((power - low) / (high - low) * 8 * height))
            for row in range(-(-eighths // 8)):
                bar = Span(_BARS[min(8, eighths - 8 * row)], Tone.WARNING)
                spans |= {(height - 1 - row, x): bar for x in (room[:-1] if room[2:] else room)}
    ends = (f"1e{high}", f"1e{low}") if finite else ("0" if 0 in gaps else "", "")
    return _framed("gap", ends, spans, cells, height)


def _is_finite(value: float | None) -> TypeGuard[float]:
    return value is not None and math.isfinite(value)


def _number(value: float) -> str:
    spellings = (f"{value:.{digits}g}" for digits in (4, 3, 2, 1))
    return next(text for text in spellings if len(text) <= GUTTER - 6)


def _line_dots(
    values: Sequence[float | None], cells: Sequence[range], low: float, high: float, height: int
) -> dict[Spot, int]:
    def level(value: float) -> float:
        share = (high / 2 - value / 2) / (high / 2 - low / 2) if high / 2 > low / 2 else 0.5
        return share * (4 * height - 1)

    points = [
        (2 * middle(room), level(value)) if _is_finite(value) else None
        for value, room in zip(values, cells, strict=True)
    ]
    return line_dots(points)


def _framed(
    title: str,
    ends: tuple[str, str],
    spans: dict[Spot, Span],
    cells: Sequence[range],
    height: int,
) -> list[Line]:
    labels = {height - 1: ends[1], 0: ends[0]}
    blank = Span(" ")
    return [
        [
            Span(f"{'' if row else title:4}", Tone.LABEL),
            Span(f"{labels.get(row, ''):>{GUTTER - 5}}│", Tone.MUTED),
            *(spans.get((row, x), blank) for x in range(GUTTER, cells[-1].stop)),
        ]
        for row in range(height)
    ]
