"""How far apart two tensors are: exactly from their bytes, or estimated from their sketches."""

import math
from dataclasses import dataclass
from statistics import median

import numpy as np

from tracetui.trace.metadata import TensorKey
from tracetui.trace.sketch import Sketch, margin_norm

from .tensors import numbers_in

_CANCELLED = 0.01  # a margin this far below its tensor's norm is zero on paper


@dataclass(frozen=True)
class Size:
    """Of B less A. Both errors are infinite where a NaN or an infinity is on one side only."""

    relative: float  # its norm, over A's
    largest: float  # its largest magnitude; of an estimate, the upper end of a range
    least_largest: float  # the lower end
    is_exact: bool


def exact_size(a: bytes, key_a: TensorKey, b: bytes, key_b: TensorKey) -> Size | None:
    """Of any two real or any two complex dtypes. None if the shapes differ."""
    parts_a, parts_b = numbers_in(a, key_a.dtype), numbers_in(b, key_b.dtype)
    is_alike = key_a.dtype.startswith("complex") == key_b.dtype.startswith("complex")
    if key_a.shape != key_b.shape or parts_a is None or parts_b is None or not is_alike:
        return None
    error = norm = largest = 0.0
    for ours, theirs in zip(parts_a, parts_b, strict=False):
        with np.errstate(all="ignore"):
            gaps = np.nan_to_num(np.abs(theirs - ours), nan=math.inf, posinf=math.inf)
        gaps[(ours == theirs) | (np.isnan(ours) & np.isnan(theirs))] = 0
        error = math.hypot(error, _norm(gaps))
        norm = math.hypot(norm, _norm(ours[np.isfinite(ours)]))
        largest = max(largest, float(gaps.max()))
    return Size(_over(error, norm), largest, largest, True)


def _norm(values: np.ndarray) -> float:
    """Scaled first, as float64's own squares may overflow or vanish."""
    most = float(np.abs(values).max(initial=0))
    return most * math.sqrt(np.square(values / most).sum()) if 0 < most < math.inf else most


def estimated_size(a: Sketch, b: Sketch, elements: int, *, is_float: bool) -> Size | None:
    """Of tensors of one shape. An error that cancels in both margins comes out as 0."""
    if (a.height, a.width) != (b.height, b.width) or not elements:
        return None
    if a.nonfinite != b.nonfinite:
        return Size(math.inf, math.inf, math.inf, True)
    if elements == 1:
        gap = abs(b.total - a.total)
        return Size(_over(gap, abs(a.total)), gap, gap, True)
    # The norms are exact, and bound the error from both sides.
    error = max(_estimate(a, b, is_float), abs(a.norm - b.norm))
    error = min(error, a.norm + b.norm)
    least = max(error / math.sqrt(elements), abs(a.largest - b.largest))
    largest = max(min(error, a.largest + b.largest), least)
    return Size(_over(error, a.norm), largest, least, False) if math.isfinite(error) else None


def _estimate(a: Sketch, b: Sketch, is_float: bool) -> float:
    """The norm of the error. Each margin gives that only where its terms have random signs."""
    change = b - a
    columns = margin_norm(change.columns), margin_norm(a.columns)
    rows = margin_norm(change.rows), margin_norm(a.rows)
    if not is_float or a.width == 1:  # integers have their values counted in place of columns
        return rows[0]
    errors = columns[0], rows[0]
    is_cancelled = min(columns[1], rows[1]) < _CANCELLED * a.norm
    if a.height == 1 or a.is_weighted or b.is_weighted:
        return columns[0]
    if is_cancelled or _CANCELLED * max(errors) > max(a.height, a.width) * min(errors):
        return max(errors)
    # What all rows share swells one margin and fades in the other. If A has that too, the error's
    # share of each margin is right; if only the error has it, their geometric mean is.
    shares = (
        error * a.norm / max(own, a.norm) if a.norm else error for error, own in (columns, rows)
    )
    return median([*shares, math.sqrt(errors[0] * errors[1])])


def _over(error: float, norm: float) -> float:
    return error / norm if norm else math.inf if error else 0.0
