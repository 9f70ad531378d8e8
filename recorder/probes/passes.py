"""The records of a forward pass that is no module call: a method, a transform or a function."""

from typing import Any

import torch

from tracetui.trace.records import Kind, Level, Phase
from tracetui.trace.vocabulary import SlotName, numbered

from ..buffer.records import OpenRecord, OpenSlot, flag_slot
from ..core.loop import ModuleCall
from ..core.session import Session
from ..fingerprint import context

# An enum's member is slow to look up.
_OUTPUT, _FORWARD, _STEP = Kind.OUTPUT, Phase.FORWARD, Level.STEP


def rng_state() -> OpenSlot:
    return context.generator_state(SlotName.RNG, context.default_generators())


def read_inputs(
    session: Session, arguments: dict[str, object], *, training: bool
) -> list[OpenSlot]:
    slots = [slot for name, each in arguments.items() for slot in session.reader.read(name, each)]
    flags = (
        flag_slot(SlotName.TRAINING, training),
        flag_slot(SlotName.GRAD_ENABLED, torch.is_grad_enabled()),
    )
    return [*slots, *flags, rng_state()]


def input_record(call: ModuleCall, slots: list[OpenSlot]) -> OpenRecord:
    record = call.record(Kind.INPUT, Phase.DATA, Level.STEP, nested=False)
    record.inputs = slots
    return record


def output_record(
    session: Session, call: ModuleCall, result: object, *, at_boundary: bool = False
) -> OpenRecord:
    record = call.record(_OUTPUT, _FORWARD, _STEP)
    results: Any = result if type(result) in (tuple, list) else (result,)
    if sketcher := session.reader.sketcher:
        sketcher.reads_results = call.parent is None and not session.loop.has_trained
    for at, value in enumerate(results):
        name = numbered(SlotName.OUTPUT, at)
        record.outputs += session.reader.read(name, value, at_boundary=at_boundary)
    if sketcher:
        sketcher.reads_results = False
    return record
