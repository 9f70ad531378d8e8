"""What is passed beside the batch differs: a switch of the model's call, or the labels."""

from tracetui.trace.records import Kind, Level
from tracetui.trace.vocabulary import SlotName, ValueType

from ..facts import Facts
from ..ranking import Directness, Specificity, rule
from ..result import CauseKind, Evidence, Explanation, likely, shown
from .data import differing_input, is_in_data, last_suspects, what_differs


def _is_given_other_tensors(facts: Facts) -> bool:
    return facts.record.kind is not Kind.BATCH and facts.is_forward


@rule("call-option", Directness.ORIGIN, Specificity.FEW_FAULTS, _is_given_other_tensors)
def call_option(facts: Facts) -> Explanation | None:
    """A switch of the model's call, such as `use_cache`, decides what the next call is given."""
    entry = differing_input(facts)
    if entry is None or entry.record.kind is not Kind.INPUT or not is_in_data(facts):
        return None
    added = [entry.event.added(name) for name in (SlotName.TRAINING, SlotName.GRAD_ENABLED)]
    for a, b in entry.differing:
        is_switch = {a.slot.dtype, b.slot.dtype} == {ValueType.BOOL} and a not in added
        if is_switch and a.slot.name.isidentifier():
            differ = Evidence("arguments-differ", entry.record, changes=((a, b),))
            seen = Evidence("argument-set-differently", entry.record, change=(a, b))
            return likely(CauseKind.CONFIG, what_differs(facts), differ, seen)
    return None


@rule("labels", Directness.SURROUNDINGS, Specificity.FEW_FAULTS)
def labels(facts: Facts) -> Explanation | None:
    """Tensors that go to the loss and to no module."""
    seed = Evidence("hash-seed-differs", setting=facts.hash_seed) if facts.hash_seed else None
    if facts.symptom and facts.is_in_labels and facts.place.inputs_match is not True:
        target = Evidence("labels-differ", facts.symptom.record)
        return shown(CauseKind.DATA, target, seed or last_suspects(facts))
    if seed is None or facts.record.kind is not Kind.LOSS or facts.has_ops:
        return None
    if facts.diff.level is Level.STEP or any(p.record.kind is Kind.BATCH for p in facts.before):
        return None
    return likely(CauseKind.DATA, Evidence("outputs-equal"), seed)
