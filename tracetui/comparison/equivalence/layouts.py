"""How two sides lay out one weight: which of their margins hold the same sums.

A weight that is transposed, fused, stacked or cut by hand keeps at least one margin, and often
both once its pieces are moved to their offsets.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, permutations
from typing import NamedTuple

import numpy as np

from tracetui.trace.sketch import FREQUENCIES, Margin, Sketch, margin_norm, phases

from .reading import Name, SketchedTensor
from .runs import epsilon

MOST_PIECES_PERMUTED = 4
SUMMING_ERROR = 1e-5  # of a sketch itself, relative
SIMILAR = 0.15  # gradients whose directions are this close are of one parameter


@dataclass(frozen=True, eq=False)
class Part:
    """A parameter, or a piece of one, and the ranks that hold it alike."""

    name: Name
    stored: Name  # under which its records are: another name, if it is tied
    ranks: tuple[int, ...]
    start: SketchedTensor
    gradient: Sketch | None  # its first
    order: tuple[int, int]  # in which the modules ran

    @property
    def elements(self) -> int:
        return self.start.sketch.height * self.start.sketch.width

    @property
    def is_alias(self) -> bool:
        return self.name != self.stored


Group = tuple[Part, ...]


def is_constant(sketch: Sketch) -> bool:
    """Zeros and ones say nothing of which parameter they are, or of its layout."""
    spread = sketch.squares * sketch.height * sketch.width
    return math.isclose(sketch.total**2, spread, rel_tol=SUMMING_ERROR)


class View(NamedTuple):
    """One margin of a group, with each part at its offset."""

    of_rows: bool
    offsets: tuple[int, ...]
    size: int

    def margin(self, sketches: Sequence[Sketch | None]) -> Margin:
        total = np.zeros(FREQUENCIES, np.complex128)
        for sketch, offset in zip(sketches, self.offsets, strict=True):
            if sketch is not None:
                margin = sketch.rows if self.of_rows else sketch.columns
                total += margin * phases(offset) if offset else margin
        return total


Layout = tuple[tuple[View, View], ...]  # A's and B's


def tolerance(*groups: Group) -> float:
    """How far equal starting values may be apart: one side may hold them in a shorter dtype."""
    dtypes = {part.start.dtype for group in groups for part in group}
    return SUMMING_ERROR + (2 * max(map(epsilon, dtypes)) if len(dtypes) > 1 else 0)


def start_alike(a: Group, b: Group) -> bool:
    """Whether they hold the same values, in any layout."""
    ours, theirs = ([part.start.sketch for part in group] for group in (a, b))
    norm, other = (math.sqrt(sum(each.squares for each in side)) for side in (ours, theirs))
    share = tolerance(a, b)
    totals = [sum(each.total for each in side) for side in (ours, theirs)]
    largest = [max(each.largest for each in side) for side in (ours, theirs)]
    if not (
        abs(norm - other) <= share * norm
        and math.isclose(*totals, rel_tol=share, abs_tol=share * norm)
        and math.isclose(*largest, rel_tol=share)
    ):
        return False
    is_same_size = sum(part.elements for part in a) == sum(part.elements for part in b)
    if all(map(is_constant, ours)) or (is_same_size and share == SUMMING_ERROR):
        return is_same_size
    return any(found for _, found in _agreeing(a, b))  # also beside rows of zeros that pad one


def layout_of(a: Group, b: Group, *, may_be_permuted: bool = False) -> Layout:
    """The margins that agree at the start. Where that leaves a choice, the gradients make it."""
    plain = _plain_layout(a, b)
    if not start_alike(a, b):
        return plain
    is_flat = all(is_constant(part.start.sketch) for part in a)
    chosen: dict[bool, tuple[View, View]] = {}
    for view, found in _agreeing(a, b):
        if is_flat or len(found) > 1:
            similar = [each for each in found if _gap(a, view, b, each) <= SIMILAR]
            usual = [each for each in found if (view, each) in plain and not may_be_permuted]
            found = [each for each in usual if each in similar] or similar or usual
        if found:
            chosen.setdefault(view.of_rows, (view, found[0]))
    return tuple(chosen.values())


def gradient_gap(a: Group, b: Group) -> float:
    """Between the directions of their first gradients, in the margins that are closest."""
    pairs = ((ours, theirs) for ours in _views(a) for theirs in _views(b))
    return min((_gap(a, ours, b, theirs) for ours, theirs in pairs), default=math.inf)


def is_complete(a: Group, layout: Layout) -> bool:
    """Whether no dimension of the weight is in another order on the other side."""
    return len(layout) == len({view.of_rows for view in _views(a)})


def _plain_layout(a: Group, b: Group) -> Layout:
    if len(a) > 1 or len(b) > 1:
        return ()
    ours, theirs = list(_views(a)), list(_views(b))
    for order in theirs, theirs[::-1]:
        if [each.size for each in ours] == [each.size for each in order]:
            return tuple(zip(ours, order, strict=True))
    return ()


def _agreeing(a: Group, b: Group) -> Iterator[tuple[View, list[View]]]:
    ours, theirs = ([part.start.sketch for part in group] for group in (a, b))
    norm, share = math.sqrt(sum(each.squares for each in ours)), tolerance(a, b)
    margins = [(view, view.margin(theirs)) for view in _views(b)]
    for view in _views(a):
        margin = view.margin(ours)
        limit = share * max(norm, margin_norm(margin))
        close = [each for each, other in margins if margin_norm(margin - other) <= limit]
        yield view, [each for each in close if each.size == view.size] or (close if norm else [])


def _gap(a: Group, ours: View, b: Group, theirs: View) -> float:
    x, y = ours.margin([p.gradient for p in a]), theirs.margin([p.gradient for p in b])
    if ours.size != theirs.size or not (margin_norm(x) and margin_norm(y)):
        return math.inf
    return margin_norm(x / margin_norm(x) - y / margin_norm(y))


def _views(group: Group) -> Iterator[View]:
    size_of: Callable[[Sketch], int]
    for of_rows, size_of in (False, lambda s: s.width), (True, lambda s: s.height):
        sizes = [size_of(part.start.sketch) for part in group]
        for order in _orders(group) if len(group) > 1 else ():
            starts = dict(
                zip(order, accumulate((sizes[at] for at in order), initial=0), strict=False)
            )
            yield View(of_rows, tuple(starts[at] for at in range(len(group))), sum(sizes))
        if len(set(sizes)) == 1 and sizes[0] > 1:
            yield View(of_rows, (0,) * len(group), sizes[0])


def _orders(group: Group) -> Iterator[list[int]]:
    """In which the parts may follow each other. Those of one name are in their ranks' order."""
    runs = [list(run) for _, run in groupby(range(len(group)), lambda at: group[at].name)]
    for order in permutations(runs) if len(runs) <= MOST_PIECES_PERMUTED else [tuple(runs)]:
        yield [at for run in order for at in run]
