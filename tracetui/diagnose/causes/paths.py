"""The runs took different paths through the code."""

from collections import Counter

from tracetui.comparison.step.align import Pair, one_side
from tracetui.comparison.step.origin import OriginKind
from tracetui.report.summary import Cause
from tracetui.report.words import module_words, type_words
from tracetui.trace.records import Kind, Phase, Record, Role

from ..result import CauseKind, Confidence
from .case import Case, both_ways, listed, placed, was_written
from .data import SORT_SETS
from .history import History

_FORMULAS = "Run the same code: formulas that are equal on paper round differently."


def other_order(case: Case) -> Cause | None:
    """The same op got the same tensors, in another order."""
    record = case.record
    if record.kind is not Kind.OP or case.origin.birth not in (
        OriginKind.INHERITED,
        OriginKind.COMPUTED,
    ):
        return None
    pairs = [
        pair
        for pair in case.diff.pairs
        if (pair.record.name, pair.record.source) == (record.name, record.source)
    ]
    ours, theirs = (_first_inputs(pairs, side) for side in (0, 1))
    if ours == theirs or Counter(ours) != Counter(theirs):
        return None
    evidence = f"{placed(record)} got the same tensors in another order, and sums follow the order."
    kind = CauseKind.CONTROL_FLOW
    if (seed := case.setting("env.PYTHONHASHSEED")) is not None:
        evidence, kind = f"{evidence} {both_ways(seed)}.", CauseKind.CONFIG
    fix = "Loop over a list, and not over a set: its order changes with the process."
    return Cause(kind, Confidence.LIKELY, evidence, fix, SORT_SETS)


def _first_inputs(pairs: list[Pair], side: int) -> list[int]:
    """The tensors that came from elsewhere; a running sum differs from its first term on."""
    events = one_side(pairs, side)
    inside = set(events)
    return [
        value.digest
        for event in events
        for value in event.values
        if value.is_tensor and not value.is_output
        if value.writer is None or value.writer.event not in inside
    ]


def other_code(case: Case) -> Cause | None:
    record, fix = case.record, _FORMULAS
    if case.origin.birth is not OriginKind.ONE_SIDED:
        return None
    if record.kind is Kind.REDUCTION:
        return Cause(
            CauseKind.CONTROL_FLOW,
            Confidence.SHOWN,
            f"Only {case.origin.side} has {placed(record)} here, so the sums take another order.",
            "Reduce after the same microbatches in both runs.",
            "with model.no_sync():\n    ...  # each microbatch but the last",
        )
    if record.kind is Kind.GRAD_INPUT:
        module = module_words(record.model, record.module)
        evidence = f"The backward graphs of {module} differ, though its results are equal."
    elif record.kind in (Kind.OP, Kind.OUTPUT):
        other = _counterpart(case)
        fix = fix if other else "Run that code in both runs, or in neither."
        evidence = f"Only {case.origin.side} ran {placed(record)}"
        if other is not None and placed(other) == placed(record):
            evidence += f" on {_tensors(record)}; the other ran it on {_tensors(other)}."
        else:
            evidence += f"; the other ran {placed(other)}." if other else "."
    else:
        return None
    code = [each.key for each in case.fingerprint if each.key.startswith(("git.", "code."))]
    commit = case.setting("git.commit")
    snippet = f"# {record.source or case.finding.module}: take the same branch in both runs"
    if commit is not None and all(str(each).isalnum() and each for each in (commit.a, commit.b)):
        snippet = f"git diff {commit.a} {commit.b}"
    if code:
        evidence += f" The code differs ({', '.join(code)})."
    elif (seed := case.setting("env.PYTHONHASHSEED")) is not None:
        evidence += f" {both_ways(seed)}, which changes the order of a set."
    ours, theirs = (_backward_passes(side, case.step) for side in case.sides)
    if ours != theirs:
        evidence += f" In this step A ran {ours} and B {theirs} backward passes."
        fix = "Step at the same points: look for a skipped step, or other accumulation."
    if case.resumed and not code and _may_have_started_over(case):
        evidence += f" The branch may rest on a counter or flag that {case.restored.name} lost."
        fix = "Restore whatever the branch tests, such as the step or the epoch."
        snippet = 'step = checkpoint["step"]  # on resume'
        return Cause(CauseKind.STATE, Confidence.LIKELY, evidence, fix, snippet)
    return Cause(CauseKind.CONTROL_FLOW, Confidence.SHOWN, evidence, fix, snippet)


def _backward_passes(side: History, step: int) -> int:
    return sum(record.kind is Kind.LOSS for record, _ in side.records(step))


def _tensors(record: Record) -> str:
    slots = [s for s in record.inputs if s.role is not Role.VALUE] or list(record.outputs)
    return listed([type_words(slot.dtype, slot.shape) for slot in slots])


def other_wiring(case: Case) -> Cause | None:
    """Both runs computed the same tensors, and handed on different ones."""
    symptom = case.symptom
    if symptom is None or case.origin.birth not in (OriginKind.INHERITED, OriginKind.OBSERVED):
        return None
    if not (case.sees_ops and was_written(symptom.a) and was_written(symptom.b)):
        return None
    a, b = (placed(v.writer.event.record) for v in (symptom.a, symptom.b) if v.writer)
    makers = f"another result of {a}" if a == b else f"{a} in A, and {b} in B"
    evidence = f"{symptom.a.slot.name} of {placed(symptom.record)} comes from {makers}."
    snippet = f"# {symptom.record.source}: pass the same tensors, in the same order, in both runs"
    return Cause(CauseKind.CONTROL_FLOW, Confidence.LIKELY, evidence, _FORMULAS, snippet)


def _may_have_started_over(case: Case) -> bool:
    """Whether the resumed run branches as the original did when it was that young."""
    original, like = case.original, case.record
    rewound = original.first + case.step - case.restored.first
    then = original.read(rewound)
    if then is None or then.level < like.level:
        return True
    return len(original.calls(rewound, like)) != len(original.calls(case.step, like))


def _counterpart(case: Case) -> Record | None:
    """The nearest thing that only the other run did, in the same module."""
    pair = case.origin.pair
    place = pair.record.kind, pair.record.module, pair.record.phase
    others = [
        each
        for each in case.diff.pairs
        if not each.is_shared and (each.a is None) != (pair.a is None) and not each.event.is_view
        if (each.record.kind, each.record.module, each.record.phase) == place
        if each.record.phase is not Phase.DATA
    ]
    nearest = min(others, key=lambda each: abs(each.position - pair.position), default=None)
    return nearest.record if nearest else None
