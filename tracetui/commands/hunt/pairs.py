"""Run side A, then side B, and compare them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum

from tracetui.comparison.resume import find_resume
from tracetui.report.comparison import Comparison
from tracetui.report.summary import Finding, Message, Summary
from tracetui.trace.metadata import EndKind, Guarantee

from ..against import compare_shared_steps
from .runs import HuntRun, Runner

# Enough for a race that was seen once to show again, and for timing the steps.
LEAST_STEPS = 100
STEPS_FACTOR = 4


class HuntNote(str, Enum):
    """The codes of the notes that a hunt adds to its summary."""

    RUN_FAILED = "hunt-run-failed"
    CHECKPOINT_REUSED = "hunt-checkpoint-reused"  # a run resumed from an earlier run
    NOT_REPRODUCED = "hunt-not-reproduced"
    DIVERGENCE_MOVES = "hunt-divergence-moves"
    PAIR_INCONCLUSIVE = "hunt-pair-inconclusive"
    FIXED = "hunt-deterministic-fixes"
    MAYBE_FIXED = "hunt-deterministic-may-fix"
    NOT_FIXED = "hunt-deterministic-does-not-fix"
    NOT_JUDGED = "hunt-deterministic-not-judged"
    RAISES = "hunt-deterministic-raises"
    COST = "hunt-deterministic-cost"
    HOW_TO_KEEP = "hunt-deterministic-how-to-keep"
    REPLACE_OP = "hunt-replace-op"

    def message(self, text: str, **data: object) -> Message:
        return Message(self.value, text, data)


class RunFailed(Exception):
    """A run exited with an error, or recorded no step."""

    def __init__(self, run: HuntRun) -> None:
        what = (
            "recorded no step: it never stepped an optimizer, or its training ran elsewhere "
            "(for a scheduler or a container, --plan prints the commands)"
        )
        what = f"failed with exit code {run.code}" if run.code else what
        super().__init__(f"{run.name} {what}; see {run.log}")
        self.run = run
        self.data = {"run": run.number, "exit_code": run.code, "log": str(run.log)}


class CheckpointReused(Exception):
    """A run went on from an earlier run's checkpoint instead of starting over."""

    def __init__(self, run: HuntRun, evidence: str) -> None:
        super().__init__(
            f"{evidence} Give each run its own output folder, such as "
            "$TRACETUI_HUNT/out-$TRACETUI_RUN, or turn resuming off."
        )
        self.run = run

    def note(self, prefix: str = "") -> Message:
        return HuntNote.CHECKPOINT_REUSED.message(f"{prefix}{self}", run=self.run.number)


@dataclass(frozen=True)
class RunPair:
    a: HuntRun
    b: HuntRun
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
        a, b, compared = self.a, self.b, self.summary.compared
        is_unplaced = (
            not compared.offset
            and b.starts_with_optimizer_state
            and not a.starts_with_optimizer_state
        )
        return a.ended_by(EndKind.MAX_STEPS) and (is_unplaced or not compared.steps)


class PairRunner:
    """Records pairs of runs. Steps are given in A's numbering, and each side is told its own."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.request = runner.request
        self.offset: int | None = None  # B's step number plus this is A's, once it is known

    def well_past(self, step: int) -> int:
        """The step before which later runs end, if the first two diverged at `step`."""
        start = max(self.offset or 0, 0)
        return start + max(LEAST_STEPS, STEPS_FACTOR * (step + 1 - start))

    def run(
        self,
        *,
        window: range | None = None,
        until: int | None = None,
        deterministic: bool = False,
        stop_early: bool = True,
    ) -> RunPair:
        """At kernel level, with replay, inside `window`; at layer level if there is none."""

        def record(side: str, offset: int, against: HuntRun | None) -> HuntRun:
            limits = [self.request.max_steps, None if until is None else max(until - offset, 1)]
            own = (max(window.start - offset, 0), max(window.stop - offset, 1)) if window else None
            options = replace(
                self.runner.options(side, own),
                max_steps=min(filter(None, limits), default=None),
                deterministic=deterministic,
                against=against.path.absolute() if against else None,
                stop_on_divergence=against is not None,
            )
            return self._checked(self.runner.record(side, options))

        a = record("a", 0, None)
        b = record("b", self.offset or 0, a if stop_early else None)
        pair = RunPair(a, b, self._compare(a, b))
        if b.has_failed and pair.first is None:
            raise RunFailed(b)
        if self.offset is not None and (offset := pair.summary.compared.offset) > self.offset:
            raise CheckpointReused(
                b,
                f"Run {b.number} (side B) starts at A's step {offset}, and before at step "
                f"{self.offset}: it picked up a later checkpoint.",
            )
        return pair

    def _checked(self, run: HuntRun) -> HuntRun:
        earlier = self.runner.runs[:-1]
        if self.request.versus and run.steps:  # one side may be meant to resume from the other
            earlier = [other for other in earlier if other.side == run.side]
        if earlier and (evidence := _evidence_of_resume(run, earlier)):
            raise CheckpointReused(run, f"Run {run.number} (side {run.side.upper()}) {evidence}")
        # Side B may have diverged from A before it failed, and perhaps failed for that reason.
        if not run.steps or (run.has_failed and run.side == "a"):
            raise RunFailed(run)
        return run

    def _compare(self, a: HuntRun, b: HuntRun) -> Comparison:
        assert a.trace is not None and b.trace is not None
        comparison = compare_shared_steps(a.trace, b.trace, self.runner.guarantee)
        if self.runner.guarantee is None and comparison.summary.compared.offset:
            self.runner.guarantee = Guarantee.RESUME
            return self._compare(a, b)
        return comparison


def _evidence_of_resume(run: HuntRun, earlier: Sequence[HuntRun]) -> str | None:
    """What shows that the run did not start as the `earlier` ones did. It follows its name."""
    first = earlier[0]
    if not run.steps:
        if run.code != 0:
            return None
        return (
            f"took no step, although run {first.number} took {first.steps:,}: "
            "most likely it picked up that run's last checkpoint."
        )
    for other in reversed(earlier):
        ours, theirs = run.first_rank, other.first_rank
        if ours is None or theirs is None:
            continue
        resume = find_resume(theirs, ours)
        done = int(ours.index["step"][0]) + resume.offset - int(theirs.index["step"][0])
        if done > 0 and not resume.by_batches:
            return (
                f"picked up a checkpoint of run {other.number}: it starts from the "
                f"state that run had after step {int(theirs.index['step'][done - 1])}."
            )
    if run.starts_with_optimizer_state and not first.starts_with_optimizer_state:
        return (
            f"starts with optimizer state, and run {first.number} had none: "
            "most likely it picked up a checkpoint."
        )
    return None
