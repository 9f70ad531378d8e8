"""Measures one step, and marks the differences that are on the way to nothing."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from .boundaries import CLOSE, BoundaryGauge, Order, Placed
from .flips import mark_rerouted_rows, with_moved_maxima
from .floors import Floors
from .modules import ModuleKeys, enclosing
from .pairing import Pairing
from .parameters import Gauged, ParameterGauge
from .reading import BACKWARD, Module
from .result import Grade, Measurement, Quantity
from .runs import SketchedRun

# A real difference fades on its way out, but not by this much within one module or into the loss.
FADING, FADING_INTO_LOSS = 30.0, 1e4


@dataclass
class MeasuredStep:
    number: int
    measurements: list[Measurement]  # in A's execution order
    gauge: ParameterGauge
    gradients: list[tuple[Measurement, Gauged]]  # in the order of the backward pass
    factor: float  # of B's backward passes, summed over ranks
    positions: dict[int, Order]  # of boundaries, by the measurement's id
    unmatched_outputs: list[str]  # in inference, those that ought to decide and cannot

    def revised(self, old: Measurement, **changes: Any) -> Measurement:
        new = replace(old, **changes)
        self.measurements = [new if each is old else each for each in self.measurements]
        return new

    def waive(self, is_waived: Callable[[str], bool]) -> None:
        def kept(each: Measurement) -> bool:
            return each.grade is Grade.WITHIN or not is_waived(each.name)

        self.measurements = list(filter(kept, self.measurements))
        self.gradients = [each for each in self.gradients if kept(each[0])]


def measure_step(
    number: int,
    floors: Floors,
    keys: ModuleKeys,
    units: Sequence[Sequence[Pairing]],
    new: Sequence[Sequence[Pairing]],
) -> MeasuredStep:
    """`new` are the weights that begin in this step."""
    a, gauge, edges = (
        floors.sides[0],
        ParameterGauge(floors, units),
        BoundaryGauge(floors, keys, number),
    )

    def order(each: Gauged) -> Order:
        part = each.unit[0].a[0]
        local = a.get(Quantity.LOCAL_GRADIENT, part.ranks[0], part.stored)
        return edges.order_of(part.ranks[0], local.position if local else -part.order[1], True)

    def measured(found: list[Gauged]) -> list[Measurement]:
        return [each.measurement(number) for each in found]

    placed = sorted(edges.measure(), key=lambda each: each.order)
    forward = [each for each in placed if each.site.quantity not in BACKWARD]
    mark_rerouted_rows(forward)
    trains = any(run.trains for run in floors.sides)
    unmatched = [] if trains else _let_outputs_decide(forward, a)
    backward = [(each.order, each.measurement) for each in placed if each.site.quantity in BACKWARD]
    backward += [(order(e), e.measurement(number)) for e in gauge.local_gradients(edges.factor)]
    backward.sort(key=lambda each: each[0])
    gradients = sorted(gauge.gradients(), key=order)
    of_gradients = measured(gradients)
    of_forward = list(_dismissing_forward(forward))
    measurements = [
        *measured(gauge.starts(new)),
        *of_forward,
        *_dismissing_backward(list(with_moved_maxima(backward, placed))),
        *measured(sorted(gauge.reduced_gradients(), key=order)),
        *of_gradients,
        *measured(gauge.updates(gradients)),
    ]
    positions = {id(m): each.order for m, each in zip(of_forward, forward, strict=True)}
    paired = list(zip(of_gradients, gradients, strict=True))
    return MeasuredStep(number, measurements, gauge, paired, edges.factor, positions, unmatched)


def _let_outputs_decide(forward: list[Placed], a: SketchedRun) -> list[str]:
    """Returns those that cannot. The result of A's last call must be among the others."""
    outermost = set().union(*(step.outermost for step in a.ranks.values()))
    sites = [
        s for step in a.ranks.values() for s in step.boundaries if s.quantity is Quantity.OUTPUT
    ]
    sites = [each for each in sites if each.module in outermost]
    # An index that was chosen from scores may flip, so it decides only where no score does.
    sites = [each for each in sites if each.is_float] or sites
    lacking = [each for each in sites if each.module == sites[-1].module][:1]
    resized = []
    for each in forward:
        if each.site in sites:
            lacking = [site for site in lacking if site[:3] != each.site[:3]]
            if each.is_resized and each.measurement.distance > CLOSE:
                resized.append(each.site)
            else:
                each.measurement = replace(each.measurement, decides=True)
    return [f"{site.tensor} of {site.module[1] or site.module[0]}" for site in lacking + resized]


def _module(each: Measurement) -> Module:
    return each.model or "", each.module or ""


def _fades(each: Measurement, later: Sequence[Measurement], fading: float = FADING) -> bool:
    limit = each.distance / fading
    return bool(later) and all(
        other.grade is Grade.WITHIN and max(other.distance, other.floor or 0) < limit
        for other in later
    )


def _dismissing_forward(placed: list[Placed]) -> Iterator[Measurement]:
    found = [each.measurement for each in placed]
    results: dict[Module, list[Measurement]] = {}
    # One number, such as a loss that a model returns, says little of what went into it.
    for output in (e for e in placed if e.site.quantity is Quantity.OUTPUT and e.site.width != 1):
        results.setdefault(output.site.module, []).append(output.measurement)
    losses = [each for each in found if each.quantity is Quantity.LOSS]
    last = [each for each in found if each.quantity is Quantity.OUTPUT][-1:]
    for each in found:
        if each.grade in (Grade.WITHIN, Grade.UNJUDGED) or each.decides:
            yield each
            continue
        outer = [results.get(module, []) for module in enclosing(_module(each))]
        fades = any(_fades(each, outputs) for outputs in outer)
        if each.quantity is Quantity.DATA:  # it may be the labels, which only the loss reads
            fades = _fades(each, [*last, *losses], 1) and (
                each.module is not None or _fades(each, losses, FADING_INTO_LOSS)
            )
        is_dismissed = fades or _fades(each, losses, FADING_INTO_LOSS)
        yield replace(each, is_dismissed=is_dismissed)


def _dismissing_backward(found: list[Measurement]) -> Iterator[Measurement]:
    results: dict[Module, list[Measurement]] = {}
    for each in found:
        if each.quantity is Quantity.INPUT_GRADIENT:
            results.setdefault(_module(each), []).append(each)
    local = [at for at, each in enumerate(found) if each.quantity is Quantity.LOCAL_GRADIENT]
    apart = [at for at in local if found[at].grade is not Grade.WITHIN]
    end = max(apart, default=-1) if local else len(found)
    for at, each in enumerate(found):
        if each.grade in (Grade.WITHIN, Grade.UNJUDGED) or each.quantity not in BACKWARD:
            yield each
            continue
        outer = (results.get(module, []) for module in enclosing(_module(each)))
        yield replace(each, is_dismissed=at > end or any(_fades(each, found) for found in outer))
