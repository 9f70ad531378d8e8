"""The first release's traces of libraries that cut weights by hand, against later ones.

That release digested each piece by itself, under the name of its flat buffer, and counted some of
their updates several times. Its weights and gradients line up with no later ones.
"""

from tracetui.trace.records import Kind, Phase, Record, Role, Slot, Step
from tracetui.trace.vocabulary import SlotName

from .events import Event, StepSource, Value, events_of

_READ_ALIKE = (Kind.BATCH, Kind.LOSS, Kind.MARK)


def comparable_events(
    a: StepSource, step_a: Step, b: StepSource, step_b: Step
) -> tuple[list[Event], list[Event]] | None:
    """None unless they are such a pair. The later run's weights are unread in the earlier."""
    if (a.header.launch is None) == (b.header.launch is None):
        return None
    earlier, later = (step_a, step_b) if a.header.launch is None else (step_b, step_a)
    if not any(map(_is_piece, _slots(later))) or any(s.placement for s in _slots(earlier)):
        return None
    weights = [
        record
        for record in later.records
        if record.kind is Kind.STATE and record.phase is not Phase.INIT
        if any(slot.placement for slot in record.outputs)
    ]
    # It took each step of an inner optimizer for a step of the run.
    steps_agree = all(slot.name != SlotName.MASTER_WEIGHT for slot in _slots(later))
    ours, theirs = (
        events_of(source, step, lambda record: steps_agree and record.kind in _READ_ALIKE)
        + [_event(each, source) for each in weights]
        for source, step in ((a, step_a), (b, step_b))
    )
    return ours, theirs


def _slots(step: Step) -> list[Slot]:
    kept = (record for record in step.records if record.kind is not Kind.OP)
    return [slot for record in kept for slot in record.inputs + record.outputs]


def _is_piece(slot: Slot) -> bool:
    if slot.name == SlotName.MASTER_WEIGHT:
        return True
    placement = slot.placement
    return placement is not None and (placement.start is not None or placement.whole != slot.shape)


def _event(record: Record, source: StepSource) -> Event:
    role = Role.UNREAD if source.header.launch is None else Role.TENSOR
    slots = tuple(slot._replace(role=role) for slot in record.outputs)
    event = Event(record._replace(outputs=slots), source)
    event.values = [Value(slot, 0, True, event) for slot in slots]
    return event
