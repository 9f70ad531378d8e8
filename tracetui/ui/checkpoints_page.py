"""The five checkpoints at length, with the key that leads on from each."""

from functools import partial
from typing import ClassVar

from textual.binding import Binding, BindingType

from tracetui.report.export.text import cause_lines
from tracetui.report.lines import Line, Span, Tone, hanging, paragraphs, wrap
from tracetui.report.summary import Summary
from tracetui.report.views.checkpoints import checkpoints

from .glyphs import OUTCOMES
from .page import Page

_QUESTIONS = (
    "Which runs must match, and do they? --guarantee picks another promise.",
    "The same code, settings, machine, weights and data? Press 2.",
    "When, and on which rank, did the bits part? Press 3, or R for the ranks.",
    "In which module and phase? Press 4 to see it spread through the layers.",
    "In which op, kernel and source line, and why? Press 5 to go there.",
)


class CheckpointsPage(Page):
    """Dismissed with the key of the view that was asked for, if any."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("1", "dismiss"),
        *(Binding(key, f"dismiss({key!r})") for key in "2345R"),
    ]

    def __init__(self, summary: Summary) -> None:
        super().__init__("Checkpoints", partial(_checkpoint_lines, summary))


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
