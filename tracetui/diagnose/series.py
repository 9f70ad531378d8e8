"""Tell a schedule from a series of draws or clock readings, by its values alone."""

import math
from collections.abc import Sequence
from itertools import groupby, pairwise
from statistics import median

import numpy as np

LEAST_FOR_A_CURVE = 4
# Far below a clock's jitter, and far above what a formula loses by cancellation.
_SLACK = 1e-4


def is_schedule(values: Sequence[float]) -> bool:
    """Whether it holds, repeats or bends smoothly. A clock rises too, but by uneven amounts."""
    levels = [value for value, _ in groupby(values)]
    if len(levels) == 1 or (len(levels) < len(values) and not _turns(_rises(levels), 0)):
        return True
    noise = _noise(values)
    rises = _rises(values)
    bends = _rises(rises)
    straight = [abs(bend) <= noise for bend in bends]
    if straight and (straight[0] or 3 * sum(straight) >= len(straight)):
        return True  # a linear warm-up, or straight lines with corners between them
    if len(values) < LEAST_FOR_A_CURVE:
        return False
    # Noise turns at two points in three, and so do its differences.
    most = (len(values) - 3) // 3
    is_smooth = all(_turns(each, noise) <= most for each in (rises, bends, _rises(bends)))
    return is_smooth or _repeats(values, noise) or are_proportional(values[1:-1], bends)


def are_proportional(ours: Sequence[float], theirs: Sequence[float]) -> bool:
    """Whether one is the other, scaled and shifted, as a cosine's bends are to the cosine."""
    if len(ours) < 3 or min(ours) == max(ours):
        return False
    low, high = ours.index(min(ours)), ours.index(max(ours))
    slope = (theirs[high] - theirs[low]) / (ours[high] - ours[low])
    noise = _noise(theirs)
    return all(
        abs(theirs[low] + slope * (x - ours[low]) - y) <= noise
        for x, y in zip(ours, theirs, strict=True)
    )


def is_round(value: float) -> bool:
    """Whether it has few digits, as a number that someone chose does."""
    return value == round(value) or math.isclose(value, float(f"{value:.4g}"), rel_tol=1e-7)


def _rises(values: Sequence[float]) -> list[float]:
    return [after - before for before, after in pairwise(values)]


def _turns(rises: Sequence[float], noise: float) -> int:
    signs = [rise > 0 for rise in rises if abs(rise) > noise]
    return sum(before != after for before, after in pairwise(signs))


def _repeats(values: Sequence[float], noise: float) -> bool:
    return any(
        all(abs(x - y) <= noise for x, y in zip(values, values[period:], strict=False))
        for period in range(2, len(values) // 2 + 1)
    )


def _noise(values: Sequence[float]) -> float:
    """What rounding can do to a difference of these."""
    is_single = all(value == _as_float32(value) for value in values)
    ulp = math.ulp(max(map(abs, values))) * (2**29 if is_single else 1)
    return max(8 * ulp, _SLACK * median(map(abs, _rises(values))))


def _as_float32(value: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.float32(value))
