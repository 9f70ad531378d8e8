"""Measures what decides in training: each parameter's starting value, gradient and update."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import NamedTuple

from tracetui.trace.records import Phase

from .distances import Sums, relative
from .floors import Floors, Reader
from .layouts import Group, View
from .pairing import Pairing
from .parts import elements
from .reading import SketchedTensor
from .result import NEAR, Measurement, Quantity
from .runs import SketchedRun, epsilon, lowest

FLIP_SIZE = 6.0  # Adam turns a gradient's sign into twice a typical element's update
FEWEST_ELEMENTS_TO_FLIP = 8
# A gradient that is zero on paper, as a key's bias has, is all rounding, and Adam magnifies it. Its
# size is up to the kernel, so the other side's may be this many times what the noise run shows.
KERNEL_ALLOWANCE = 5.0
LEAST_NOISE = 0.5, 0.002  # the relative floor that marks such a gradient, and such an update
_PHASES = {
    Quantity.START: Phase.INIT,
    Quantity.LOCAL_GRADIENT: Phase.BACKWARD,
    Quantity.REDUCED_GRADIENT: Phase.REDUCE,
    Quantity.GRADIENT: Phase.OPTIMIZER,
    Quantity.UPDATE: Phase.OPTIMIZER,
}


class Copy(NamedTuple):
    """One replica of a group of parts."""

    group: Group
    views: tuple[View, ...]
    ranks: tuple[int, ...]  # of each part

    def readings(self, quantity: Quantity, run: SketchedRun) -> list[SketchedTensor | None]:
        placed = zip(self.group, self.ranks, strict=True)
        return [run.get(quantity, rank, part.stored) for part, rank in placed]

    def sums(self, quantity: Quantity, run: SketchedRun) -> Sums:
        """A gradient that is absent is zero."""
        sketches = [each.sketch if each else None for each in self.readings(quantity, run)]
        held = [each for each in sketches if each is not None]
        margins = [(view.margin(sketches), view.size) for view in self.views]
        totals = sum(each.total for each in held), sum(each.squares for each in held)
        return Sums.of(margins, *totals, sum(each.nonfinite for each in held))


def copies(
    pairings: Sequence[Pairing], side: int, quantity: Quantity, run: SketchedRun
) -> list[Copy]:
    """Those that differ in their bits. Where no rank has the quantity, there are none."""
    found: dict[object, Copy] = {}
    for pairing in pairings:
        group, views = (pairing.a, pairing.b)[side], tuple(each[side] for each in pairing.layout)
        holders = [[r for r in part.ranks if run.get(quantity, r, part.stored)] for part in group]
        for at in range(max(map(len, holders))):
            copy = Copy(
                group, views, tuple(each[at % len(each)] if each else -1 for each in holders)
            )
            digests = tuple(each and each.digest for each in copy.readings(quantity, run))
            found.setdefault(digests, copy)
    return list(found.values())


def added(found: Sequence[Copy], quantity: Quantity, run: SketchedRun, factor: float = 1.0) -> Sums:
    """Their sum over the factor. Norms do not add up, so its own is only an estimate."""
    first, *rest = (each.sums(quantity, run) for each in found)
    margins = sum((each.margins for each in rest), first.margins)
    return Sums(margins, first.sizes, math.hypot(first.norm, *(r.norm for r in rest)), False).over(
        factor
    )


@dataclass(eq=False)
class Gauged:
    """A weight's quantity on both sides, with its distance and floor in absolute terms."""

    unit: Sequence[Pairing]  # the first is the one that is furthest apart
    quantity: Quantity
    a: Sums
    b: Sums
    floor: float | None

    @property
    def distance(self) -> float:
        return self.a.distance(self.b)

    def measurement(self, step: int) -> Measurement:
        distance, floor = relative(self.distance, self.floor, self.a, self.b)
        if bool(self.a.nonfinite) != bool(self.b.nonfinite):
            distance = math.inf
        elif self.a.nonfinite and self.quantity is Quantity.GRADIENT and floor is not None:
            floor = max(floor, distance, 1.0)  # both overflowed, which leaves nothing to judge
        is_apart = floor and distance >= NEAR * floor
        scale = self.a.multiple(self.b, self.floor) if is_apart and self.floor else None
        model, module, tensor = self.unit[0].a[0].stored
        decides = self.quantity in (Quantity.START, Quantity.GRADIENT, Quantity.UPDATE)
        about = step, _PHASES[self.quantity], self.quantity, model, module, tensor
        return Measurement(*about, distance, floor, decides, None if scale == 1 else scale)


class ParameterGauge:
    """Of the step that the runs have open."""

    def __init__(self, floors: Floors, units: Sequence[Sequence[Pairing]]) -> None:
        self.floors, self.units = floors, units
        self.unseen: list[tuple[int, Pairing]] = []  # a side whose optimizer got no such gradient

    def starts(self, new: Sequence[Sequence[Pairing]]) -> list[Gauged]:
        found = list(self._furthest(new, Quantity.START))
        for each in found:
            each.floor = epsilon(_dtype(each.unit)) / 2 * max(each.a.magnitude, each.b.magnitude)
        return found

    def gradients(self) -> list[Gauged]:
        found = self._widened(list(self._furthest(self.units, Quantity.GRADIENT)))
        seen = {pairing for each in found for pairing in each.unit}
        self.unseen = [each for each in self.unseen if each[1] not in seen]
        return found

    def local_gradients(self, factor: float) -> list[Gauged]:
        """What all backward passes on all ranks gave, with B's divided by the factor."""
        found, quantity = [], Quantity.LOCAL_GRADIENT
        for unit in self.units:
            alike = [each for each in unit if _form(each) == _form(unit[0])]
            a, b = (copies(alike, at, quantity, run) for at, run in enumerate(self.floors.sides))
            if a and b:
                readers = partial(added, a, quantity), partial(added, b, quantity, factor=factor)
                found.append(self._gauged(unit, quantity, readers))
        return self._widened(found)

    def reduced_gradients(self) -> list[Gauged]:
        """Where a side has reduced a gradient, and the other's is known at that point too."""
        found = []
        for unit in self.units:
            a, b = (self.handed_over(unit[:1], side) for side in (0, 1))
            if a and b and Quantity.REDUCED_GRADIENT in (a[1], b[1]):
                readers = partial(added, [a[0]], a[1]), partial(added, [b[0]], b[1])
                found.append(self._gauged(unit, Quantity.REDUCED_GRADIENT, readers))
        return self._widened(found)

    def handed_over(self, unit: Sequence[Pairing], side: int) -> tuple[Copy, Quantity] | None:
        """The gradient as backward and the reduce left it. None if the script reduces it."""
        for quantity in Quantity.REDUCED_GRADIENT, Quantity.LOCAL_GRADIENT:
            if len(found := copies(unit, side, quantity, self.floors.sides[side])) == 1:
                return found[0], quantity
        return None

    def updates(self, gradients: Sequence[Gauged]) -> list[Gauged]:
        """Also sets the drift with which the next step begins."""
        every = list(self._furthest(self.units, Quantity.UPDATE))
        measured = {each: each.floor or 0 for each in every}
        found = self._widened([each for each in every if each.a.magnitude or each.b.magnitude])
        weights = [_weights(each.unit[0].a, self.floors.sides[0]) for each in found]
        sizes = [elements(each.unit[0].a) for each in found]
        typical = math.hypot(*weights) / math.sqrt(sum(sizes) or 1)
        noisy = {g.unit[0] for g in gradients if (g.floor or 0) > g.a.magnitude / 50}
        excess = []
        for each, weight, size in zip(found, weights, sizes, strict=True):
            if each.floor is None:
                continue
            stored = epsilon(_dtype(each.unit)) / 4 * weight
            each.floor = max(each.floor, stored)
            distance, whole = each.distance, max(weight, typical * math.sqrt(size))
            excess.append(max(0.0, distance - 2 * max(measured[each], stored)) / (whole or 1.0))
            may_flip = size >= FEWEST_ELEMENTS_TO_FLIP or each.unit[0] in noisy
            if may_flip and distance >= NEAR * each.floor > 0:
                left = each.a.without_flips(each.b, FLIP_SIZE * each.a.norm / math.sqrt(size))
                each.floor *= distance / max(left, each.floor) if left < distance / 3 else 1
        self.floors.drift = math.hypot(self.floors.drift, *excess)
        return found

    def _furthest(self, units: Sequence[Sequence[Pairing]], quantity: Quantity) -> Iterator[Gauged]:
        """For each weight, the pair of replicas that is furthest apart."""
        for unit in units:
            found = []
            for pairing in unit:
                sides = list(enumerate(self.floors.sides))
                a, b = (copies([pairing], at, quantity, run) for at, run in sides)
                lacking = (at for at, found in enumerate((a, b)) if not found)
                if not (a or b) or any(self._is_unseen(pairing, quantity, at) for at in lacking):
                    continue
                a, b = a or [_absent(pairing, 0)], b or [_absent(pairing, 1)]
                for x, y in [(a[0], each) for each in b] + [(each, b[0]) for each in a[1:]]:
                    ordered = [pairing, *(each for each in unit if each is not pairing)]
                    readers = partial(x.sums, quantity), partial(y.sums, quantity)
                    found.append(self._gauged(ordered, quantity, readers))
            if found:
                yield max(
                    found, key=lambda each: (each.a.nonfinite + each.b.nonfinite, each.distance)
                )

    def _is_unseen(self, pairing: Pairing, quantity: Quantity, side: int) -> bool:
        """It has a gradient and moves, so the optimizer holds a copy or a flat piece of it."""
        run = self.floors.sides[side]
        moves = (
            each.sums(Quantity.UPDATE, run)
            for each in copies([pairing], side, Quantity.UPDATE, run)
        )
        has_local = bool(copies([pairing], side, Quantity.LOCAL_GRADIENT, run))
        is_unseen = quantity is Quantity.GRADIENT and has_local and any(e.magnitude for e in moves)
        self.unseen += [(side, pairing)] * is_unseen
        return is_unseen

    def _gauged(
        self, unit: Sequence[Pairing], quantity: Quantity, readers: tuple[Reader, Reader]
    ) -> Gauged:
        a, b = (read(run) for read, run in zip(readers, self.floors.sides, strict=True))
        assert a is not None and b is not None
        return Gauged(unit, quantity, a, b, self.floors.measured((a, b), readers))

    def _widened(self, found: list[Gauged]) -> list[Gauged]:
        """One tensor's floor is a rough sample, so none is taken to be below the typical one."""
        shares = [e.floor / e.a.magnitude for e in found if e.floor is not None and e.a.magnitude]
        # Whether Adam's update of a small tensor moves at all hangs on a few signs.
        is_update = any(each.quantity is Quantity.UPDATE for each in found)
        typical = (
            sorted(shares)[(len(shares) - 1) * (3 if is_update else 2) // 4] if shares else 0.0
        )
        unusual = max(10 * median(shares or [0.0]), LEAST_NOISE[is_update])
        for each in found:
            if each.floor is not None:
                each.floor *= KERNEL_ALLOWANCE if each.floor > unusual * each.a.magnitude else 1
                dtype = lowest([_dtype(each.unit), *[self.floors.precision] * (not is_update)])
                least = max(typical * each.a.magnitude, self.floors.least(each.a, dtype))
                each.floor = max(each.floor, least) * each.a.allowance
        return found


def _absent(pairing: Pairing, side: int) -> Copy:
    group = (pairing.a, pairing.b)[side]
    views = tuple(each[side] for each in pairing.layout)
    return Copy(group, views, tuple(part.ranks[0] for part in group))


def _form(pairing: Pairing) -> object:
    return [(view.of_rows, view.size) for view, _ in pairing.layout]


def _dtype(unit: Sequence[Pairing]) -> str:
    return lowest(part.start.dtype for part in (*unit[0].a, *unit[0].b))


def _weights(group: Group, run: SketchedRun) -> float:
    """Their norm at the end of the step."""
    ends = (run.ranks[p.ranks[0]].tables[Quantity.UPDATE].get(p.stored, p.start) for p in group)
    return math.hypot(*(each.sketch.norm for each in ends))
