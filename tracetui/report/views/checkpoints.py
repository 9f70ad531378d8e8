"""The five checkpoints of a hunt. One fails where the runs are seen to differ."""

from dataclasses import dataclass
from enum import Enum

from tracetui.comparison.result import Verdict
from tracetui.diagnose.result import Relevance
from tracetui.trace.metadata import Guarantee
from tracetui.trace.records import Level, Phase

from ..summary import Summary
from ..words import count, module_words


class Outcome(str, Enum):
    PASSED = "passed"
    FAILED = "failed"
    NOT_EXAMINED = "not examined"  # or not far enough to tell


@dataclass(frozen=True)
class Checkpoint:
    number: int
    name: str  # one word: "step"
    title: str  # "Find the step"
    outcome: Outcome
    detail: str  # a few words


_Judgement = tuple[Outcome, str]
_NEEDS_TWO = Outcome.NOT_EXAMINED, "needs two runs"
_STATE_ALONE = Outcome.NOT_EXAMINED, "no part of reshard"
_BEFORE_THE_MODEL = {Phase.INIT: "the starting state", Phase.DATA: "the data"}


def checkpoints(summary: Summary) -> tuple[Checkpoint, ...]:
    return tuple(
        Checkpoint(number, name, title, *judge(summary))
        for number, (name, title, judge) in enumerate(_CHECKPOINTS, 1)
    )


def _guarantee(summary: Summary) -> _Judgement:
    name = summary.guarantee.value
    if summary.verdict is Verdict.DIVERGED:
        return Outcome.FAILED, f"{name} is broken"
    if _is_alone(summary):
        return _NEEDS_TWO
    if summary.verdict is Verdict.IDENTICAL:
        return Outcome.PASSED, f"{name} holds"
    return Outcome.NOT_EXAMINED, f"{name} is unproven"


def _fingerprint(summary: Summary) -> _Judgement:
    if _is_alone(summary):
        return _NEEDS_TWO
    grave = [each for each in summary.fingerprint if each.relevance is not Relevance.HARMLESS]
    differ = f"{grave[0].key} differs" if len(grave) == 1 else f"{len(grave):,} settings differ"
    if grave and summary.verdict is Verdict.IDENTICAL:
        return Outcome.PASSED, f"{differ}, to no effect"
    if grave:
        return Outcome.FAILED, differ
    if summary.first and summary.first.phase is Phase.INIT:
        return Outcome.FAILED, "the starting state differs"
    if summary.fingerprint:
        return Outcome.PASSED, count(len(summary.fingerprint), "harmless difference")
    # A run that ended this early may have written no fingerprint.
    if summary.verdict is Verdict.INCONCLUSIVE and not summary.compared.steps:
        return Outcome.NOT_EXAMINED, "nothing was compared"
    return Outcome.PASSED, "no setting differs"


def _step(summary: Summary) -> _Judgement:
    first, steps = summary.first, summary.compared.steps
    if first:
        has_rank = first.rank is not None and any(run.ranks > 1 for run in summary.runs)
        rank = f" on rank {first.rank}" if has_rank else ""
        return Outcome.FAILED, f"step {first.step}{rank}{', healed' if first.healed else ''}"
    if _is_alone(summary):
        return _NEEDS_TWO
    if summary.verdict is not Verdict.IDENTICAL:
        detail = f"only {count(steps, 'step')} seen equal" if steps else "no step compared"
        return Outcome.NOT_EXAMINED, detail
    if summary.guarantee is Guarantee.RESHARD:
        return Outcome.PASSED, "the starting state is equal"
    return Outcome.PASSED, f"{count(steps, 'step')} equal"


def _layer(summary: Summary) -> _Judgement:
    first = summary.first
    if first is None:
        return _NEEDS_TWO if _is_alone(summary) else _agreement(summary, Level.LAYER, "layers")
    is_recorded = summary.compared.level >= Level.LAYER
    if is_recorded and first.module is not None:
        phase = f", {first.phase.value}" if first.phase else ""
        return Outcome.FAILED, module_words(first.model, first.module) + phase
    if first.phase in _BEFORE_THE_MODEL:
        return Outcome.NOT_EXAMINED, f"born in {_BEFORE_THE_MODEL[first.phase]}"
    if is_recorded and first.phase is not None:
        return Outcome.FAILED, f"{first.phase.value}, in no known layer"
    return _look_closer(summary, Level.LAYER)


def _kernel(summary: Summary) -> _Judgement:
    first = summary.first
    if first is None:
        return _NEEDS_TWO if _is_alone(summary) else _agreement(summary, Level.KERNEL, "ops")
    if first.op:
        return Outcome.FAILED, first.op
    if first.phase in _BEFORE_THE_MODEL:
        return Outcome.NOT_EXAMINED, f"born in {_BEFORE_THE_MODEL[first.phase]}"
    return _look_closer(summary, Level.KERNEL)


def _agreement(summary: Summary, level: Level, things: str) -> _Judgement:
    if summary.guarantee is Guarantee.RESHARD:
        return _STATE_ALONE
    if summary.compared.level < level:
        return _look_closer(summary, level)
    if summary.verdict is Verdict.IDENTICAL:
        return Outcome.PASSED, f"recorded {things} equal"
    return Outcome.NOT_EXAMINED, "unproven"


def _look_closer(summary: Summary, level: Level) -> _Judgement:
    if summary.compared.level < level:
        return Outcome.NOT_EXAMINED, f"needs --level {level.label}"
    return Outcome.NOT_EXAMINED, "not recorded at the origin"


def _is_alone(summary: Summary) -> bool:
    return len(summary.runs) == 1


_CHECKPOINTS = (
    ("guarantee", "Pick the guarantee", _guarantee),
    ("fingerprint", "Fingerprint the run", _fingerprint),
    ("step", "Find the step", _step),
    ("layer", "Find the layer", _layer),
    ("kernel", "Find the kernel, prove the fix", _kernel),
)
