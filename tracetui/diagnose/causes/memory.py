"""Bits that no op gave: memory that changed by itself, or that nothing filled."""

from itertools import chain

from tracetui.comparison.step.origin import OriginKind
from tracetui.report.summary import Cause
from tracetui.report.verdict.accounts import subject
from tracetui.trace.records import STATE_KINDS, Kind, Phase, Role

from ..result import CauseKind, Confidence
from . import generators
from .case import Case, Symptom, placed, was_written
from .closer import closer_look

_FIX = (
    "Look for a write through NumPy or an extension, or a missing stream sync. If there is none, "
    "rerun on the same device and then on another: a fault that moves is the hardware's."
)
_SNIPPET = """\
array = tensor.detach().numpy().copy()  # without copy(), NumPy writes into the tensor
torch.cuda.current_stream().wait_stream(side_stream)  # before using a side stream's result"""


def unrecorded_write(case: Case) -> Cause | None:
    origin = case.origin
    if origin.birth is OriginKind.GAP and origin.reader is not None:
        if case.finding.phase is Phase.DATA and generators.in_play(case):
            return None  # an augmentation that works in place, through NumPy
        tensor = origin.value.slot.name if origin.value else "the tensor"
        reader = origin.reader[0].event.record
        there = "before its next use" if reader.kind is not Kind.OP else f"before {placed(reader)}"
        evidence = f"{tensor} of {placed(case.record)} was equal, and changed {there}"
    elif _changed_while_idle(case) and (symptom := case.symptom) is not None:
        tensor = "" if symptom.record.kind in STATE_KINDS else f"{symptom.a.slot.name} of "
        evidence = f"{tensor}{placed(symptom.record)} was equal when last seen, and has changed"
    else:
        return None
    if case.sees_ops:
        return Cause(
            CauseKind.CORRUPTION, Confidence.LIKELY, f"{evidence}. No op wrote it.", _FIX, _SNIPPET
        )
    advice, commands = closer_look(case)
    evidence += ". No recorded module wrote it, but the ops were not recorded."
    return Cause(CauseKind.CORRUPTION, Confidence.LIKELY, evidence, f"{advice} {_FIX}", commands)


def _changed_while_idle(case: Case) -> bool:
    """State that was equal as the step began, and that no op of the step wrote."""
    symptom, birth = case.symptom, case.origin.birth
    is_state = birth is OriginKind.OBSERVED and (
        case.record.kind in STATE_KINDS or case.record.kind is Kind.UPDATE
    )
    if symptom is None or not (is_state or birth is OriginKind.INHERITED):
        return False
    if was_written(symptom.a) or was_written(symptom.b):
        return False
    if not all(side.has_every_op(case.step) for side in case.sides):
        return False
    if case.diff.hyperparameter_changes() or symptom.a.slot.shape != symptom.b.slot.shape:
        return False
    if is_state:
        return True  # all state was equal as the step began
    if _was_equal_state(case, symptom):
        return True
    # The op reads a weight through a view, so the module's own record names it.
    calls = (pair for pair in reversed(case.before) if pair.record.kind is Kind.INPUT)
    call = next((pair for pair in calls if pair.record.module == case.record.module), None)
    return call is not None and any(
        a.slot.role is Role.HELD and not was_written(a) and not was_written(b)
        for a, b in call.differing
    )


def _was_equal_state(case: Case, symptom: Symptom) -> bool:
    """One run still has the bits that a weight or a moment had in both as the step began."""
    known: list[set[int]] = []
    for side in case.sides:
        starting = (each for each in side.records(case.step) if each[0].phase is Phase.INIT)
        known.append(
            {
                digest
                for record, digests in chain(side.records(case.step - 1), starting)
                if record.kind in STATE_KINDS or record.kind is Kind.UPDATE
                for digest in digests[len(record.inputs) :]
            }
        )
    shared = (known[0] & known[1]) - {0}
    return (symptom.a.digest in shared) != (symptom.b.digest in shared)


def unfilled(case: Case) -> Cause | None:
    origin = case.origin
    if origin.birth is not OriginKind.UNWRITTEN or origin.reader is None:
        return None
    reader = subject(origin.reader[0].event.record)
    if not origin.is_garbage:
        return None
    return Cause(
        CauseKind.CORRUPTION,
        Confidence.LIKELY,
        f"{reader} read memory from {placed(case.record)} that no recorded op had filled.",
        "Fill the tensor. If a custom kernel does, mark that kernel so that it is recorded.",
        "buffer = torch.zeros(shape)  # in place of torch.empty",
    )
