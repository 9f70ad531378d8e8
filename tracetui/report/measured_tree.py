"""Under the `equivalent` guarantee, the steps' statuses and a step's tree: a row a measurement."""

import math
from collections.abc import Iterable
from itertools import groupby

from tracetui.comparison.equivalence.result import (
    PARAMETER_QUANTITIES,
    Equivalence,
    Grade,
    Measurement,
    Quantity,
)
from tracetui.comparison.result import Status, Stretch
from tracetui.trace.records import Phase

from .equivalence.words import amount, factor, times
from .step_tree import furthest, group_node, layer_node, layers_of, most_severe
from .summary import Node, NodeKind

MOST_FLOORS = 1e6  # where a bar is full
_STATUSES = {
    Grade.WITHIN: Status.WITHIN,
    Grade.NEAR: Status.NEAR,
    Grade.BEYOND: Status.BEYOND,
    Grade.UNJUDGED: Status.MEASURED,
}
_SECTIONS = {Quantity.GRADIENT: "gradients", Quantity.UPDATE: "updates"}


class MeasuredSteps:
    """The measurements by step. Ranks are added up, so one tree stands for all of them."""

    def __init__(self, found: Equivalence) -> None:
        self.first = found.difference.first if found.difference else None
        self.by_step: dict[int, list[Measurement]] = {}
        for each in found.measurements:
            self.by_step.setdefault(each.step, []).append(each)

    def status_of(self, each: Measurement) -> Status:
        if each == self.first:
            return Status.ORIGIN
        return Status.NOTE if each.is_dismissed else _STATUSES[each.grade]

    def stretches(self) -> tuple[Stretch, ...]:
        found: list[Stretch] = []
        for step in sorted(self.by_step):
            status, start = self._status_of_step(step), step
            if found and (found[-1].stop, found[-1].status) == (step, status):
                start = found.pop().start
            found.append(Stretch(start, step + 1, status))
        return tuple(found)

    def _status_of_step(self, step: int) -> Status:
        """By what decides: a boundary beyond rounding that leads to nothing is no finding."""
        every = self.by_step[step]
        deciding = [each for each in every if each.decides or each == self.first]
        return most_severe({self.status_of(each) for each in deciding or every})

    def tree(self, step: int) -> Node:
        measured = self.by_step[step]
        several_models = len({each.model for each in measured if each.module is not None}) > 1
        phases = []
        for phase, members in groupby(measured, lambda each: each.phase):
            children: list[Node] = []
            for section, group in groupby(members, _section_of):
                leaves = [(each.model, each.module, self._leaf(each)) for each in group]
                layers = layers_of(leaves, several_models)
                children += [layer_node(section, "", layers)] if section else layers
            phases.append(group_node(NodeKind.PHASE, phase.value, children))
        status, worst = self._status_of_step(step), furthest(each.measured for each in phases)
        return Node(NodeKind.STEP, f"step {step}", status, tuple(phases), measured=worst)

    def _leaf(self, each: Measurement) -> Node:
        facts = {
            "distance": amount(each.distance),
            "floor": None if each.floor is None else amount(each.floor),
            "floors": None if each.ratio is None else times(each.ratio),
            "scale": None if each.scale is None else factor(each.scale),
            "source": each.source,
        }
        known = tuple((name, text) for name, text in facts.items() if text)
        return Node(NodeKind.RECORD, _label(each), self.status_of(each), (), known, measured=each)


def _section_of(each: Measurement) -> str | None:
    return _SECTIONS.get(each.quantity) if each.phase is Phase.OPTIMIZER else None


def _label(each: Measurement) -> str:
    if each.quantity in PARAMETER_QUANTITIES:
        return f"{each.tensor} {each.quantity.value}"
    return each.tensor or each.quantity.value


def floors_share(ratio: float) -> float:
    """A distance in floors on a log scale, from 0 for a tenth of one to 1 for a million."""
    return math.log10(10 * min(max(ratio, 0.1), MOST_FLOORS)) / math.log10(10 * MOST_FLOORS)


def against_floor(each: Measurement) -> str:
    """Such as "0.52% / 1.3e-07 = 40,000x"."""
    if each.floor is None or each.ratio is None:
        return amount(each.distance)
    return f"{amount(each.distance)} / {amount(each.floor)} = {in_floors(each.ratio)}"


def in_floors(ratio: float) -> str:
    """At most seven characters."""
    if math.isinf(ratio):
        return "inf"
    return f"{times(ratio)}x" if ratio < 99_500 else f"{ratio:.0e}x".replace("e+0", "e")


def counted(measurements: Iterable[Measurement]) -> list[Measurement]:
    """Those that a picture shows: a tensor that is only laid out differently would be a spike."""
    return [each for each in measurements if not each.is_dismissed]
