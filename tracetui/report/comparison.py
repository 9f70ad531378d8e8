"""The entry point for commands and the UI: compare, diagnose, and word the result."""

import shlex
from collections.abc import Callable, Sequence
from functools import cache, partial

from tracetui.comparison.engine import compare_traces, one_sided_step, stretches
from tracetui.comparison.generation import find_parting
from tracetui.comparison.result import Status, Stretch
from tracetui.comparison.step.judgement import StepDiff
from tracetui.comparison.trainings import compare_trainings
from tracetui.diagnose.diagnosis import diagnose
from tracetui.diagnose.intent import intended_change
from tracetui.job.traces import Trace
from tracetui.store.progress import Progress, silent
from tracetui.store.reading.reader import RankTrace
from tracetui.trace.errors import DamagedStep
from tracetui.trace.metadata import Guarantee
from tracetui.trace.selections import Window, format_window

from .causes import cause_of
from .causes.intent import with_hunt
from .equivalence.summary import summarise_rounding
from .measured_tree import MeasuredSteps
from .step_tree import diff_tree, step_tree
from .summary import Node, NodeKind
from .verdict.generation import with_parting
from .verdict.summary import summarise
from .verdict.trainings import with_trainings


class Comparison:
    """Two traces compared, or one checked alone: its summary, and any step's tree on demand."""

    def __init__(
        self,
        a: Trace,
        b: Trace | None = None,
        *,
        steps: Window | None = None,
        ignore: Sequence[str] = (),
        verify: bool = False,
        guarantee: Guarantee | None = None,
        noise: Sequence[Trace] = (),
        maps: Sequence[str] = (),
        progress: Progress = silent,
    ) -> None:
        compare = partial(
            compare_traces,
            steps=steps,
            ignore=ignore,
            verify=verify,
            guarantee=guarantee,
            noise=noise,
            maps=maps,
            progress=progress,
        )
        whole = compare_trainings(a, b, compare, steps, guarantee)
        self.result = whole.result
        flags = ["--steps", format_window(steps)] if steps else []
        flags += [word for glob in ignore for word in ("--ignore", glob)]
        if self.result.equivalence is None:
            diagnosis = diagnose(self.result, has_other_trainings=bool(whole.trainings))
            cause = cause_of(diagnosis)
            if cause and b and (change := intended_change(self.result, diagnosis)):
                cause = with_hunt(cause, change, a, b)
            summary = summarise(self.result, cause, diagnosis.settings, shlex.join(flags))
        else:
            summary = summarise_rounding(self.result, shlex.join(flags))
        self.summary = with_trainings(with_parting(summary, find_parting(self.result)), whole)
        self.ranks = self.result.ranks
        self.stretches: Callable[[int], tuple[Stretch, ...]]  # of a rank
        self.stretches = cache(partial(stretches, self.result))
        found = self.result.equivalence
        self.measured = MeasuredSteps(found) if found and found.measurements else None
        if (measured := self.measured) is not None:
            self.ranks = self.ranks[:1]  # which stands for all of them, added up
            self.stretches = cache(lambda rank: measured.stretches())

    def traces(self, rank: int) -> tuple[RankTrace | None, RankTrace | None]:
        """A's and B's. B's step number plus `summary.compared.offset` is A's."""
        a, b = self.result.a, self.result.b
        return a.ranks.get(rank), b.ranks.get(rank) if b else None

    def step_diff(self, step: int, rank: int) -> StepDiff:
        """Raises KeyError unless both sides hold the step, and DamagedStep."""
        start = self.result.resharding
        if start is not None and step == start.diff.number:
            return start.diff
        return self.result.rank_diffs[rank].step(step)

    def tree(self, step: int, rank: int) -> Node:
        """Decode one step. Damage gives an UNREADABLE node, never an exception."""
        if self.measured is not None:
            return self.measured.tree(step)
        status = next(s.status for s in self.stretches(rank) if s.start <= step < s.stop)
        try:
            if self.result.b is None or status in (Status.ONLY_A, Status.ONLY_B):
                return step_tree(step, *one_sided_step(self.result, step, rank, status))
            diff = self.step_diff(step, rank)
        except DamagedStep as error:
            facts = (("damage", str(error)),)
            return Node(NodeKind.STEP, f"step {step}", Status.UNREADABLE, facts=facts)
        return diff_tree(diff, status)
