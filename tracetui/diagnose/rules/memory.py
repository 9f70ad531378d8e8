"""Bits that no op of the step gave: overwritten, never filled, or carried over from before."""

from itertools import chain

from tracetui.comparison.step.origin import OriginKind
from tracetui.trace.records import STATE_KINDS, Kind, Phase, Record, Role

from .. import generators
from ..facts import Facts, Symptom, was_written
from ..generators import TORCH
from ..ranking import Directness, Specificity, rule
from ..result import CauseKind, Evidence, Explanation, likely, shown
from .data import draws_data, generator_in_use, is_in_data


@rule("unrecorded-write", Directness.ORIGIN, Specificity.MANY_FAULTS)
def unrecorded_write(facts: Facts) -> Explanation | None:
    origin, symptom = facts.origin, facts.symptom
    if origin.kind is OriginKind.GAP and origin.reader is not None:
        if facts.place.phase is Phase.DATA and generators.in_use(facts):
            return None  # an augmentation that works in place, through NumPy
        tensor, reader = (origin.value or origin.reader[0]).slot.name, origin.reader[0].event
        seen = Evidence("unrecorded-write", facts.record, tensor=tensor, reader=reader.record)
        return likely(CauseKind.CORRUPTION, seen)
    if symptom is None or facts.place.phase is Phase.INIT or not _changed_unused(facts, symptom):
        return None
    tensor, is_state = symptom.a.slot.name, symptom.record.kind in STATE_KINDS
    seen = Evidence("unrecorded-write", symptom.record, tensor=tensor, is_state=is_state)
    return likely(CauseKind.CORRUPTION, seen)


def _changed_unused(facts: Facts, symptom: Symptom) -> bool:
    """Whether it is state that was equal as the step began, and that no op of the step wrote."""
    is_state = facts.origin_is(OriginKind.OBSERVED) and _holds_state(facts.record)
    if not (is_state or facts.origin_is(OriginKind.INHERITED)):
        return False
    if was_written(symptom.a) or was_written(symptom.b):
        return False
    if not all(side.has_every_op(facts.step) for side in facts.sides):
        return False
    if facts.diff.hyperparameter_changes() or symptom.a.slot.shape != symptom.b.slot.shape:
        return False
    if is_state or _was_equal_state(facts, symptom):
        return True
    # The op reads a weight through a view, so the module's own record names it.
    calls = (pair for pair in reversed(facts.before) if pair.record.kind is Kind.INPUT)
    call = next((pair for pair in calls if pair.record.module == facts.record.module), None)
    held = (both for both in call.differing if both[0].slot.role is Role.HELD) if call else ()
    return any(not was_written(a) and not was_written(b) for a, b in held)


def _holds_state(record: Record) -> bool:
    return record.kind in STATE_KINDS or record.kind is Kind.UPDATE


def _was_equal_state(facts: Facts, symptom: Symptom) -> bool:
    """Whether one run still has the bits that a weight or moment had in both as the step began."""
    known: list[set[int]] = []
    for side in facts.sides:
        starting = (each for each in side.records(facts.step) if each[0].phase is Phase.INIT)
        records = chain(side.records(facts.step - 1), starting)
        known.append({x for r, bits in records if _holds_state(r) for x in bits[len(r.inputs) :]})
    shared = (known[0] & known[1]) - {0}
    return (symptom.a.digest in shared) != (symptom.b.digest in shared)


@rule("unfilled-memory", Directness.ORIGIN, Specificity.MANY_FAULTS, lambda f: f.origin.is_garbage)
def unfilled_memory(facts: Facts) -> Explanation | None:
    if (reader := facts.origin.reader) is None:
        return None
    seen = Evidence("unfilled-memory-read", facts.record, reader=reader[0].event.record)
    return likely(CauseKind.CORRUPTION, seen)


@rule("carried-tensor", Directness.STATE, Specificity.ANY_FAULT, lambda f: f.is_resumed)
def carried_tensor(facts: Facts) -> Explanation | None:
    """A hidden state, a queue or a running mean that a resume lost."""
    symptom, origin = facts.symptom, facts.origin
    if symptom is None or symptom.a.is_output:
        return None
    if not facts.origin_is(OriginKind.INHERITED, OriginKind.ONE_SIDED, OriginKind.OBSERVED):
        return None
    record, tensor = symptom.record, symptom.a.slot.name
    is_first_step = facts.step == facts.restored.first
    if is_first_step and (maker := _maker(facts, symptom)) is not None:
        seen = Evidence("carried-tensor-differs", record, tensor=tensor, made_by=maker)
        # A batch that was drawn a step ahead is lost together with the generator's place.
        is_given = record.kind is Kind.INPUT and is_in_data(facts)
        if is_given and generators.differs(facts, TORCH, facts.step) and draws_data(facts):
            return likely(CauseKind.STATE, seen, *generator_in_use(facts, TORCH))
        return shown(CauseKind.STATE, seen)
    if is_first_step and symptom.a.slot.role is Role.HELD:
        return likely(CauseKind.STATE, Evidence("module-tensor-differs", record, tensor=tensor))
    if record.kind is not Kind.OP or record.phase is Phase.DATA or facts.is_in_labels:
        return None
    is_own = is_first_step and facts.is_one_sided and origin.side == facts.restored.name
    if is_own and facts.record.phase is Phase.DATA and not origin.pair.event.is_view:
        seen = Evidence("carried-tensor-differs", record, tensor=tensor, rebuilt_by=facts.record)
        return likely(CauseKind.STATE, seen)
    if origin.kind is OriginKind.INHERITED and not was_written(symptom.a):
        return likely(CauseKind.STATE, Evidence("carried-tensor-differs", record, tensor=tensor))
    return None


def _maker(facts: Facts, symptom: Symptom) -> Record | None:
    """What gave the original run this very tensor, in the step before."""
    value = facts.value_in(facts.original, (symptom.a, symptom.b))
    if value is None or not value.digest:
        return None
    for record, digests in facts.original.records(facts.step - 1):
        if record.kind in (Kind.OP, Kind.OUTPUT) and value.digest in digests[len(record.inputs) :]:
            return None if record.phase is Phase.DATA else record
    return None
