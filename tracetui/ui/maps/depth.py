"""The plot of distance and floor along the model's depth, on the whole screen, with a cursor."""

from bisect import bisect_right
from typing import ClassVar

from textual import events
from textual.binding import Binding, BindingType

from tracetui.comparison.equivalence.result import Measurement
from tracetui.report.lines import Line, Span, Tone, wrap
from tracetui.report.measured_tree import MeasuredSteps
from tracetui.report.views.captions import distance_words
from tracetui.report.views.depth import depth_profile, leading_step

from ..pages import TitledScreen
from ..widgets.lines import STATUS_STYLES
from ..widgets.plots import DEPTH_GUTTER, depth_cells, depth_legend, depth_plot
from ..widgets.text import Caption

_HINTS = ("←→", "tensor"), ("} {", "step"), ("Enter", "go there"), ("Esc", "back")
_OTHER_ROWS = 8  # the title, the parts, the cursor, its three lines, the legend and the keys
_TALLEST, _WIDEST = 24, 160
_FAR = 10


class DepthPage(TitledScreen[Measurement | None]):
    """It is dismissed with the measurement chosen, if any."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("left,h", "move(-1)"),
        Binding("right,l", "move(1)"),
        Binding("H,shift+left", f"move({-_FAR})"),
        Binding("L,shift+right", f"move({_FAR})"),
        Binding("{,up,k", "step(-1)"),
        Binding("},down,j", "step(1)"),
        Binding("enter", "choose"),
        Binding("escape,q,p", "dismiss"),
    ]

    def __init__(self, steps: MeasuredSteps, step: int, start: Measurement | None) -> None:
        self._steps, self._start = steps, start
        self._step = step if step in steps.by_step else leading_step(steps)
        self._at: int | None = None  # until the width is known
        self._cells: list[int] = []
        self._under: Measurement | None = None
        self._body = Caption(self._lines, id="depth")
        super().__init__("Distance and floor along the model", self._body, _HINTS)

    def on_resize(self) -> None:
        self._at, self._start = None, self._under or self._start
        self._body.redraw()

    def on_click(self, event: events.Click) -> None:
        if offset := event.get_content_offset(self._body):
            self._at = bisect_right(self._cells, offset.x) - 1
            self._body.redraw()

    def action_move(self, points: int) -> None:
        self._at = (self._at or 0) + points
        self._body.redraw()

    def action_step(self, change: int) -> None:
        steps = sorted(self._steps.by_step)
        self._step = steps[max(0, min(steps.index(self._step) + change, len(steps) - 1))]
        self._body.redraw()

    def action_choose(self) -> None:
        self.dismiss(self._under)

    def _lines(self, width: int) -> list[Line]:
        width = max(min(width, _WIDEST), 2 * DEPTH_GUTTER + 8)
        profile = depth_profile(self._steps, self._step, width - DEPTH_GUTTER)
        if not profile.points:
            return [[Span(f"Step {self._step} has no tensor of the model.", Tone.MUTED)]]
        if self._at is None:
            places = map(profile.place_of, (self._start, self._steps.first))
            self._at = next((each for each in places if each is not None), 0)
        self._at = max(0, min(self._at, len(profile.points) - 1))
        self._cells = depth_cells(profile, width)
        each, status, part = profile.points[self._at]
        self._under = each
        height = max(3, min(self.app.size.height - _OTHER_ROWS, _TALLEST))
        said = wrap(distance_words(each), width)
        return [
            *depth_plot(profile, width, height),
            [Span(" " * self._cells[self._at] + "▲", Tone.STRONG)],
            [Span(f"step {self._step}, {part}  ", Tone.STRONG), STATUS_STYLES[status].legend],
            *[*said, []][:2],
            depth_legend(profile),
        ]
