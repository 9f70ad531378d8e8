"""Where data enters a model, which is a loader's batch or an outermost call, and its suspects."""

from enum import Enum

from tracetui.comparison.step.align import Pair
from tracetui.comparison.step.events import Value
from tracetui.trace.records import Kind, Level, Phase, Record, Role
from tracetui.trace.vocabulary import SlotName

from . import generators
from .facts import Facts, fact
from .history import History
from .result import Evidence


class DataSuspect(str, Enum):
    POSITION = "position"
    PYTHON_RANDOM = "python-random"
    NUMPY_RANDOM = "numpy-random"
    GENERATOR_OBJECT = "generator-object"
    FILE_ORDER = "file-order"
    SET_ORDER = "set-order"


def unknown_source(facts: Facts) -> Evidence:
    """What is left to suspect when no generator that the traces hold explains the data."""
    seeds = (side.trace.fingerprint.get("env.PYTHONHASHSEED") for side in facts.sides)
    possible = {
        DataSuspect.POSITION: facts.is_resumed,
        DataSuspect.PYTHON_RANDOM: generators.differs(facts, SlotName.PYTHON_RNG, facts.step),
        DataSuspect.NUMPY_RANDOM: generators.differs(facts, SlotName.NUMPY_RNG, facts.step),
        DataSuspect.SET_ORDER: not all(str(seed).isdecimal() for seed in seeds),
    }
    suspects = tuple(each for each in DataSuspect if possible.get(each, True))
    return Evidence("data-source-unknown", suspects=suspects, has_workers=has_workers(facts))


def has_workers(facts: Facts) -> bool:
    return any(side.trace.fingerprint.get("loader.num_workers") for side in facts.sides)


@fact
def differing_input(facts: Facts) -> Pair | None:
    """The batch, or else the outermost call, that first differs."""
    for pair in facts.onward:
        if _is_model_input(pair.record) and any(is_passed(a) for a, _ in pair.differing):
            return pair
    return None


def is_passed(value: Value) -> bool:
    """Whether it is a tensor that the call was given, and not the module's own."""
    return value.is_tensor and value.slot.role is not Role.HELD


def _is_model_input(record: Record) -> bool:
    return record.kind is Kind.BATCH or (record.kind is Kind.INPUT and not record.nested)


def inputs_in(side: History, step: int, like: Record) -> set[tuple[int, ...]]:
    """The digests of each batch, or of each outermost call's tensors, in one step."""
    return {
        tuple(
            digest
            for slot, digest in zip((*record.inputs, *record.outputs), digests, strict=True)
            if slot.role is Role.TENSOR
        )
        for record, digests in side.records(step)
        if _is_model_input(record) and (record.kind, record.model) == (like.kind, like.model)
    }


@fact
def is_in_data(facts: Facts) -> bool:
    """Whether the data is at fault, and not something else that runs in the data phase."""
    if facts.place.phase is not Phase.DATA:
        return False
    return not (_is_the_ops_doing(facts) or _bypasses_inputs(facts) or _may_be_an_output(facts))


def _is_the_ops_doing(facts: Facts) -> bool:
    """Preprocessing can race, follow the thread count or use a lost counter, like any other op."""
    if not (facts.is_computed and any(slot.role is Role.TENSOR for slot in facts.record.inputs)):
        return False
    return not facts.arguments or (facts.is_resumed and not generators.in_use(facts))


def _bypasses_inputs(facts: Facts) -> bool:
    """A weight, table or mask that is made before the call, and that no argument brings in."""
    if facts.record.kind is not Kind.OP:
        return False
    entry = differing_input(facts)
    for pair in facts.onward:
        record, inputs = pair.record, pair.differing_tensors(outputs=False)
        if pair is entry or (record.kind is Kind.LOSS and pair.differing):  # or the labels
            return False
        if any(a.slot.role is Role.HELD for a, _ in inputs):
            return True
        if inputs and record.phase is Phase.FORWARD and record.module:
            return entry is None
    return False


def _may_be_an_output(facts: Facts) -> bool:
    """Step level holds no model's output, and one model may feed the next."""
    if facts.diff.level is not Level.STEP or facts.record.kind is not Kind.INPUT:
        return False
    calls = (pair.record for pair in facts.before if pair.record.kind is Kind.INPUT)
    return any(call.model != facts.record.model for call in calls)
