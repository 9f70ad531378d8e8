"""A sketch: a few sums over a tensor, from which its distance to another can be estimated.

The tensor is taken as a matrix whose columns are its last dimension. Each margin (the sum of each
column, the sum of each row) is kept as its Fourier sums at 16 fixed frequencies. They are linear,
so the sketches of pieces add up to the whole's, and moving a piece only turns their phases.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Margin = NDArray[np.complex128]

FREQUENCIES = 16
PERIOD = 2**31 - 1  # a prime, so no two indices below it share a phase
VALUE_BINS = 8191  # integers are counted by their remainder
SCALARS = ("total", "squares", "largest", "nonfinite", "height", "width", "share", "flags")
PARTIAL, WEIGHTED = 1, 2  # the flags
SKETCH_LENGTH = 4 * FREQUENCIES + len(SCALARS)  # float64 values, as stored


def turns(k: Any) -> Any:
    """Frequency k, in turns per PERIOD indices. It takes an array or a tensor of k too.

    One lies in each sixteenth of the band, which keeps the norm of a short vector well. They are
    unevenly spaced, so that no stride of a model's cancels them all.
    """
    return (4 * k + 1) * 2**24 + (k + 1) ** 3 * 2654435761 % 2**25


TURNS: NDArray[np.int64] = turns(np.arange(FREQUENCIES, dtype=np.int64))


def phases(indices: int | NDArray[np.int64]) -> Margin:
    """What an element at each index is multiplied by, at each frequency (the last axis)."""
    turned = np.multiply.outer(np.asarray(indices % PERIOD, np.int64), TURNS) % PERIOD
    factors: Margin = np.exp(turned * (2j * math.pi / PERIOD))
    return factors


def margin_norm(margin: Margin) -> float:
    """An estimate of the norm of the sums behind a margin, or behind a difference of margins."""
    return math.hypot(*np.abs(margin)) / math.sqrt(FREQUENCIES)


@dataclass(frozen=True, eq=False)
class Sketch:
    """Of the finite elements. The sketch of a placed shard is taken where the shard lies."""

    columns: Margin  # blind to the order of rows; for integers, of how often each value occurs
    rows: Margin  # blind to the order of columns
    total: float
    squares: float  # exact; NaN in a difference, and in a sum of partial values
    largest: float  # magnitude; NaN where `squares` is
    nonfinite: int
    height: int  # of the whole tensor, if this is a placed shard
    width: int
    # Of a placed shard: the ranks' sketches, each times its share, add up to the whole's.
    # A piece that a library cut by hand has 1, and its slot's placement tells its replicas.
    share: float | None = None
    is_partial: bool = False  # a term of a sum over ranks, so `squares` do not add up
    is_weighted: bool = False  # `rows` are of weighted sums, as all of a softmax's plain ones are 1

    @classmethod
    def from_row(cls, row: NDArray[np.float64]) -> "Sketch":
        margins = np.ascontiguousarray(row[: 4 * FREQUENCIES]).view(np.complex128).reshape(2, -1)
        total, squares, largest, *counts, share, flags = row[4 * FREQUENCIES :].tolist()
        nonfinite, height, width = (int(each) if 0 <= each < 2**63 else 0 for each in counts)
        sizes = total, abs(squares), abs(largest), nonfinite, height, width
        kinds = flags in (PARTIAL, PARTIAL | WEIGHTED), flags >= WEIGHTED
        return cls(margins[0], margins[1], *sizes, share if share > 0 else None, *kinds)

    @property
    def norm(self) -> float:
        """Exact where `squares` is known, and otherwise estimated from the margins."""
        if math.isnan(self.squares):
            return math.hypot(margin_norm(self.columns), margin_norm(self.rows)) / math.sqrt(2)
        return math.sqrt(self.squares)

    def shifted(self, rows: int = 0, columns: int = 0) -> "Sketch":
        """As a piece of a larger matrix, in which it starts at this row and column."""
        return replace(
            self,
            columns=self.columns * phases(columns),
            rows=self.rows * phases(rows),
            height=self.height + rows,
            width=self.width + columns,
        )

    def transposed(self) -> "Sketch":
        return replace(
            self, columns=self.rows, rows=self.columns, height=self.width, width=self.height
        )

    def scaled(self, factor: float) -> "Sketch":
        return replace(
            self,
            columns=self.columns * factor,
            rows=self.rows * factor,
            total=self.total * factor,
            squares=self.squares * factor * factor,
            largest=self.largest * abs(factor),
        )

    def __add__(self, other: "Sketch") -> "Sketch":
        """Of both pieces together. `squares` and `largest` hold if the two share no element."""
        is_partial = self.is_partial or other.is_partial
        return Sketch(
            self.columns + other.columns,
            self.rows + other.rows,
            self.total + other.total,
            math.nan if is_partial else self.squares + other.squares,
            math.nan if is_partial else float(np.maximum(self.largest, other.largest)),
            self.nonfinite + other.nonfinite,
            max(self.height, other.height),
            max(self.width, other.width),
            is_partial=is_partial,
            is_weighted=self.is_weighted,
        )

    def __sub__(self, other: "Sketch") -> "Sketch":
        """Of the difference, such as an update: a parameter after it, less the one before."""
        return replace(
            self,
            columns=self.columns - other.columns,
            rows=self.rows - other.rows,
            total=self.total - other.total,
            squares=math.nan,
            largest=math.nan,
            nonfinite=max(self.nonfinite, other.nonfinite),
        )


class Sketches(NamedTuple):
    """Those of a step, or of a part of one. Slots that saw the same tensor may share a row."""

    numbers: NDArray[np.uint32]  # for each slot, its row counted from 1, or 0 if it has none
    table: NDArray[np.float64]  # SKETCH_LENGTH values a row

    def of(self, slot: int) -> Sketch | None:
        number = int(self.numbers[slot])
        return Sketch.from_row(self.table[number - 1]) if number else None

    def cut(self, start: int, stop: int) -> "Sketches":
        """Those of a run of slots, with no row to spare."""
        used, numbers = np.unique(np.append(self.numbers[start:stop], 0), return_inverse=True)
        return Sketches(numbers[:-1].astype(np.uint32), self.table[used[1:] - 1])

    @classmethod
    def joined(cls, parts: "list[Sketches | int]") -> "Sketches | None":
        """End to end. A part without sketches is given as its number of slots."""
        if all(isinstance(part, int) for part in parts):
            return None
        numbers, tables, rows = [], [], 0
        for part in parts:
            if isinstance(part, int):
                numbers.append(np.zeros(part, np.uint32))
            else:
                numbers.append(np.where(part.numbers, part.numbers + np.uint32(rows), np.uint32(0)))
                tables.append(part.table)
                rows += len(part.table)
        return cls(np.concatenate(numbers), np.concatenate(tables))
