"""A tensor that goes from step to step, and is no parameter or buffer."""

from tracetui.comparison.step.origin import OriginKind
from tracetui.report.summary import Cause
from tracetui.trace.records import Kind, Phase, Record, Role

from ..result import CauseKind, Confidence
from .case import Case, Symptom, placed, was_written
from .data import is_target
from .starting import save_and_load

_SNIPPET = """\
self.register_buffer("carried", value)  # in a module, or else:
checkpoint["carried"] = carried  # when saving, and read it back on resume"""
_FIX = "Save it in the checkpoint: `state_dict()` holds no plain tensor."


def left_behind(case: Case) -> Cause | None:
    """A hidden state, a queue or a running mean that a resume lost."""
    symptom, restored = case.symptom, case.restored
    if not case.resumed or symptom is None or symptom.a.is_output:
        return None
    if case.origin.birth not in (OriginKind.INHERITED, OriginKind.ONE_SIDED, OriginKind.OBSERVED):
        return None
    what = f"{symptom.a.slot.name} of {placed(symptom.record)} differs"
    maker = _maker(case, symptom) if case.step == restored.first else None
    if maker is not None:
        evidence = (
            f"{what}. {case.original.name} carried it over from {placed(maker)} in step "
            f"{case.step - 1}, and {restored.name} did not restore it."
        )
        return Cause(CauseKind.STATE, Confidence.SHOWN, evidence, _FIX, _SNIPPET)
    is_inside = symptom.record.kind is Kind.OP and symptom.record.phase is not Phase.DATA
    is_rebuilt = (
        case.origin.birth is OriginKind.ONE_SIDED
        and (case.step, case.origin.side) == (restored.first, restored.name)
        and case.record.phase is Phase.DATA
        and not case.origin.pair.event.is_view
    )
    if symptom.a.slot.role is Role.HELD and case.step == restored.first:
        evidence = f"{what}, as {restored.name}'s first step begins."
        fix = "Save and load the `state_dict()` of that whole module, wrapper included."
        return Cause(CauseKind.STATE, Confidence.LIKELY, evidence, fix, save_and_load("module"))
    if not is_inside or is_target(case):
        return None
    if is_rebuilt:
        evidence = f"{what}. {restored.name} built it anew, with {placed(case.record)}."
    elif case.origin.birth is OriginKind.INHERITED and not was_written(symptom.a):
        evidence = f"{what}. It is older than this step, and in no module's `state_dict()`."
    else:
        return None
    return Cause(CauseKind.STATE, Confidence.LIKELY, evidence, _FIX, _SNIPPET)


def _maker(case: Case, symptom: Symptom) -> Record | None:
    """What gave the original run this very tensor, in the step before."""
    value = case.of(case.original, (symptom.a, symptom.b))
    if value is None or not value.digest:
        return None
    for record, digests in case.original.records(case.step - 1):
        if record.kind in (Kind.OP, Kind.OUTPUT) and value.digest in digests[len(record.inputs) :]:
            return None if record.phase is Phase.DATA else record
    return None
