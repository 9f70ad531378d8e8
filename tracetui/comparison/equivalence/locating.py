"""Follows a difference that decides back to its first place, and says what it looks like."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from itertools import takewhile
from operator import add
from statistics import median

from tracetui.trace.records import Phase
from tracetui.trace.sketch import Sketch, margin_norm

from ..step.place import Place
from .distances import simplest
from .floors import SIDES
from .parameters import Gauged, added, copies
from .reading import Name
from .result import (
    NEAR,
    PARAMETER_QUANTITIES,
    THRESHOLD,
    Count,
    Difference,
    Grade,
    Hyperparameter,
    Measurement,
    Pattern,
    Quantity,
)
from .runs import SketchedRun
from .steps import MeasuredStep

JUDGED = Quantity.GRADIENT, Quantity.OUTPUT
FAR = 0.05
# A kernel may round more than noise does. What decides is not this many times further out for it.
GROWTH, MOST_FLOORS_PASSED = 1e4, 1e3
_LOCATING = {
    Quantity.DATA: Pattern.OTHER_DATA,
    Quantity.INPUT: Pattern.FORWARD,
    Quantity.OUTPUT: Pattern.FORWARD,
    Quantity.LOSS: Pattern.LOSS,
    Quantity.OUTPUT_GRADIENT: Pattern.BACKWARD,
    Quantity.INPUT_GRADIENT: Pattern.BACKWARD,
    Quantity.LOCAL_GRADIENT: Pattern.BACKWARD,
}


def locate(step: MeasuredStep) -> Difference:
    """Of a step in which something that decides is beyond rounding, or near to it."""
    return _with_rank(_located(step), step.gauge.floors.sides)


def _with_rank(found: Difference, sides: tuple[SketchedRun, SketchedRun]) -> Difference:
    """Where both runs have the same ranks, the one whose own tensor makes the difference."""
    (a, b), gaps = sides, {}
    if a.trace.world_size != b.trace.world_size:
        return found
    for rank in a.ranks.keys() & b.ranks.keys():
        ours, theirs = (_own_sketch(run, rank, found.first) for run in sides)
        if ours and theirs:
            size = max(ours.norm, margin_norm(ours.columns)) or 1.0
            gaps[rank] = margin_norm(ours.columns - theirs.columns) / size
        elif ours or theirs:
            gaps[rank] = math.inf
    least = min(max(gaps.values(), default=0) / 10, NEAR * (found.first.floor or 0))
    ranks = list(a.ranks) if a.trace.world_size == 1 else [r for r in gaps if gaps[r] > least]
    return replace(found, place=replace(found.place, rank=ranks[0])) if len(ranks) == 1 else found


def _own_sketch(run: SketchedRun, rank: int, of: Measurement) -> Sketch | None:
    module = of.model or "", of.module or ""
    if of.quantity in PARAMETER_QUANTITIES:
        reading = run.get(of.quantity, rank, Name(*module, of.tensor))
        return reading.sketch if reading else None
    boundaries = run.ranks[rank].boundaries
    alike = (boundaries[at] for at in boundaries if at[:3] == (of.quantity, module, of.tensor))
    sketches = [each.sketch for boundary in alike for each in boundary.calls.values()]
    return reduce(add, sketches) if sketches else None


def _located(step: MeasuredStep) -> Difference:
    beyond = [m for m in step.measurements if m.grade is Grade.BEYOND and not m.is_dismissed]
    near = [each for each in step.measurements if each.decides and each.grade is Grade.NEAR]
    deciding = [each for each in beyond if each.decides] or near
    kinds = [each for each in deciding if each.quantity is deciding[0].quantity]
    worst = max(kinds, key=lambda each: each.ratio or 0)
    if worst.quantity is Quantity.START:
        return _at(deciding[0], worst, Pattern.OTHER_WEIGHTS)
    furthest = max((each.ratio or 0 for each in kinds if each.floor), default=0.0)
    least = min(furthest / GROWTH, MOST_FLOORS_PASSED) if math.isfinite(furthest) else 0.0
    first = next((m for m in beyond if m.quantity in _LOCATING and (m.ratio or 0) >= least), None)
    are_equal = step.gradients and all((each.ratio or 0) < NEAR / 2 for each, _ in step.gradients)
    if worst.quantity is Quantity.UPDATE and (are_equal or first is None):
        found = _at(deciding[0], worst, Pattern.UPDATE, _common_scale(kinds))
        found = replace(found, settings=tuple(_other_hyperparameters(step.gauge.floors.sides)))
    elif first is not None and (term := _unsummed(step, first)):
        side = SIDES.index(term.terms.side) if term.terms else None
        found = _at(term, worst, Pattern.NOT_SUMMED, side=side)
    elif first is not None:
        pattern = Pattern.NOT_FINITE if math.isinf(first.distance) else _LOCATING[first.quantity]
        found = _at(first, worst, pattern, first.scale)
    else:
        found = _after_backward(step, worst)
    alike = [each for each in step.measurements if each.quantity is found.first.quantity]
    most = found.first.decides and 1 < len(kinds) >= 0.75 * len(alike)
    return replace(
        found,
        is_everywhere=most and worst.quantity in PARAMETER_QUANTITIES,
        counts=tuple(_counts(found.scale, step.gauge.floors.sides)),
    )


def _unsummed(step: MeasuredStep, first: Measurement) -> Measurement | None:
    """Terms that add up pass for right, until they meet a whole tensor. Where did they begin?"""
    before = step.measurements[: step.measurements.index(first)] if first.terms else []
    boundaries = (m for m in reversed(before) if m.quantity not in PARAMETER_QUANTITIES)
    terms = list(takewhile(lambda m: m.terms and m.phase is first.phase, boundaries))
    if not terms or terms[-1].terms is None:
        return None
    return step.revised(terms[-1], distance=terms[-1].terms.distance, is_dismissed=False)


def other_data(step: MeasuredStep) -> Difference | None:
    """Without a floor: other data leave no doubt, as they move everything by much."""
    deciding = [each for each in step.measurements if each.decides and each.quantity in JUDGED]
    data = (each for each in step.measurements if each.quantity is Quantity.DATA)
    first = next((each for each in data if each.distance > FAR), None)
    outputs = [each for each in step.measurements if each.quantity is Quantity.OUTPUT]
    if not (first and deciding) or median(each.distance for each in deciding) < FAR:
        return None
    if first.module is not None and outputs and outputs[0].distance < FAR / 10:
        return None
    worst = max(deciding, key=lambda each: each.distance)
    first, worst = (step.revised(m, floor=None, is_dismissed=False) for m in (first, worst))
    return _with_rank(_at(first, worst, Pattern.OTHER_DATA), step.gauge.floors.sides)


def _at(
    first: Measurement,
    deciding: Measurement,
    pattern: Pattern,
    scale: float | None = None,
    phase: Phase | None = None,
    side: int | None = None,
) -> Difference:
    module, tensor = first.module, first.tensor
    if first.is_padded:  # its rows count at every boundary, so none of them locates
        pattern, phase, module = Pattern.PADDED, Phase.FORWARD, None
    elif first.quantity in (Quantity.INPUT, Quantity.OUTPUT_GRADIENT):  # its caller computed it
        module, tensor = first.caller, f"{tensor} of {first.name}"
    elif first.quantity in PARAMETER_QUANTITIES and first.quantity is not Quantity.START:
        tensor = f"{tensor} {first.quantity.value}"
    place = Place(
        first.step, None, phase or first.phase, first.model, module, tensor, source=first.source
    )
    return Difference(
        place, first, deciding, pattern, scale, side=None if side is None else SIDES[side]
    )


def _after_backward(step: MeasuredStep, worst: Measurement) -> Difference:
    """The backward passes agree up to one factor, and the optimizer got other gradients."""
    least = THRESHOLD if worst.grade is Grade.BEYOND else NEAR
    apart = [each for each in step.gradients if (each[0].ratio or 0) >= least]
    first, sides = apart[0][0], step.gauge.floors.sides
    clearest = max((each for _, each in apart), key=_floors_in_margins)
    scale = _common_scale([each for each, _ in apart])
    for side, run in enumerate(sides):
        for each, gauged in apart:
            if not copies(gauged.unit, side, Quantity.GRADIENT, run):
                is_left_out = bool(copies(gauged.unit, side, Quantity.LOCAL_GRADIENT, run))
                phase = Phase.OPTIMIZER if is_left_out else Phase.BACKWARD
                return _at(each, worst, Pattern.MISSING_GRADIENT, None, phase, side)
            if holders := _holders_apart(gauged, side, run):
                if len(holders) == 1:
                    return _at(each, worst, Pattern.NOT_TIED, None, Phase.BACKWARD, side)
                return _at(each, worst, Pattern.NOT_REDUCED, None, Phase.REDUCE, side)
        if _is_not_cleared(step, clearest, side):
            return _at(first, worst, Pattern.NOT_CLEARED, None, Phase.BACKWARD, side)
    reduced = [each for each in step.measurements if each.quantity is Quantity.REDUCED_GRADIENT]
    wrong = next((each for each in reduced if each.grade is Grade.BEYOND), None)
    is_scaled = any(each.has_scaler for run in sides for each in run.ranks.values())
    is_by_ranks = any(each.of == "ranks" for each in _counts(scale, sides))
    is_distributed = any(run.trace.world_size > 1 for run in sides)
    changed = [side for side in (1, 0) if _is_changed(step, clearest, side)]
    are_handed_alike = not wrong and (bool(reduced) or is_distributed or step.factor == 1)
    if changed and (is_scaled or are_handed_alike) and (reduced or not is_by_ranks):
        only = changed[0] if len(changed) == 1 else None
        is_count = any(_counts(scale, sides))
        pattern = Pattern.CONSTANT_FACTOR if is_count else Pattern.CHANGED_GRADIENT
        return _at(first, worst, pattern, scale, Phase.OPTIMIZER, only)
    if not any(each.quantity is Quantity.LOCAL_GRADIENT for each in step.measurements):
        found = _at(first, worst, Pattern.CONSTANT_FACTOR if scale else Pattern.GRADIENT, scale)
        return replace(found, place=replace(found.place, phase=None, module=None))
    if scale is not None:
        in_reduce = is_distributed and (is_by_ranks or step.factor == 1)
        phase = Phase.REDUCE if in_reduce else Phase.BACKWARD
        found = _at(first, worst, Pattern.CONSTANT_FACTOR, scale, phase)
        before = _scale_handed_over(step, clearest) if changed else None
        if before is None or before == 1 or math.isclose(before, scale, rel_tol=0.01):
            return found
        return replace(found, scale=before, scale_left=scale)
    if is_distributed:
        return _at(wrong or first, worst, Pattern.REDUCE, None, Phase.REDUCE)
    return _at(first, worst, Pattern.GRADIENT, None, Phase.BACKWARD)


def _floors_in_margins(each: Gauged) -> float:
    """Before the reduce a gradient's norm is unknown, and its margins may be zero on paper."""
    return replace(each.a, is_norm_exact=False).distance(each.b) / (each.floor or math.inf)


def _holders_apart(gauged: Gauged, side: int, run: SketchedRun) -> set[tuple[int, ...]]:
    """The ranks whose copies of a weight had gradients of their own, and still have them."""
    unit = [each for each in gauged.unit if len(each.layout) == len(gauged.unit[0].layout)]
    found = copies(unit, side, Quantity.GRADIENT, run)
    final = [each.sums(Quantity.GRADIENT, run) for each in found]
    are_apart = any(final[0].distance(each) > THRESHOLD * (gauged.floor or 0) for each in final)
    stages = Quantity.LOCAL_GRADIENT, Quantity.REDUCED_GRADIENT
    were_apart = are_apart and all(len(copies(unit, side, each, run)) != 1 for each in stages)
    return {each.ranks for each in found} if were_apart else set()


def _is_changed(step: MeasuredStep, gauged: Gauged, side: int) -> bool:
    run, handed = step.gauge.floors.sides[side], step.gauge.handed_over(gauged.unit[:1], side)
    if handed is None:
        return False
    before = replace(handed[0].sums(handed[1], run), is_norm_exact=False)
    return before.distance((gauged.a, gauged.b)[side]) > NEAR * (gauged.floor or 0)


def _scale_handed_over(step: MeasuredStep, gauged: Gauged) -> float | None:
    """The factor before clipping, which hides a part of it."""
    found = []
    for side, run in enumerate(step.gauge.floors.sides):
        if (handed := step.gauge.handed_over(gauged.unit[:1], side)) is None:
            return None
        found.append(added([handed[0]], handed[1], run))
    a, b = found
    return a.multiple(b, (gauged.floor or 0) * a.magnitude / (gauged.a.magnitude or 1))


def _is_not_cleared(step: MeasuredStep, gauged: Gauged, side: int) -> bool:
    """The gradient is the other side's plus its own of the step before."""
    run = step.gauge.floors.sides[side]
    for copy in copies(gauged.unit[:1], side, Quantity.GRADIENT, run)[:1]:
        held = zip(copy.group, copy.ranks, strict=True)
        earlier = [run.earlier_gradients.get(rank, {}).get(part.stored) for part, rank in held]
        sketches = [each.sketch if each else None for each in earlier]
        if copy.views and any(sketches):
            mine, other = (gauged.b, gauged.a) if side else (gauged.a, gauged.b)
            fresh = mine.margins - [view.margin(sketches) for view in copy.views]
            left = replace(mine, margins=fresh, is_norm_exact=False).distance(other)
            return left < min(NEAR * (gauged.floor or 0), gauged.distance / NEAR)
    return False


def _common_scale(found: list[Measurement]) -> float | None:
    """One that most of them have: a tensor that is zero on paper has none."""
    scales = [each.scale for each in found if each.scale is not None]
    if not scales:
        return None
    error = NEAR * median(each.floor or 0 for each in found)
    typical = sorted(scales)[len(scales) // 2]
    alike = sum(math.isclose(each, typical, rel_tol=max(error, 1e-5)) for each in scales)
    return simplest(typical, error / NEAR) if alike >= 0.75 * len(found) else None


def _other_hyperparameters(sides: tuple[SketchedRun, SketchedRun]) -> Iterator[Hyperparameter]:
    """Switches such as `foreach` and `fused` change only the rounding."""
    a, b = (next(iter(run.ranks.values())).hyperparameters for run in sides)
    for name in (each for each in a if each in b and a[each] != b[each]):
        if all(
            isinstance(value, float | int) and not isinstance(value, bool)
            for value in a[name] | b[name]
        ):
            yield Hyperparameter(
                name, tuple(sorted(a[name], key=str)), tuple(sorted(b[name], key=str))
            )


def _counts(scale: float | None, sides: tuple[SketchedRun, SketchedRun]) -> Iterator[Count]:
    for name, run in zip(SIDES, sides, strict=True) if scale else ():
        passes = max(each.backward_passes for each in run.ranks.values())
        for of, number in ("ranks", run.trace.world_size), ("microbatches", passes):
            if number > 1 and scale in (number, 1 / number):
                yield Count(of, name, number)
