"""The verdict, and the status of a rank, a step and a record."""

from dataclasses import dataclass
from enum import Enum

import numpy as np
from numpy.typing import NDArray


class Verdict(str, Enum):
    IDENTICAL = "identical"
    DIVERGED = "diverged"
    INCONCLUSIVE = "inconclusive"


class Status(str, Enum):
    """Of a step or of a row in its tree."""

    EQUAL = "equal"
    ORIGIN = "origin"  # the origin, or a row that holds it
    DOWNSTREAM = "downstream"
    RECEIVED = "received"  # on this rank, the difference came in through a collective
    HEALED = "healed"  # a step that differs inside and ends with equal state
    NOTE = "note"  # differs, and training does not depend on it
    WAIVED = "waived"  # differs, and matches --ignore
    ONLY_A = "only-a"
    ONLY_B = "only-b"
    UNREADABLE = "unreadable"  # damaged
    RECORDED = "recorded"  # one trace alone: nothing to compare with


@dataclass(frozen=True)
class TensorDifference:
    """How two kept tensors of one dtype and shape differ. Complex parts count as elements."""

    dtype: str
    shape: tuple[int, ...]
    elements: int
    differing: int
    box: tuple[tuple[int, int], ...]  # per dimension, the half-open range that holds them all
    first_index: tuple[int, ...]
    most_ulps: int | None  # for integers, the largest difference; None if only NaNs differ
    median_ulps: int | None
    values: tuple[str, str]  # of the first differing element, in A and B
    bits: tuple[str, str]  # the same in binary, with spaces between sign, exponent and fraction
    picture: tuple[tuple[int, ...], ...] = ()  # in a few cells: 0 where none differ, 4 where all do


class RankRole(str, Enum):
    ORIGIN = "origin"  # the difference began here
    RECEIVED = "received"
    EQUAL = "equal"
    LAGGING = "lagging"  # its trace ends before the others'
    MISSING = "missing"


@dataclass(frozen=True)
class Stretch:
    """Consecutive steps of one status, in A's numbering."""

    start: int
    stop: int  # exclusive
    status: Status


_STATUSES = list(Status)


def status_code(status: Status) -> np.uint8:
    """A status as an array holds it: a run may have millions of steps."""
    return np.uint8(_STATUSES.index(status))


def stretches_of(steps: NDArray[np.int64], codes: NDArray[np.uint8]) -> tuple[Stretch, ...]:
    if not len(steps):
        return ()
    cuts = np.flatnonzero((np.diff(steps) != 1) | (codes[1:] != codes[:-1])) + 1
    starts, ends = [0, *cuts.tolist()], [*cuts.tolist(), len(steps)]
    return tuple(
        Stretch(int(steps[start]), int(steps[end - 1]) + 1, _STATUSES[codes[start]])
        for start, end in zip(starts, ends, strict=True)
    )
