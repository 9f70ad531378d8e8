"""Distance and floor along the model's depth in one step: forward, backward, then the optimizer."""

import math
from itertools import groupby
from typing import NamedTuple

from tracetui.comparison.equivalence.result import Measurement, Quantity
from tracetui.comparison.result import Status
from tracetui.trace.records import Phase

from ..measured_tree import MeasuredSteps, counted
from ..step_tree import furthest

_LEAST_DECADES = 2
_MOST_DECADES = 18
_UNDER_THE_FLOOR = 2  # decades, below which a distance says nothing more


class DepthPoint(NamedTuple):
    measured: Measurement  # of several that share a column: the first place, or else the furthest
    status: Status
    part: str  # "forward", "backward", "gradients", ...


class DepthProfile(NamedTuple):
    points: list[DepthPoint]
    low: int  # the powers of ten at the ends of the scale
    high: int

    def share(self, value: float) -> float:
        """A height from 0 to 1. Zero lies at the bottom, and infinity at the top."""
        power = math.log10(value) if value > 0 else self.low
        return min(max((power - self.low) / (self.high - self.low), 0.0), 1.0)

    def parts(self) -> list[tuple[str, range]]:
        """Each part's name, and its points."""
        runs = groupby(range(len(self.points)), lambda at: self.points[at].part)
        return [(name, range(own[0], own[-1] + 1)) for name, run in runs for own in [list(run)]]

    def place_of(self, wanted: Measurement | None) -> int | None:
        return next((at for at, each in enumerate(self.points) if each.measured == wanted), None)


def depth_profile(steps: MeasuredSteps, step: int, most: int) -> DepthProfile:
    """In about `most` points at most."""
    first, every = steps.first, steps.by_step.get(step, [])
    # What precedes the model is exact as a rule, and its floors would stretch the scale.
    left_out = {Phase.INIT, Phase.DATA} - {first.phase if first and first.step == step else None}
    shown = [each for each in counted(every) if each.phase not in left_out]
    parts: dict[str, list[Measurement]] = {}
    for each in shown:
        parts.setdefault(_part_of(each), []).append(each)
    stride = math.ceil(len(shown) / max(1, most - len(parts)))
    points = []
    for part, members in parts.items():
        for at in range(0, len(members), stride):
            some = members[at : at + stride]
            chosen = first if first in some else furthest(some)
            assert chosen is not None
            points.append(DepthPoint(chosen, steps.status_of(chosen), part))
    values = (value for each, _, _ in points for value in (each.distance, each.floor))
    powers = [math.log10(value) for value in values if value and math.isfinite(value)] or [-7.0]
    high = math.ceil(max(powers))
    low = max(min(math.floor(min(powers)), high - _LEAST_DECADES), high - _MOST_DECADES)
    if floors := [
        math.log10(each.floor or 1) for each, _, _ in points if 0 < (each.floor or 0) < math.inf
    ]:
        usual = sorted(floors)[len(floors) // 10]  # an input of integers has next to none
        low = max(low, min(math.floor(usual), high) - _UNDER_THE_FLOOR)
    return DepthProfile(points, low, high)


def leading_step(steps: MeasuredSteps) -> int:
    """The step of the first place beyond rounding, or else the first that was measured."""
    return steps.first.step if steps.first else min(steps.by_step)


def _part_of(each: Measurement) -> str:
    if each.phase is Phase.OPTIMIZER:
        return "updates" if each.quantity is Quantity.UPDATE else "gradients"
    return str(each.phase.value)
