"""What an export is made from."""

from dataclasses import dataclass
from functools import cached_property

from ..comparison import Comparison
from ..summary import Node, Summary
from ..views.losses import Lead, Losses
from ..views.rank_groups import leading_rank
from ..views.timeline import Steps


@dataclass(frozen=True)
class Traces:
    """The rank that an export shows more of than the summary holds."""

    comparison: Comparison

    @cached_property
    def rank(self) -> int:
        return leading_rank(self.comparison.summary, self.comparison.ranks)

    @cached_property
    def steps(self) -> Steps:
        return Steps(self.comparison.stretches(self.rank))

    @cached_property
    def losses(self) -> Losses:
        return Losses(self.comparison, self.rank)

    @cached_property
    def step(self) -> int:
        first = self.comparison.summary.first
        return first.step if first and self.steps.status(first.step) else self.steps.telling_step

    @cached_property
    def tree(self) -> Node | None:
        return self.comparison.tree(self.step, self.rank) if self.steps.span else None


@dataclass(frozen=True)
class Report:
    summary: Summary
    traces: Traces | None = None
    node: Node | None = None  # export this subtree, under the verdict

    @cached_property
    def lead(self) -> Lead | None:
        """None too where no loss was recorded."""
        lead = self.traces.losses.lead() if self.traces and self.summary.first else None
        return lead if lead and lead.examined else None
