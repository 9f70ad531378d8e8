"""Run side A, then side B, and compare them."""

from dataclasses import dataclass, replace

from tracetui.report.comparison import Comparison
from tracetui.report.summary import Finding, Summary
from tracetui.trace.metadata import EndKind, Guarantee
from tracetui.trace.records import Level
from tracetui.trace.window import Window

from ..against import compare_shared_steps
from .leftovers import ADVICE, picked_up, starts_trained
from .runs import Recipe, Run, Runner

# Enough for a race that was seen once to show again, and for timing the steps.
LEAST_HORIZON = 100
HORIZON_FACTOR = 4


class RunFailed(Exception):
    def __init__(self, run: Run) -> None:
        if run.code != 0:
            what = f"failed with exit code {run.code}"
        else:
            what = (
                "recorded no step: it never stepped an optimizer, or its training ran elsewhere "
                "(for a scheduler or a container, --plan prints the commands)"
            )
        super().__init__(f"{run.name} {what}; see {run.log}")
        self.run = run


class PickedUp(Exception):
    def __init__(self, evidence: str) -> None:
        super().__init__(f"{evidence} {ADVICE}")


@dataclass(frozen=True)
class Pair:
    a: Run
    b: Run
    comparison: Comparison

    @property
    def summary(self) -> Summary:
        return self.comparison.summary

    @property
    def first(self) -> Finding | None:
        return self.summary.first

    @property
    def resumes_beyond_a(self) -> bool:
        """Whether --max-steps ended A before the step that B resumes from."""
        compared = self.summary.compared
        is_unplaced = not compared.offset and starts_trained(self.b) and not starts_trained(self.a)
        return self.a.ended_by(EndKind.MAX_STEPS) and (is_unplaced or not compared.steps)


class Pairs:
    """Steps are given in A's numbering, and each side is told its own."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.request = runner.request
        self.offset: int | None = None  # B's step number plus this is A's, once it is known

    def horizon(self, step: int) -> int:
        """The step before which later runs end: well past the one where the first two parted."""
        start = max(self.offset or 0, 0)
        return start + max(LEAST_HORIZON, HORIZON_FACTOR * (step + 1 - start))

    def run(
        self,
        *,
        window: Window | None = None,
        until: int | None = None,
        deterministic: bool = False,
        stop_early: bool = True,
    ) -> Pair:
        """At kernel level, with replay, inside `window`; at layer level if there is none."""
        base = Recipe(
            Level.KERNEL if window else Level.LAYER,
            replay=window is not None,
            deterministic=deterministic,
        )
        a = self._record("a", self._shifted(base, window, until, 0))
        recipe = self._shifted(base, window, until, self.offset or 0)
        b = self._record("b", replace(recipe, against=a.path if stop_early else None))
        pair = Pair(a, b, self._compare(a, b))
        if b.has_failed and pair.first is None:
            raise RunFailed(b)
        self._check_offset(pair)
        return pair

    def _shifted(
        self, recipe: Recipe, window: Window | None, until: int | None, offset: int
    ) -> Recipe:
        limits = [self.request.max_steps, None if until is None else max(until - offset, 1)]
        recipe = replace(recipe, max_steps=min(filter(None, limits), default=None))
        if window is None or window[1] is None:
            return recipe
        return replace(recipe, steps=(max(window[0] - offset, 0), max(window[1] - offset, 1)))

    def _record(self, side: str, recipe: Recipe) -> Run:
        earlier = list(self.runner.runs)
        run = self.runner.record(side, recipe)
        if self.request.versus and run.steps:  # one side may be meant to resume from the other
            earlier = [other for other in earlier if other.side == side]
        if evidence := picked_up(run, earlier):
            raise PickedUp(evidence)
        # Side B may have parted from A before it failed, and perhaps failed for that reason.
        if not run.steps or (run.has_failed and side == "a"):
            raise RunFailed(run)
        return run

    def _compare(self, a: Run, b: Run) -> Comparison:
        assert a.trace is not None and b.trace is not None
        comparison = compare_shared_steps(a.trace, b.trace, self.runner.guarantee)
        if self.runner.guarantee is None and comparison.summary.compared.offset:
            self.runner.guarantee = Guarantee.RESUME
            return self._compare(a, b)
        return comparison

    def _check_offset(self, pair: Pair) -> None:
        offset = pair.summary.compared.offset
        if self.offset is not None and offset > self.offset:
            raise PickedUp(
                f"Run {pair.b.number} (side B) starts at A's step {offset}, and before at step "
                f"{self.offset}: it picked up a later checkpoint."
            )
