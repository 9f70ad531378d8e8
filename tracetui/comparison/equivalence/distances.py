"""Distances between sums of sketches, and the constant factors and single elements behind them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from tracetui.trace.sketch import FREQUENCIES, Margin, margin_norm, phases

from .result import NEAR

MOST_FLIPS = 3
MOST_INDICES_SEARCHED = 1 << 18
# With few numbers, one noise run may by chance move them far less than rounding did.
_FEW_NUMBERS = {1: 30.0, 2: 6.0, 3: 2.5, 4: 1.5}


@dataclass(frozen=True, eq=False)
class Sums:
    """What is compared of a tensor: margins that mean the same on both sides, and its norm."""

    margins: Margin  # one in each row
    sizes: tuple[int, ...]  # how many sums each margin stands for
    norm: float
    is_norm_exact: bool
    nonfinite: int = 0

    @classmethod
    def of(
        cls, margins: Sequence[tuple[Margin, int]], total: float, squares: float, nonfinite: int
    ) -> "Sums":
        """With no margin, the total stands in: it is blind to any order."""
        margins = margins or [(np.full(FREQUENCIES, total, np.complex128), 1)]
        stacked, sizes = np.array([m for m, _ in margins]), tuple(size for _, size in margins)
        is_exact = not math.isnan(squares)
        norm = math.sqrt(squares) if is_exact else _norm(stacked)
        return cls(stacked, sizes, norm, is_exact, nonfinite)

    @property
    def magnitude(self) -> float:
        """Rows that are alike add up to far more than the norm, and so do their errors."""
        return max(self.norm, _norm(self.margins))

    @property
    def allowance(self) -> float:
        """By how much to widen a measured floor."""
        return _FEW_NUMBERS.get(sum(self.sizes), 1.0)

    def over(self, factor: float) -> "Sums":
        norm = self.norm / abs(factor)
        return Sums(self.margins / factor, self.sizes, norm, self.is_norm_exact, self.nonfinite)

    def distance(self, other: "Sums") -> float:
        """Absolute. The norms catch what cancels in the margins."""
        are_exact = self.is_norm_exact and other.is_norm_exact
        return max(_norm(self.margins - other.margins), abs(self.norm - other.norm) * are_exact)

    def fit(self, other: "Sums") -> float:
        """The multiple of this that is closest to the other."""
        if _norm(self.margins) < self.norm / 20:  # zero on paper
            return other.norm / self.norm
        squares = np.vdot(self.margins, self.margins).real
        return float(np.vdot(self.margins, other.margins).real / squares) if squares else 0.0

    def multiple(self, other: "Sums", floor: float) -> float | None:
        """The factor by which the other differs, if that is all the difference."""
        factor = self.fit(other)
        if not factor or not math.isfinite(factor) or floor * NEAR > self.magnitude / 2:
            return None
        if self.distance(other.over(factor)) >= NEAR * floor * max(1, 1 / abs(factor)):
            return None
        return simplest(factor, 2 * floor / self.magnitude)

    def is_padded(self, other: "Sums", count: float) -> bool:
        """Of integers: whether all their difference is this many more of one value."""
        return count > 0 and np.allclose(np.abs(self.margins - other.margins), count, rtol=1e-4)

    def without_flips(self, other: "Sums", largest: float) -> float:
        """The distance that is left without a few elements, each of at most this size."""
        left = self.margins - other.margins
        for margin, size in zip(left, self.sizes, strict=True):
            if size > MOST_INDICES_SEARCHED:
                continue
            basis, found = phases(np.arange(size)), []
            whole = np.append(margin.real, margin.imag)
            for _ in range(min(MOST_FLIPS, size)):
                found.append(basis[np.abs((basis @ margin.conj()).real).argmax()])
                chosen = np.array(found).T
                amounts = np.linalg.lstsq(np.vstack([chosen.real, chosen.imag]), whole)[0]
                if np.abs(amounts).max() > largest:
                    break
                margin[:] = whole[:FREQUENCIES] + 1j * whole[FREQUENCIES:] - chosen @ amounts
        return _norm(left)


def _norm(margins: Margin) -> float:
    return math.hypot(*map(margin_norm, margins)) / math.sqrt(len(margins))


def simplest(factor: float, error: float) -> float:
    """A small fraction or a power of two within this relative error, or else the factor."""
    error = max(error, 1e-6)
    power = math.copysign(2.0 ** min(round(math.log2(abs(factor))), 1023), factor)
    upper = factor if abs(factor) >= 1 else 1 / factor
    fraction = float(Fraction(upper).limit_denominator(4)) if math.isfinite(upper) else upper
    options = 1.0, power, fraction if abs(factor) >= 1 else 1 / fraction
    return next((each for each in options if math.isclose(each, factor, rel_tol=error)), factor)


def relative(distance: float, floor: float | None, a: Sums, b: Sums) -> tuple[float, float | None]:
    size = a.magnitude or b.magnitude or 1.0
    return distance / size, None if floor is None else floor / size
