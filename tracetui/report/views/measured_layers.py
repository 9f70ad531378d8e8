"""The layer map under the `equivalent` guarantee: each layer's distances against their floors."""

from collections.abc import Sequence

from tracetui.comparison.equivalence.result import Measurement, Quantity

from ..measured_tree import MeasuredSteps, counted
from ..step_tree import furthest
from .layer_spread import Aspect, Layer, Layers

_ASPECTS = {
    **dict.fromkeys([Quantity.DATA, Quantity.OUTPUT, Quantity.LOSS], Aspect.OUTPUTS),
    **dict.fromkeys([Quantity.INPUT_GRADIENT, Quantity.LOCAL_GRADIENT], Aspect.GRADIENTS),
    **dict.fromkeys([Quantity.REDUCED_GRADIENT, Quantity.GRADIENT], Aspect.GRADIENTS),
    Quantity.UPDATE: Aspect.WEIGHTS,
}
# These show in their module's row only as the first place: other code made them.
_AS_FIRST = {
    Quantity.START: Aspect.WEIGHTS,
    Quantity.INPUT: Aspect.OUTPUTS,
    Quantity.OUTPUT_GRADIENT: Aspect.GRADIENTS,
}
ASPECT_NAMES = "outputs", "gradients", "updates"


class MeasuredLayers(Layers):
    """Its rows are in the order of the forward pass, so the loss is last."""

    def __init__(self, steps: MeasuredSteps) -> None:
        self._first = first = steps.first
        every = counted(each for step in steps.by_step.values() for each in step)
        shown = [each for each in every if each.quantity in _ASPECTS or each == first]
        several = len({each.model for each in shown if each.module is not None}) > 1
        placed = [(each, _layer_of(each, several)) for each in shown]
        layers = sorted(dict.fromkeys(it for _, it in placed), key=lambda it: it.prefix == "(loss)")
        rows = {layer: row for row, layer in enumerate(layers)}
        self._cells: dict[tuple[int, int, Aspect], list[Measurement]] = {}
        for each, layer in placed:
            key = each.step, rows[layer], (_ASPECTS | _AS_FIRST)[each.quantity]
            self._cells.setdefault(key, []).append(each)
        super().__init__(layers, next((rows[it] for each, it in placed if each == first), None))

    def cell(self, step: int, rows: Sequence[int]) -> list[Measurement | None]:
        """For each aspect of these layers together: the first place, or else the furthest."""
        found = (
            [each for row in rows for each in self._cells.get((step, row, aspect), ())]
            for aspect in Aspect
        )
        return [self._first if self._first in some else furthest(some) for some in found]


def _layer_of(each: Measurement, several_models: bool) -> Layer:
    if each.quantity in (Quantity.LOSS, Quantity.DATA):
        return Layer(None, None, "(loss)" if each.quantity is Quantity.LOSS else "(batch)")
    if each.module is None:
        return Layer(each.model, None, f"({each.model})")
    return Layer(each.model, each.module, f"{each.model}: " * several_models)
