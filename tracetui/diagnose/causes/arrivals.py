"""Where data enters a model: a loader's batch, or the arguments of an outermost call."""

from tracetui.comparison.step.align import Pair
from tracetui.comparison.step.events import Value
from tracetui.trace.records import Kind, Level, Phase, Record, Role

from .case import Case
from .history import History


def first_arrival(case: Case) -> Pair | None:
    """The batch, or else the outermost call, that first differs."""
    for pair in case.diff.pairs[case.origin.pair.position :]:
        if _is_arrival(pair.record) and any(is_given(a) for a, _ in pair.differing):
            return pair
    return None


def is_given(value: Value) -> bool:
    return value.is_tensor and value.slot.role is not Role.HELD


def _is_arrival(record: Record) -> bool:
    return record.kind is Kind.BATCH or (record.kind is Kind.INPUT and not record.nested)


def goes_around_the_inputs(case: Case) -> bool:
    """A weight, table or mask that is made before the call, and that no argument brings in."""
    if case.record.kind is not Kind.OP:
        return False
    arrival = first_arrival(case)
    for pair in case.diff.pairs[case.origin.pair.position :]:
        record, inputs = pair.record, pair.differing_tensors(outputs=False)
        if pair is arrival or (record.kind is Kind.LOSS and pair.differing):  # or the labels
            return False
        if any(a.slot.role is Role.HELD for a, _ in inputs):
            return True
        if inputs and record.phase is Phase.FORWARD and record.module:
            return arrival is None
    return False


def may_come_from_a_model(case: Case) -> bool:
    """Step level holds no model's output, and one model may feed the next."""
    record = case.record
    if case.diff.level is not Level.STEP or record.kind is not Kind.INPUT:
        return False
    calls = (pair.record for pair in case.before if pair.record.kind is Kind.INPUT)
    return any(call.model != record.model for call in calls)


def arrivals_in(side: History, step: int, like: Record) -> set[tuple[int, ...]]:
    return {
        tuple(
            digest
            for slot, digest in zip((*record.inputs, *record.outputs), digests, strict=True)
            if slot.role is Role.TENSOR
        )
        for record, digests in side.records(step)
        if _is_arrival(record) and (record.kind, record.model) == (like.kind, like.model)
    }
