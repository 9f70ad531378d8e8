"""Whether a difference may be no more than other dropout masks."""

from tracetui.trace.records import Level

from .modules import enclosing
from .reading import BACKWARD, ModuleDraw
from .result import PARAMETER_QUANTITIES, Difference, Grade, Pattern, Quantity
from .runs import SketchedRun
from .steps import MeasuredStep


def other_masks(step: MeasuredStep, found: Difference) -> list[str]:
    """The modules that drew random numbers, if the difference may be no more than their masks."""
    a, b = ([d for s in run.ranks.values() for d in s.draws] for run in step.gauge.floors.sides)
    first, sides = found.first, step.gauge.floors.sides
    if any(run.trace.first_rank.header.level is Level.STEP for run in sides):
        is_open = found.pattern is not Pattern.OTHER_DATA and first.quantity is not Quantity.UPDATE
        draws = (
            is_open
            and not (found.scale and first.decides)
            and all(_draws_unseen(r, step.number) for r in sides)
        )
        return [model for model, _ in sorted(next(iter(sides[0].ranks.values())).outermost)] * draws
    if found.pattern is Pattern.NOT_SUMMED:
        return []
    if not (a and b) or first.quantity in (*PARAMETER_QUANTITIES, *BACKWARD, Quantity.DATA):
        return []
    if [each.evidence for each in a] == [each.evidence for each in b]:
        return []
    outputs = [each for each in step.measurements if each.quantity is Quantity.OUTPUT]
    agreed = {(m.model, m.module) for m in outputs if m.grade is Grade.WITHIN}
    agreed -= {(m.model, m.module) for m in outputs if m.grade is not Grade.WITHIN}
    position = step.positions[id(first)][1]

    def leads_there(draw: ModuleDraw) -> bool:
        is_inside = (first.model or "", found.place.module or "") in enclosing(draw.module)
        is_earlier = draw.position <= position and agreed.isdisjoint(enclosing(draw.module))
        return is_earlier and (is_inside or found.place.module is None)

    drawers = dict.fromkeys(module or model for model, module in (each.module for each in a))
    return list(drawers) if any(map(leads_there, a)) else []


def _draws_unseen(run: SketchedRun, number: int) -> bool:
    """At step level, all that shows is a generator that moves from one step to another."""
    other = SketchedRun(run.trace)
    other.open([each for each in (number + 1, number - 1) if each in run.steps][:1])
    states = [next(iter(each.ranks.values())).first_rng for each in (run, other)]
    return None not in states and states[0] != states[1]
