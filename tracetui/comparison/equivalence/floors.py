"""The noise runs: which side each one disturbs, and how far it is from that side."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tracetui.job.traces import Trace
from tracetui.job.trainings import with_models
from tracetui.trace.errors import DamagedStep, TraceError
from tracetui.trace.sketch import margin_norm

from .distances import Sums
from .reading import SketchedTensor
from .result import Quantity
from .runs import SketchedRun, epsilon, lowest

SIDES = "A", "B"
MOST_STEPS_TO_PLACE = 3
# Reads a tensor from one side, or in the same way from a noise run of that side.
Reader = Callable[[SketchedRun], Sums | None]
# How far each tensor of a noise run is from a side's, relative to its norm. None if one lacks it.
Gaps = dict[object, float | None]
_LACKING = 50.0  # counts as much as a gap of a thousand times the other side's


@dataclass
class Noise:
    run: SketchedRun
    side: int
    gain: float = 1.0  # of its distances, to stand for a lower precision than it has
    is_open: bool = False  # it holds the step that is being measured


class Floors:
    def __init__(self, sides: tuple[SketchedRun, SketchedRun], noise: Sequence[Trace]) -> None:
        self.sides = sides
        self.noise = [_placed(each, sides) for each in noise]
        self.precision = "float32"
        self.best_side = 0  # to disturb
        self.is_too_fine = False
        # How much further apart the weights are than noise took them, relative to their norm.
        self.drift = 0.0

    @property
    def open_noise(self) -> list[Noise]:
        return [each for each in self.noise if each.is_open]

    def open(self, steps: tuple[Sequence[int], Sequence[int]], *, as_start: bool) -> None:
        """After the sides have opened these steps."""
        for each in self.noise:
            each.is_open = set(steps[each.side]) <= set(each.run.steps)
            try:
                each.run.open(steps[each.side] if each.is_open else (), as_start=as_start)
            except DamagedStep:
                each.is_open = False
        self.precision = lowest(side.precision for side in self.sides)
        best = max(self.sides, key=lambda side: (not side.is_compiled, epsilon(side.dtype)))
        self.best_side = self.sides.index(best)
        reached = max((epsilon(each.run.dtype) for each in self.open_noise), default=math.inf)
        self.is_too_fine = reached < epsilon(best.dtype)
        for each in self.open_noise:
            is_best = each.run.dtype == best.dtype
            each.gain = epsilon(self.precision) / epsilon(best.dtype) if is_best else 1.0

    def measured(self, sums: tuple[Sums, Sums], readers: tuple[Reader, Reader]) -> float | None:
        """How far the noise runs moved the tensor, as a root mean square. None if none has it."""
        moved = ((each, readers[each.side](each.run)) for each in self.open_noise)
        found = [each.gain * sums[each.side].distance(other) for each, other in moved if other]
        return math.hypot(*found) / math.sqrt(len(found)) if found else None

    def least(self, sums: Sums, dtype: str) -> float:
        """What storing the tensor rounds off, and what the steps before have added."""
        return math.hypot(epsilon(dtype) / 4 * sums.norm, self.drift * sums.magnitude)


def _placed(noise: Trace, sides: tuple[SketchedRun, SketchedRun]) -> Noise:
    """With the side that it is closer to: from the other, a bug would pass for noise."""
    if noise.first_rank.header.jitter is None:
        raise TraceError(f"{noise.path} is no noise trace: record it with --jitter")
    options = [
        Noise(SketchedRun(each), side)
        for each in with_models(noise.each_training)
        for side in (0, 1)
    ]
    gaps = [
        _gaps(SketchedRun(each.run.trace), SketchedRun(sides[each.side].trace)) for each in options
    ]
    possible = [(option, gap) for option, gap in zip(options, gaps, strict=True) if gap is not None]
    if not possible:
        raise TraceError(
            f"{noise.path} is the noise of neither run: it must have the ranks, the starting "
            "weights and the batch shapes of one of them"
        )

    def misfit(own: Gaps) -> float:
        """By ratios, so that a small bug in one tensor outweighs chance in many noisy ones."""
        total = 0.0
        for key, gap in own.items():
            least = min(other.get(key) or 1.0 for _, other in possible)
            total += _LACKING if gap is None else math.log(gap / least) ** 2
        return total

    return min(possible, key=lambda each: misfit(each[1]))[0]


def _gaps(noise: SketchedRun, side: SketchedRun) -> Gaps | None:
    """None if it cannot be this side's noise."""
    steps = sorted(set(noise.steps) & set(side.steps))[:MOST_STEPS_TO_PLACE]
    if noise.trace.world_size != side.trace.world_size or not steps:
        return None
    found: Gaps = {}
    for step in steps:
        try:
            noise.open([step])
            side.open([step])
        except DamagedStep:
            break
        if _identity(noise) != _identity(side) and step == steps[0]:
            return None
        for rank in side.ranks.keys() & noise.ranks.keys():
            ours, theirs = side.ranks[rank], noise.ranks[rank]
            pairs: dict[object, tuple[SketchedTensor | None, SketchedTensor | None]] = {
                (quantity, name): (side.get(quantity, rank, name), noise.get(quantity, rank, name))
                for quantity in (Quantity.GRADIENT, Quantity.UPDATE)
                for name in side.starts[rank]
            }
            for site, boundary in ours.boundaries.items():
                other = theirs.boundaries[site].calls if site in theirs.boundaries else {}
                pairs |= {(site, at): (each, other.get(at)) for at, each in boundary.calls.items()}
            found |= {(step, rank, s): None for s in theirs.boundaries.keys() - ours.boundaries}
            found |= {(step, rank, key): _gap(x, y) for key, (x, y) in pairs.items() if x or y}
    return found


def _gap(x: SketchedTensor | None, y: SketchedTensor | None) -> float | None:
    if not (x and y and x.dtype == y.dtype):
        return None
    a, b = x.sketch, y.sketch
    gap = max(margin_norm(a.columns - b.columns), margin_norm(a.rows - b.rows))
    return max(epsilon(x.dtype), min(1.0, gap / (a.norm or 1.0)))


def _identity(run: SketchedRun) -> object:
    """What jitter leaves alone."""
    return {
        rank: (
            {name: each.digest for name, each in run.starts[rank].items()},
            step.backward_passes,
            {
                site: [each.elements for each in boundary.calls.values()]
                for site, boundary in step.boundaries.items()
                if site.quantity is Quantity.DATA
            },
        )
        for rank, step in run.ranks.items()
    }
