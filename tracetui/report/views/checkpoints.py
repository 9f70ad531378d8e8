"""The five checkpoints of the workflow, read off a summary. One fails where the runs differ."""

from enum import Enum
from typing import NamedTuple

from tracetui.comparison.result import Verdict
from tracetui.diagnose.result import Relevance
from tracetui.trace.metadata import Guarantee
from tracetui.trace.records import Level, Phase

from ..summary import ComparisonSummary
from ..words import count, module_words, span_words


class CheckpointOutcome(str, Enum):
    PASSED = "passed"
    FAILED = "failed"
    NOT_EXAMINED = "not examined"  # or not far enough to tell


class CheckpointResult(NamedTuple):
    number: int
    name: str  # one word: "step"
    title: str  # "Find the step"
    outcome: CheckpointOutcome
    detail: str  # a few words
    detail_has_name: bool = False  # so a narrow line can show the detail in place of the name

    @property
    def subject(self) -> str:
        """What a report calls it. `title` is a task, and would read as one that failed."""
        return _REPORTED[self.name][0]

    @property
    def answer(self) -> str:
        """The outcome in a word that suits the subject."""
        _, passed, failed = _REPORTED[self.name]
        return {_PASSED: passed, _FAILED: failed}.get(self.outcome, self.outcome.value)


_Result = tuple[CheckpointOutcome, str] | tuple[CheckpointOutcome, str, bool]
_PASSED, _FAILED, _NOT_EXAMINED = CheckpointOutcome
_NEEDS_TWO = _NOT_EXAMINED, "needs two runs"
_REPORTED = {
    "guarantee": ("Guarantee", "holds", "broken"),
    "fingerprint": ("Settings and start", "passed", "differ"),
    "step": ("First step to differ", "none", "found"),
    "layer": ("First layer to differ", "none", "found"),
    "kernel": ("First op to differ", "none", "found"),
}
GUARANTEE_OUTCOMES = {_PASSED: "holds", _FAILED: "is broken", _NOT_EXAMINED: "is unproven"}
_BEFORE_THE_MODEL = {Phase.INIT: "the starting state", Phase.DATA: "the data"}


def checkpoints(summary: ComparisonSummary) -> tuple[CheckpointResult, ...]:
    return tuple(
        CheckpointResult(number, name, title, *result_of(summary))
        for number, (name, title, result_of) in enumerate(_CHECKPOINTS, 1)
    )


def _guarantee(summary: ComparisonSummary) -> _Result:
    if summary.verdict is Verdict.DIVERGED:
        outcome = _FAILED
    elif len(summary.runs) == 1:
        return _NEEDS_TWO
    else:
        outcome = _NOT_EXAMINED if summary.verdict is Verdict.INCONCLUSIVE else _PASSED
    return outcome, f"{summary.guarantee.value} {GUARANTEE_OUTCOMES[outcome]}"


def _fingerprint(summary: ComparisonSummary) -> _Result:
    if len(summary.runs) == 1:
        return _NEEDS_TWO
    relevant = [each for each in summary.fingerprint if each.relevance is not Relevance.HARMLESS]
    differ = f"{len(relevant):,} settings differ"
    if len(relevant) == 1:
        differ = f"{relevant[0].key} differs"
    if relevant and summary.verdict is Verdict.IDENTICAL:
        return _PASSED, f"{differ}, to no effect"
    if relevant and summary.verdict is Verdict.EQUIVALENT:
        return _PASSED, f"{differ}, within rounding"
    if relevant:
        return _FAILED, differ
    if summary.first and summary.first.phase is Phase.INIT:
        return _FAILED, "the starting state differs"
    if summary.fingerprint:
        return _PASSED, count(len(summary.fingerprint), "harmless difference")
    # A run that ended this early may have written no fingerprint.
    if summary.verdict is Verdict.INCONCLUSIVE and not summary.compared.steps:
        return _NOT_EXAMINED, "nothing was compared"
    return _PASSED, "no setting differs"


def _step(summary: ComparisonSummary) -> _Result:
    first, steps = summary.first, summary.compared.steps
    if first and first.is_window:
        return _FAILED, span_words(first.earliest_step or 0, first.step)
    if first:
        has_rank = first.rank is not None and any(run.ranks > 1 for run in summary.runs)
        rank = f" on rank {first.rank}" if has_rank else ""
        return _FAILED, f"step {first.step}{rank}{', healed' if first.healed else ''}"
    if len(summary.runs) == 1:
        return _NEEDS_TWO
    if summary.verdict is Verdict.EQUIVALENT:
        return _PASSED, f"{count(steps, 'step')} within rounding"
    if summary.equivalence and steps:
        return _NOT_EXAMINED, f"{count(steps, 'step')} measured", True
    if summary.verdict is not Verdict.IDENTICAL:
        detail = f"only {count(steps, 'step')} seen equal" if steps else "no step compared"
        return _NOT_EXAMINED, detail, True
    if summary.guarantee is Guarantee.RESHARD:
        return _PASSED, "the starting state is equal"
    return _PASSED, f"{count(steps, 'step')} equal"


def _layer(summary: ComparisonSummary) -> _Result:
    first = summary.first
    if first is None:
        return _without_origin(summary, Level.LAYER, "layers")
    is_recorded = summary.compared.level >= Level.LAYER
    if is_recorded and first.module is not None:
        phase = f", {first.phase.value}" if first.phase else ""
        return _FAILED, module_words(first.model, first.module) + phase
    if first.phase in _BEFORE_THE_MODEL:
        return _NOT_EXAMINED, f"the origin is in {_BEFORE_THE_MODEL[first.phase]}"
    if is_recorded and first.phase is not None:
        return _FAILED, f"{first.phase.value}, in no known layer"
    return _not_recorded(summary, Level.LAYER)


def _kernel(summary: ComparisonSummary) -> _Result:
    first = summary.first
    if summary.equivalence:
        return _NOT_EXAMINED, "not used under equivalent"
    if first is None:
        return _without_origin(summary, Level.KERNEL, "ops")
    if first.op:
        return _FAILED, first.op
    if first.phase in _BEFORE_THE_MODEL:
        return _NOT_EXAMINED, f"the origin is in {_BEFORE_THE_MODEL[first.phase]}"
    return _not_recorded(summary, Level.KERNEL)


def _without_origin(summary: ComparisonSummary, level: Level, things: str) -> _Result:
    if len(summary.runs) == 1:
        return _NEEDS_TWO
    if summary.guarantee is Guarantee.RESHARD:
        return _NOT_EXAMINED, "not used under reshard"
    if summary.compared.level < level:
        return _not_recorded(summary, level)
    if summary.verdict is Verdict.EQUIVALENT:
        return _PASSED, "no difference to locate"
    if summary.verdict is Verdict.IDENTICAL:
        return _PASSED, f"recorded {things} equal"
    return _NOT_EXAMINED, "unproven"


def _not_recorded(summary: ComparisonSummary, level: Level) -> _Result:
    if summary.compared.level < level:
        return _NOT_EXAMINED, f"needs --level {level.label}", True
    return _NOT_EXAMINED, "not recorded at the origin"


_CHECKPOINTS = (
    ("guarantee", "Pick the guarantee", _guarantee),
    ("fingerprint", "Fingerprint the run", _fingerprint),
    ("step", "Find the step", _step),
    ("layer", "Find the layer", _layer),
    ("kernel", "Find the kernel, prove the fix", _kernel),
)
