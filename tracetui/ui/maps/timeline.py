"""The timeline: every step's status, under plots of both losses and of the gap between them."""

from dataclasses import dataclass
from typing import ClassVar

from textual import events
from textual.binding import Binding, BindingType
from textual.message import Message

from tracetui.report.comparison import Comparison
from tracetui.report.lines import Line, Span, Tone, plain
from tracetui.report.views import captions
from tracetui.report.views.losses import Losses, LossLag
from tracetui.report.views.timeline import StepStatuses

from ..background.tasks import UiTask
from ..widgets.page import TitledScreen
from .canvas import CanvasLine, Check, StepCanvas
from .grid import StepAndRank
from .plots import GUTTER, gap_plot, loss_plot
from .strips import axis, legend, middle, scale_words, status_strip, status_words
from .viewport import Viewport

# The height from which each part is drawn.
_AXIS, _CAPTION, _PLOTS, _TWO_CAPTIONS, _LEGEND = 2, 3, 4, 10, 16
TIMELINE_HINTS = (("←→", "step"), ("+ -", "zoom"), ("0", "all"), ("Enter", "go there"))


@dataclass
class StepChosen(Message):
    step: int
    rank: int


@dataclass(eq=False)
class _TimelineData:
    rank: int
    steps: StepStatuses
    losses: Losses
    is_pair: bool
    lag: LossLag | None = None  # found in the background


class TimelineChart(StepCanvas):
    """One rank's timeline. It draws as many of its parts as its height allows."""

    DEFAULT_CSS = "TimelineChart { height: 1; }"

    def __init__(self, comparison: Comparison, rank: int, *, id: str | None = None) -> None:
        super().__init__(Viewport(), id=id)
        self._to_show = comparison, rank
        self._data: _TimelineData | None = None
        self._lag_asked: _TimelineData | None = None
        self._asked: tuple[_TimelineData, list[int]] | None = None
        self._plotted: tuple[object, list[Line]] = None, []
        if first := comparison.summary.first:
            self.view.go(first.step)

    def show(self, comparison: Comparison, rank: int) -> None:
        """Show another comparison or rank. The zoom and cursor stay, and the picture until then."""
        self._to_show = comparison, rank

        def load(check: Check) -> _TimelineData:
            steps = StepStatuses(comparison.stretches(rank))
            is_pair = len(comparison.summary.runs) > 1
            return _TimelineData(rank, steps, Losses(comparison, rank), is_pair)

        def loaded(data: _TimelineData) -> None:
            self._data = data

        if self.is_attached:
            self.decode(UiTask.LOAD, load, loaded)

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
        if (cell := self.clicked_cell(event)) and self.point_at(cell[0]):
            self.redraw()
            self.action_choose()

    def action_choose(self) -> None:
        if self._data and self._data.steps.status(self.view.cursor):
            self.post_message(StepChosen(self.view.cursor, self._data.rank))

    def step_for(self, column: range) -> int:
        return self._data.steps.column(column).step if self._data else column.start

    def draw(self) -> list[CanvasLine]:
        data, (width, height) = self._data, self.size
        if data is None or not data.steps.span:
            empty = Span("none" if data else "", Tone.MUTED)
            return [CanvasLine([Span("steps ", Tone.LABEL), empty])]
        digits = len(str(data.steps.span.stop - 1))
        left = GUTTER if height >= _PLOTS else len("steps ") + (digits + 1) * (height < _AXIS)
        right = (digits + 1) * (height < _AXIS)
        room = range(left, max(left + 1, width - right))
        cells = self.place_columns(data.steps.span, room, 1, width)
        columns = [data.steps.column(each) for each in self.view.columns]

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

        lines += map(CanvasLine, self._captions(data))
        rows = height - len(lines)
        sampled = [each.step for each in columns] if rows else []
        is_reading = self._read_losses(data, sampled)
        # The old plots stay for the moment that reading takes, so that they do not flicker.
        if not is_reading or len(self._plotted[1]) != rows:
            self._plot(data, sampled, cells, rows)
        return [*map(CanvasLine, self._plotted[1]), *lines]

    def _read_losses(self, data: _TimelineData, sampled: list[int]) -> bool:
        """Start reading the losses in view that are not known yet. True if there are any."""

        def find_lag(check: Check) -> None:
            data.lag = data.losses.lag(check)

        def read(check: Check) -> None:
            for step in steps:
                check()
                data.losses.at(step)

        steps = [self.view.cursor, *sampled]
        is_new = self._asked != (data, steps) and not all(map(data.losses.known, steps))
        if is_new:
            self._asked = data, steps
            self.decode(UiTask.COLUMNS, read)
        if self._lag_asked is not data:
            self._lag_asked = data
            self.decode(UiTask.LOSS_LAG, find_lag)
        return is_new

    def _plot(self, data: _TimelineData, sampled: list[int], cells: list[range], rows: int) -> None:
        losses = [data.losses.known(step) for step in sampled]
        if self._plotted[0] != (key := (losses, cells, rows)):
            gap = max(1, rows // 3) if data.is_pair and rows else 0
            lines = loss_plot(losses, cells, rows - gap) if rows > gap else []
            self._plotted = key, lines + (gap_plot(losses, cells, gap) if gap else [])

    def _captions(self, data: _TimelineData) -> list[Line]:
        width, height = self.size
        step = self.view.cursor
        step_line = [Span(f"step {step} ", Tone.STRONG), status_words(data.steps.status(step))]
        step_line += captions.loss_caption(data.losses.known(step), data.is_pair)
        sentence = [Span(data.lag.sentence)] if data.lag else []
        scale = scale_words(self.view)
        if height >= _LEGEND:
            sampled = f"{scale}: the gravest status, and that step's loss" if scale else ""
            return [step_line, sentence, legend(data.steps.statuses), [Span(sampled, Tone.MUTED)]]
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
