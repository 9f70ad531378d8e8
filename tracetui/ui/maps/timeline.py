"""The timeline: every step's status, under plots of both losses and of the gap between them."""

from dataclasses import dataclass

from textual import events
from textual.message import Message

from tracetui.report.comparison import Comparison
from tracetui.report.lines import Line, Span, Tone, plain
from tracetui.report.views.losses import Losses, LossLag, StepLoss
from tracetui.report.views.timeline import StepStatuses

from .canvas import Check, Drawn, StepCanvas
from .plots import GUTTER, gap_plot, loss_plot
from .strips import axis, legend, middle, scale_words, status_strip, status_words
from .viewport import Viewport

# The height from which each part is drawn.
_AXIS, _CAPTION, _PLOTS, _TWO_CAPTIONS, _LEGEND = 2, 3, 4, 10, 16


class StepChosen(Message):
    def __init__(self, step: int, rank: int) -> None:
        super().__init__()
        self.step, self.rank = step, rank


@dataclass(eq=False)
class _Source:
    """Filled in by workers."""

    rank: int
    steps: StepStatuses
    losses: Losses
    is_pair: bool
    lead: LossLag | None = None


class Timeline(StepCanvas):
    DEFAULT_CSS = "Timeline { height: 1; }"

    def __init__(self, comparison: Comparison, rank: int, *, id: str | None = None) -> None:
        super().__init__(Viewport(), id=id)
        self._opening = comparison, rank
        self._source: _Source | None = None
        self._led: _Source | None = None
        self._asked: tuple[_Source, list[int]] | None = None
        self._plotted: tuple[object, list[Line]] = None, []
        if first := comparison.summary.first:
            self.view.go(first.step)

    def show(self, comparison: Comparison, rank: int) -> None:
        """The zoom and the marker stay, and so does the picture until the new one is ready."""
        self._opening = comparison, rank

        def load(check: Check) -> None:
            steps = StepStatuses(comparison.stretches(rank))
            check()
            is_pair = len(comparison.summary.runs) > 1
            self._source = _Source(rank, steps, Losses(comparison, rank), is_pair)

        if self.is_attached:
            self.decode(load, "steps")

    def mark(self, step: int) -> None:
        self.view.go(step)
        self.redraw()

    def on_mount(self) -> None:
        self.show(*self._opening)

    def on_focus(self) -> None:
        self.redraw()

    def on_blur(self) -> None:
        self.call_later(self.redraw)

    def on_click(self, event: events.Click) -> None:
        if (cell := self.clicked_cell(event)) and self.point_at(cell[0]):
            self.redraw()
            self.action_choose()

    def on_mouse_scroll_up(self, event: events.MouseScrollUp) -> None:
        self.zoom_at(event, 1)

    def on_mouse_scroll_down(self, event: events.MouseScrollDown) -> None:
        self.zoom_at(event, -1)

    def action_choose(self) -> None:
        if self._source and self._source.steps.status(self.view.cursor):
            self.post_message(StepChosen(self.view.cursor, self._source.rank))

    def stand_in(self, column: range) -> int:
        return self._source.steps.column(column).step if self._source else column.start

    def draw(self) -> list[Drawn]:
        source, (width, height) = self._source, self.size
        if source is None or not source.steps.span:
            return [Drawn([Span("steps ", Tone.LABEL), Span("none" if source else "", Tone.MUTED)])]
        digits = len(str(source.steps.span.stop - 1))
        left = GUTTER if height >= _PLOTS else len("steps ") + (digits + 1) * (height < _AXIS)
        right = (digits + 1) * (height < _AXIS)
        room = range(left, max(left + 1, width - right))
        cells = self.place_columns(source.steps.span, room, 1, width)
        columns = [source.steps.column(each) for each in self.view.columns]

        lead, tail = [Span("steps".ljust(left), Tone.LABEL)], []
        if height < _AXIS:
            shown = self.view.steps
            lead = [Span("steps ", Tone.LABEL), Span(f"{shown.start:>{digits}} ", Tone.MUTED)]
            tail = [Span(f" {shown.stop - 1}", Tone.MUTED)]
        strip = status_strip([each.status for each in columns], cells, "─")
        at = middle(cells[self.view.column])
        lines = [Drawn([*lead, *strip, *tail], range(at, at + 1))]
        if height >= _AXIS:
            is_sampled = height >= _PLOTS and self.view.stride > 1
            title = f"1 in {self.view.stride:,}" if is_sampled else ""
            lines.append(Drawn(axis(self.view, cells, width, title, "▲")))
        if height < _CAPTION:
            return lines

        lines += map(Drawn, self._captions(source))
        rows = height - len(lines)
        sampled = [each.step for each in columns] if rows else []
        has_asked = self._ask_for(source, sampled)
        # The old plots stay for the moment that reading takes, so that they do not flicker.
        if not has_asked or len(self._plotted[1]) != rows:
            self._plot(source, sampled, cells, rows)
        return [*map(Drawn, self._plotted[1]), *lines]

    def _ask_for(self, source: _Source, sampled: list[int]) -> bool:
        """Whether it started to read losses."""

        def find_lead(check: Check) -> None:
            source.lead = source.losses.lag(check)

        def read(check: Check) -> None:
            for step in steps:
                check()
                source.losses.at(step)

        steps = [self.view.cursor, *sampled]
        is_new = self._asked != (source, steps) and not all(map(source.losses.known, steps))
        if is_new:
            self._asked = source, steps
            self.decode(read, "losses")
        if self._led is not source:
            self._led = source
            self.decode(find_lead, "lead")
        return is_new

    def _plot(self, source: _Source, sampled: list[int], cells: list[range], rows: int) -> None:
        losses = [source.losses.known(step) for step in sampled]
        if self._plotted[0] != (key := (losses, cells, rows)):
            gap = max(1, rows // 3) if source.is_pair and rows else 0
            lines = loss_plot(losses, cells, rows - gap) if rows > gap else []
            self._plotted = key, lines + (gap_plot(losses, cells, gap) if gap else [])

    def _captions(self, source: _Source) -> list[Line]:
        width, height = self.size
        step = self.view.cursor
        reading = [Span(f"step {step} ", Tone.STRONG), status_words(source.steps.status(step))]
        reading += _loss_words(source.losses.known(step), source.is_pair)
        sentence = [Span(source.lead.sentence)] if source.lead else []
        scale = scale_words(self.view)
        if height >= _LEGEND:
            sampled = f"{scale}: the gravest status, and that step's loss" if scale else ""
            return [reading, sentence, legend(source.steps.statuses), [Span(sampled, Tone.MUTED)]]
        if height >= _TWO_CAPTIONS:
            return [_beside(reading, [Span(scale, Tone.MUTED)], width), sentence]
        if self.has_focus or not sentence:
            return [_beside(reading, sentence or [Span(scale, Tone.MUTED)], width)]
        return [_beside(sentence, reading, width)]


def _beside(left: Line, right: Line, width: int) -> Line:
    """`right` is left out if there is no room for it."""
    gap = width - len(plain(left)) - len(plain(right))
    return [*left, Span(" " * gap), *right] if gap >= 2 else left


def _loss_words(loss: StepLoss | None, is_pair: bool) -> Line:
    if loss is None:
        return []
    if loss.a is None and loss.b is None:
        return [Span("  no loss to show", Tone.MUTED)]
    if loss.differs is False or not is_pair:
        return [Span("  loss ", Tone.MUTED), Span(f"{loss.a:.9g}{' in both' * is_pair}")]
    line = [Span("  loss", Tone.MUTED)]
    for side, value, tone in (("A", loss.a, Tone.LABEL), ("B", loss.b, Tone.WARNING)):
        line += [] if value is None else [Span(f" {side} ", tone), Span(f"{value:.9g}")]
    if loss.gap is not None:
        line += [Span("  gap ", Tone.MUTED), Span(f"{loss.gap:.2g}")]
    return line
