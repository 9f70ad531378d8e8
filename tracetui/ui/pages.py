"""Screens to read: the summary, the checkpoints, the help, and the timeline at full size."""

from collections.abc import Iterable, Mapping
from functools import partial
from itertools import zip_longest
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import Screen

from tracetui.diff.comparison import Comparison
from tracetui.diff.result import Summary
from tracetui.diff.views.checkpoints import checkpoints
from tracetui.export.lines import Line, Span, Tone, hanging, paragraphs, plain, wrap
from tracetui.export.text import cause_lines

from .chrome import hints, rule
from .glyphs import LOOKS, OUTCOMES
from .maps import StepChosen, Timeline
from .views import Caption, Layout, Scroller

_KEY_NAMES = {
    "up": "↑",
    "down": "↓",
    "left": "←",
    "right": "→",
    "pageup": "PgUp",
    "pagedown": "PgDn",
    "escape": "Esc",
    "plus": "+",
    "minus": "-",
    "equals_sign": "=",
}
TIMELINE_HINTS = (("←→", "step"), ("+ -", "zoom"), ("0", "all"), ("Enter", "go there"))
_KEY_COLUMN = 20
_HELP_COLUMN = 88
_QUESTIONS = (
    "Which runs must match, and do they? --guarantee picks another promise.",
    "The same code, settings, machine, weights and data? Press 2.",
    "When, and on which rank, did the bits part? Press 3, or R for the ranks.",
    "In which module and phase? Press 4 to see it spread through the layers.",
    "In which op, kernel and source line, and why? Press 5 to go there.",
)


class Page(Screen[str | None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,q,s,?", "dismiss")]

    def __init__(self, title: str, layout: Layout) -> None:
        super().__init__()
        self._title = [Span(title, Tone.STRONG)]
        self._heading = Caption(id="page-rule")
        self._body = Scroller(layout, id="page")

    def compose(self) -> ComposeResult:
        yield self._heading
        yield self._body
        yield Caption(partial(hints, [("↑↓", "scroll"), ("Esc", "back")]), id="footer")

    def on_mount(self) -> None:
        self.watch(self._body, "lines_below", self._retitle)

    def _retitle(self) -> None:
        def layout(width: int) -> list[Line]:
            below = self._body.lines_below
            return rule(self._title, f"↓{below}" if below else "", width, focused=True)

        self._heading.show(layout)


class CheckpointsPage(Page):
    """Dismissed with the key of the view that was asked for, if any."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("1", "dismiss"),
        *(Binding(key, f"dismiss({key!r})") for key in "2345R"),
    ]

    def __init__(self, summary: Summary) -> None:
        super().__init__("Checkpoints", partial(_checkpoint_lines, summary))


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


def _checkpoint_lines(summary: Summary, width: int) -> list[Line]:
    blocks = []
    for each, question in zip(checkpoints(summary), _QUESTIONS, strict=True):
        mark = OUTCOMES[each.outcome]
        title = [Span(f"{each.number} ", Tone.LABEL), mark, Span(f" {each.title}", Tone.STRONG)]
        result = wrap(f"{each.outcome.value}: {each.detail}", width - 4, mark.tone)
        blocks.append(
            [title, *hanging(Span("    "), result + wrap(question, width - 4, Tone.MUTED))]
        )
    return paragraphs(*blocks, cause_lines(summary.cause, min(width, 100)) if summary.cause else [])


def help_lines(groups: Mapping[str, Iterable[BindingType]], width: int) -> list[Line]:
    """Built from the bindings themselves, so that it cannot go stale."""

    columns = 2 if width >= 2 * _HELP_COLUMN else 1
    width = min(width, _HELP_COLUMN)

    def item(lead: Span, text: str) -> list[Line]:
        lead = lead._replace(text=f"  {lead.text}".ljust(_KEY_COLUMN))
        return hanging(lead, wrap(text, width - _KEY_COLUMN))

    blocks = []
    for title, bindings in groups.items():
        lines = [[Span(title, Tone.STRONG)]]
        for binding in bindings:
            if isinstance(binding, Binding) and binding.description:
                keys = " ".join(map(_key_name, binding.key.split(",")))
                lines += item(
                    Span(keys, Tone.LABEL), binding.description[0].lower() + binding.description[1:]
                )
        blocks.append(lines)
    legend = [[Span("Glyphs", Tone.STRONG)]]
    for look in LOOKS.values():
        legend += item(Span(f"{look.glyph} {look.word}", look.tone), look.meaning)
    if columns == 1:
        return paragraphs(*blocks[:2], legend, *blocks[2:])
    both = zip_longest(
        paragraphs(*blocks[:2], legend), paragraphs(*blocks[2:]), fillvalue=[Span("")]
    )
    return [[*left, Span(" " * (width - len(plain(left)))), *right] for left, right in both]


def _key_name(key: str) -> str:
    return _KEY_NAMES.get(key, key if len(key) == 1 else key.title())
