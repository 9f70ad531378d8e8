"""Give B's models the names of the matching models in A.

Ordinals follow the order of first use, which an extra eval pass or a resume can change.
"""

from collections import defaultdict
from dataclasses import dataclass, field

from tracetui.trace.records import Kind

from .events import Event


@dataclass
class _ModelSignature:
    layout: set[tuple[object, ...]] = field(default_factory=set)
    bits: set[tuple[object, ...]] = field(default_factory=set)


def match_model_names(a: list[Event], b: list[Event]) -> None:
    in_a, in_b = _models(a), _models(b)
    candidates = [
        (-len(model.bits & candidate.bits), name != other, name, other)
        for name, model in in_b.items()
        for other, candidate in in_a.items()
        if model.layout == candidate.layout
    ]
    names: dict[str | None, str] = {}
    for _, _, name, other in sorted(candidates):
        if name not in names and other not in names.values():
            names[name] = other
    for name in in_b:
        if name not in names and name in names.values():
            names[name] = f"{name} of B"
    for event in b:
        model = event.record.model
        if names.get(model, model) != model:
            event.record = event.record._replace(model=names[model])


def _models(events: list[Event]) -> dict[str, _ModelSignature]:
    found: dict[str, _ModelSignature] = defaultdict(_ModelSignature)
    for event in events:
        record = event.record
        if record.model is None or record.kind is Kind.OP:
            continue
        model, place = found[record.model], (record.module, record.name)
        if record.kind is Kind.STATE:
            model.layout.add((*place, *(slot.shape for slot in record.outputs)))
        tensors = (value.digest for value in event.values if value.is_tensor)
        model.bits.add((record.kind, record.phase, *place, *tensors))
    return {name: model for name, model in found.items() if model.layout}
