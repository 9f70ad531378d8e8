"""The timeline on the whole screen."""

from functools import partial
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import Screen

from tracetui.report.comparison import Comparison
from tracetui.report.lines import Span, Tone

from ..chrome import hints, rule
from ..widgets import Caption
from .timeline import StepChosen, Timeline

TIMELINE_HINTS = (("←→", "step"), ("+ -", "zoom"), ("0", "all"), ("Enter", "go there"))


class TimelinePage(Screen[tuple[int, int] | None]):
    """Dismissed with the step and rank chosen, if any."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,q,t,3", "dismiss")]

    def __init__(self, comparison: Comparison, rank: int, step: int) -> None:
        super().__init__()
        self._timeline = Timeline(comparison, rank, id="whole-timeline")
        self._step = step
        self._rank = f"rank {rank}" if comparison.ranks[1:] else ""

    def compose(self) -> ComposeResult:
        title = [Span("Timeline", Tone.STRONG)]
        keys = [*TIMELINE_HINTS, ("Esc", "back")]
        yield Caption(partial(rule, title, self._rank, focused=True), id="page-rule")
        yield self._timeline
        yield Caption(partial(hints, keys), id="footer")

    def on_mount(self) -> None:
        self._timeline.mark(self._step)

    def on_step_chosen(self, chosen: StepChosen) -> None:
        self.dismiss((chosen.step, chosen.rank))
