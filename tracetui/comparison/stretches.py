"""Fold each step's status into stretches."""

import numpy as np
from numpy.typing import NDArray

from .result import Status, Stretch

_STATUSES = list(Status)


def code(status: Status) -> np.uint8:
    return np.uint8(_STATUSES.index(status))


def fold(steps: NDArray[np.int64], codes: NDArray[np.uint8]) -> tuple[Stretch, ...]:
    if not len(steps):
        return ()
    cuts = np.flatnonzero((np.diff(steps) != 1) | (codes[1:] != codes[:-1])) + 1
    starts, ends = [0, *cuts.tolist()], [*cuts.tolist(), len(steps)]
    return tuple(
        Stretch(int(steps[start]), int(steps[end - 1]) + 1, _STATUSES[codes[start]])
        for start, end in zip(starts, ends, strict=True)
    )
