"""How the pieces of an activation add up: over calls, over ranks, and along its last dimension."""

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import accumulate
from operator import add
from typing import NamedTuple

from tracetui.trace.sketch import phases

from .distances import Sums
from .reading import BACKWARD, BoundarySite, SketchedTensor
from .result import Quantity
from .runs import SketchedRun


class Source(NamedTuple):
    rank: int
    site: BoundarySite
    calls: tuple[int, ...]

    def read(self, run: SketchedRun) -> SketchedTensor | None:
        boundary = run.ranks[self.rank].boundaries.get(self.site)
        found = (
            [boundary.calls[at] for at in self.calls if at in boundary.calls] if boundary else []
        )
        return reduce(SketchedTensor.plus, found) if found else None


Tensor = list[Source]  # the same tensor on each rank that has it


class Recipe(NamedTuple):
    """How one side's pieces add up to a tensor. Its noise runs' are added in the same way."""

    sources: tuple[Source, ...]
    offsets: tuple[int, ...] | None  # along the last dimension; None if only totals can be compared
    width: int
    factor: float = 1.0  # to divide by
    copies: float = 1.0  # how many times it holds each element; NaN if they are terms of a sum
    with_rows: bool = False  # both sides have them in one order

    def sums(self, run: SketchedRun) -> Sums | None:
        readings = [each.read(run) for each in self.sources]
        placed = zip(readings, self.offsets or [0] * len(readings), strict=True)
        if not (found := [(each.sketch, offset) for each, offset in placed if each]):
            return None
        columns = reduce(add, (s.columns * phases(at) if at else s.columns for s, at in found))
        margins = [] if self.offsets is None else [(columns / self.factor, self.width or 32)]
        if self.with_rows:
            margins += [(s.rows / self.factor, s.height) for s, _ in found]
        total, squares = sum(s.total for s, _ in found), sum(s.squares for s, _ in found)
        is_exact = not math.isnan(self.copies) and self.sources[0].site.is_float
        squares /= self.copies if is_exact else self.factor**2
        sums = Sums.of(margins, total / self.factor, squares, sum(s.nonfinite for s, _ in found))
        norm = sums.norm if self.sources[0].site.is_float else 0.0
        return Sums(sums.margins, sums.sizes, norm, is_exact and sums.is_norm_exact, sums.nonfinite)


def offsets_of(tensor: Tensor, width: int) -> tuple[int, ...] | None:
    """Where the tensor is narrower than on the other side, its ranks hold the columns in turn."""
    *starts, end = accumulate((each.site.width for each in tensor), initial=0)
    if not width:
        return (0,) * len(tensor)
    return tuple(start % width for start in starts) if end % width == 0 else None


def scaled(
    a: Recipe, b: Recipe, sizes: Sequence[float], factors: Sequence[float]
) -> Iterator[tuple[Recipe, Recipe]]:
    """A side with more elements repeats the tensor, or holds terms that add up to it."""
    is_forward = a.sources[0].site.quantity not in (*BACKWARD, Quantity.LOSS)
    times = sizes[1] / sizes[0] if all(sizes) else 1.0
    is_multiple = abs(max(times, 1 / times) - round(max(times, 1 / times))) < 1e-9
    if a.offsets is None and times != 1:
        return
    if is_forward and times != 1 and is_multiple:
        yield a, b._replace(factor=times, copies=times)
    copies = 1.0 if is_forward and times == 1 and len(factors) == 1 else math.nan
    for factor in factors:
        yield a._replace(copies=copies), b._replace(factor=factor, copies=copies)
