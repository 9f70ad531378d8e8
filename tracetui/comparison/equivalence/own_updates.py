"""A side that updates its weights by hand: the gradients that it goes by are not recorded.

Its trace has at most what the backward passes left. The script may clip or divide that first,
and so may an optimizer inside its step.
"""

from collections.abc import Callable
from statistics import median

from .floors import Floors
from .reading import BACKWARD
from .result import Grade, Measurement, Quantity
from .runs import SketchedRun
from .steps import MeasuredStep

LARGEST_UPDATE_FLOOR = 1e-3  # above it, Adam could hide a gradient that was not clipped


def leave_to_updates(step: MeasuredStep) -> int | None:
    """Drops the gradients that differ for no other reason than this.

    Returns the side, if the updates cannot stand in for them.
    """
    sides = step.gauge.floors.sides
    by_hand = [side for side in (1, 0) if _updates_by_hand(sides[side])]
    updates = [each for each in step.measurements if each.quantity is Quantity.UPDATE]
    if not (by_hand and updates) or _agree([each for each, _ in step.gradients]):
        return None
    passes = *BACKWARD, Quantity.LOCAL_GRADIENT
    backward = [each for each in step.measurements if each.quantity in passes]
    is_alike = bool(backward) and _agree(backward) and step.factor == 1
    is_distributed = any(run.trace.world_size > 1 for run in sides)
    # `torch.autograd.grad` leaves none.
    has_none = any(not _has_gradients(sides[side]) for side in by_hand)
    if has_none or (is_alike and not is_distributed) or (_agree(backward) and _agree(updates)):
        step.measurements = [m for m in step.measurements if m.quantity is not Quantity.GRADIENT]
        step.gradients = []
        is_sensitive = median(each.floor or 0 for each in updates) < LARGEST_UPDATE_FLOOR
        return None if is_alike and is_sensitive else by_hand[0]
    return None


def with_gradients_as_used(measure: Callable[[], MeasuredStep], floors: Floors) -> MeasuredStep:
    """Where a side's optimizer changes its gradients into the other side's, those are measured."""
    drift, first = floors.drift, measure()
    if _are_close(first):
        return first
    drift_of_first = floors.drift
    for side in (each for each in (1, 0) if floors.sides[each].has(Quantity.CHANGED_GRADIENT)):
        runs = floors.sides[side], *(each.run for each in floors.open_noise if each.side == side)
        tables = [step.tables for run in runs for step in run.ranks.values()]
        given = [each[Quantity.GRADIENT] for each in tables]
        for each in tables:
            each[Quantity.GRADIENT] = each[Quantity.GRADIENT] | each[Quantity.CHANGED_GRADIENT]
        floors.drift = drift
        if _are_close(other := measure()):
            return other
        for each, table in zip(tables, given, strict=True):
            each[Quantity.GRADIENT] = table
    floors.drift = drift_of_first
    return first


def _are_close(step: MeasuredStep) -> bool:
    return all(each.grade in (Grade.WITHIN, Grade.UNJUDGED) for each, _ in step.gradients)


def _agree(found: list[Measurement]) -> bool:
    return all(each.is_dismissed or each.grade in (Grade.WITHIN, Grade.UNJUDGED) for each in found)


def _has_gradients(run: SketchedRun) -> bool:
    return run.has(Quantity.GRADIENT) or run.has(Quantity.LOCAL_GRADIENT)


def _updates_by_hand(run: SketchedRun) -> bool:
    if not run.trains or any(step.has_optimizer for step in run.ranks.values()):
        return False
    return any(
        (before := run.before[rank].get(name)) is not None and before.digest != after.digest
        for rank, step in run.ranks.items()
        for name, after in step.tables[Quantity.UPDATE].items()
    )
