"""Which records are weights, whether their bits were read, and how many elements they have."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from tracetui.trace.records import Kind, Record, Role, Slot
from tracetui.trace.vocabulary import StateType, is_scaler_state, state_type

from ..step.events import Value

Name = tuple[str | None, str | None, str]  # model, module, tensor
_WEIGHTS = (StateType.PARAMETER, StateType.UNOWNED)


class Reading(Enum):
    READ = auto()
    META = auto()  # it has no bits here, but another rank may hold them
    EMPTY = auto()  # truly, or as the stand-in of a weight that is sharded elsewhere
    UNREAD = auto()
    UNPAIRED = auto()


@dataclass(slots=True)
class Weight:
    """What is known of one weight, over all ranks."""

    omitted: dict[Reading, str | None] = field(default_factory=dict)  # with the side
    parts: set[tuple[int, int]] = field(default_factory=set)  # elements, digest: copies count once
    whole: int = 0  # elements, where a placement says so
    has_changed: bool = False

    @property
    def elements(self) -> int:
        return max(self.whole, sum(elements for elements, _ in self.parts))


def is_weight(record: Record) -> bool:
    """A parameter or a tensor that an optimizer holds, and not a second name for one."""
    slot = record.outputs[0] if record.kind is Kind.STATE and record.outputs else None
    if slot is None or slot.role is Role.VALUE or is_scaler_state(record):
        return False
    return state_type(record, slot) in _WEIGHTS


def name_of(record: Record) -> Name:
    return record.model, record.module, record.name


def reading_of(slots: Sequence[Slot]) -> Reading:
    if any(slot.device == "meta" for slot in slots):
        return Reading.META
    if any(slot.role is Role.UNREAD for slot in slots):
        return Reading.UNREAD
    is_empty = all(slot.shape == (0,) and slot.placement is None for slot in slots)
    return Reading.EMPTY if is_empty else Reading.READ


def count_elements(weight: Weight, values: Sequence[Value]) -> None:
    whole = 0
    for value in values:
        elements, placement = math.prod(value.slot.shape), value.slot.placement
        if placement is None:
            weight.parts.add((elements, hash((value.slot.name, value.digest))))
            continue
        whole += math.prod(placement.whole)
        if elements and not any(placement.offsets) and not placement.start:
            weight.parts.add((math.prod(placement.whole), hash((value.slot.name, value.digest))))
    weight.whole = max(weight.whole, whole)


def spelled(name: Name, with_model: bool) -> str:
    model, module, tensor = name
    parts = model if with_model or module is None or not tensor else None, module, tensor
    return ".".join(filter(None, parts))
