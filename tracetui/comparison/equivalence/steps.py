"""Measures one step, and marks the differences that are on the way to nothing."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from .boundaries import BoundaryGauge, Order, Placed
from .floors import Floors
from .modules import ModuleKeys, enclosing
from .pairing import Pairing
from .parameters import Gauged, ParameterGauge
from .reading import BACKWARD, Module
from .result import Grade, Measurement, Quantity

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
    if not any(run.trains for run in floors.sides):
        _let_outputs_decide(forward, set().union(*(s.outermost for s in a.ranks.values())))
    backward = [(each.order, each.measurement) for each in placed if each.site.quantity in BACKWARD]
    backward += [(order(e), e.measurement(number)) for e in gauge.local_gradients(edges.factor)]
    backward.sort(key=lambda each: each[0])
    gradients = sorted(gauge.gradients(), key=order)
    of_gradients = measured(gradients)
    of_forward = list(_dismissing_forward([each.measurement for each in forward]))
    measurements = [
        *measured(gauge.starts(new)),
        *of_forward,
        *_dismissing_backward([each for _, each in backward]),
        *measured(sorted(gauge.reduced_gradients(), key=order)),
        *of_gradients,
        *measured(gauge.updates(gradients)),
    ]
    positions = {id(m): each.order for m, each in zip(of_forward, forward, strict=True)}
    paired = list(zip(of_gradients, gradients, strict=True))
    return MeasuredStep(number, measurements, gauge, paired, edges.factor, positions)


def _let_outputs_decide(forward: list[Placed], outermost: set[Module]) -> None:
    """An index that was chosen from scores may flip, so it decides only where no score does."""
    outputs = [
        e for e in forward if e.site.quantity is Quantity.OUTPUT and e.site.module in outermost
    ]
    for each in [each for each in outputs if each.site.is_float] or outputs:
        each.measurement = replace(each.measurement, decides=True)


def _module(each: Measurement) -> Module:
    return each.model or "", each.module or ""


def _fades(each: Measurement, later: Sequence[Measurement], fading: float = FADING) -> bool:
    limit = each.distance / fading
    return bool(later) and all(
        other.grade is Grade.WITHIN and max(other.distance, other.floor or 0) < limit
        for other in later
    )


def _dismissing_forward(found: list[Measurement]) -> Iterator[Measurement]:
    results: dict[Module, list[Measurement]] = {}
    for each in found:
        if each.quantity is Quantity.OUTPUT:
            results.setdefault(_module(each), []).append(each)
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
