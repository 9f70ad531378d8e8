"""The same code ran on other kernels: another precision, compiler, backend or autotuned choice."""

import re

from tracetui.comparison.step.align import one_side
from tracetui.trace.records import Kind, Phase, Role
from tracetui.trace.vocabulary import RecordName

from ..facts import Facts, name_of
from ..ranking import Directness, Specificity, rule
from ..result import CauseKind, Evidence, Explanation, likely, shown

_FUSED_ATTENTION = ("scaled_dot_product", "_native_multi_head", "_transformer_encoder_layer")
_COMPILED = re.compile(rf"{RecordName.COMPILED_GRAPH}|(cpp|triton_\w{{3}})_fused")


@rule("precision", Directness.INPUT, Specificity.ONE_FAULT)
def precision(facts: Facts) -> Explanation | None:
    symptom, record = facts.symptom, facts.record
    if symptom is not None and _are_other_floats(symptom.a.slot.dtype, symptom.b.slot.dtype):
        seen = Evidence("dtypes-differ", symptom.record, a=symptom.a, b=symptom.b)
        return shown(CauseKind.CONFIG, seen)
    dtypes = [s.dtype for s in (*record.inputs, *record.outputs) if s.role is not Role.VALUE]
    is_cast = record.name == "aten._to_copy" and _are_other_floats(*dtypes[:2])
    if facts.is_one_sided and is_cast and record.phase is not Phase.DATA:
        seen = Evidence(
            "extra-cast", record, side=facts.origin.side, from_dtype=dtypes[0], to_dtype=dtypes[1]
        )
        return likely(CauseKind.CONFIG, seen)
    return None


def _are_other_floats(*dtypes: str) -> bool:
    return len(set(dtypes)) == 2 and all("float" in dtype for dtype in dtypes)


@rule("compilation", Directness.KERNEL, Specificity.ONE_FAULT, lambda f: f.is_one_sided)
def compilation(facts: Facts) -> Explanation | None:
    a, b = (
        any(_COMPILED.match(event.record.name) for event in one_side(facts.diff.pairs, side))
        for side in (0, 1)
    )
    if a == b:
        return None
    return likely(CauseKind.CONFIG, Evidence("compiled-in-one-run", side="A" if a else "B"))


@rule("attention-backend", Directness.KERNEL, Specificity.FEW_FAULTS, lambda f: f.is_one_sided)
def attention_backend(facts: Facts) -> Explanation | None:
    place = facts.record.module, facts.record.phase
    fused = [
        pair
        for pair in facts.diff.pairs
        if not pair.is_shared and (pair.record.module, pair.record.phase) == place
        if any(name in pair.record.name for name in _FUSED_ATTENTION)
    ]
    a, b = (next((event.record for event in one_side(fused, side)), None) for side in (0, 1))
    if facts.record.kind is not Kind.OP or (a and (a.name, a.source)) == (b and (b.name, b.source)):
        return None
    return likely(CauseKind.CONFIG, Evidence("attention-backends-differ", a=a, b=b))


@rule("kernel-choice", Directness.KERNEL, Specificity.FEW_FAULTS, lambda f: f.is_computed)
def kernel_choice(facts: Facts) -> Explanation | None:
    if any(name_of(both) != "config" for both in facts.arguments):
        return None
    if facts.origin.pair.ran_other_kernels:
        return shown(CauseKind.CONFIG, Evidence("kernels-differ", facts.record))
    if facts.arguments:
        seen = Evidence("kernels-differ", facts.record, config=facts.arguments[0])
        return shown(CauseKind.CONFIG, seen)
    return None
