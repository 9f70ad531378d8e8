"""What the figures share: the rank that they show, and steps along their width."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count, groupby

from tracetui.comparison.result import Status

from ...comparison import Comparison
from ...summary import Node
from ...views.losses import Losses
from ...views.timeline import Column, StepStatuses, leading_rank
from ..html import Child, joined, tag
from ..model import Markup
from ..wording import MARKERS

COLUMNS = 200  # the most steps that a figure tells apart
WIDTH = 1000
STRIP = 18
_RIGHT = 24
_CHARACTER = 7.3  # wide, in the figures' font
_THINNEST_MARK = 3


class ShownRank:
    """The rank of which an export shows more than the summary holds. It is read on demand."""

    def __init__(self, comparison: Comparison) -> None:
        self.comparison = comparison
        self.rank = leading_rank(comparison.summary, comparison.ranks) if comparison.ranks else 0
        self.in_title = f" on rank {self.rank}" if len(comparison.ranks) > 1 else ""

    @cached_property
    def steps(self) -> StepStatuses:
        return StepStatuses(self.comparison.stretches(self.rank))

    @cached_property
    def losses(self) -> Losses:
        return Losses(self.comparison, self.rank)

    @cached_property
    def step(self) -> int:
        first = self.comparison.summary.first
        return (
            first.step if first and self.steps.status(first.step) else self.steps.first_notable_step
        )

    @cached_property
    def tree(self) -> Node | None:
        return self.comparison.tree(self.step, self.rank) if self.steps.span else None


@dataclass(frozen=True)
class Frame:
    """The horizontal scale of a figure: steps, to the right of a margin for labels."""

    steps: range
    left: float

    def x(self, step: float) -> float:
        share = (step - self.steps.start) / (self.steps.stop - self.steps.start)
        return self.left + share * (WIDTH - _RIGHT - self.left)

    def label(self, text: str, y: float, class_: str = "muted") -> Markup:
        room = int((self.left - 10) / _CHARACTER)
        shown = text if len(text) <= room else "…" + text[1 - room :]
        whole = tag("title", text) if shown != text else None
        return tag("text", shown, whole, x=self.left - 8, y=y + 4, text_anchor="end", class_=class_)

    def rule(self, y: float) -> Markup:
        return tag("path", d=f"M{self.left:.0f} {y:.1f}H{WIDTH - _RIGHT}", class_="grid")

    def axis(self, y: float) -> Markup:
        needed = (len(str(self.steps.stop)) + 3) * _CHARACTER
        rounds = (first * 10**power for power in count() for first in (1, 2, 5))
        every = next(
            each for each in rounds if self.x(self.steps.start + each) - self.left >= needed
        )
        numbers = (
            tag("text", str(step), x=self.x(step + 0.5), y=y + 4, text_anchor="middle")
            for step in range(-(-self.steps.start // every) * every, self.steps.stop, every)
        )
        return tag("g", tag("text", "step", x=0, y=y + 4), *numbers, class_="muted")

    def strip(self, columns: Sequence[Column], y: float) -> Markup:
        """The origin is drawn last, and wide enough to be seen."""
        runs = [list(run) for _, run in groupby(columns, key=lambda column: column.status)]
        parts: list[Child] = []
        for run in sorted(runs, key=lambda run: run[0].status is Status.ORIGIN):
            if (status := run[0].status) is None:
                continue
            start, stop = self.x(run[0].steps.start), self.x(run[-1].steps.stop)
            width = max(stop - start - 1, _THINNEST_MARK)
            title = tag("title", f"{MARKERS[status].word}, from step {run[0].step}")
            parts.append(
                tag("rect", title, x=start, y=y, width=width, height=STRIP, class_=status.value)
            )
            if width > 2 * _CHARACTER:
                tone = status.value if status in (Status.EQUAL, Status.RECORDED) else "inside"
                at = {"x": start + width / 2, "y": y + 13}
                glyph = MARKERS[status].glyph
                parts.append(tag("text", glyph, text_anchor="middle", class_=tone, **at))
        return joined(parts)


def label_room(labels: Sequence[str]) -> float:
    return min(max(map(len, ["step", *labels])), 40) * _CHARACTER + 12


def svg(description: str, height: float, *parts: Child) -> Markup:
    box = f"0 0 {WIDTH} {height:.0f}"
    return tag("svg", *parts, viewBox=box, role="img", aria_label=description)
