"""Marks the differences that one choice, tipped by rounding, would explain.

A flipped ReLU shows at a single boundary, and `boundaries` finds it. These take several to see.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from .boundaries import FLIP_SIZE, Order, Placed
from .result import Measurement, Quantity

MOST_REROUTED_ROWS = 2


def mark_rerouted_rows(forward: Sequence[Placed]) -> None:
    """A router's flip: one module gets a row or two that another gets on the other side."""
    inputs = [each for each in forward if each.site.quantity is Quantity.INPUT and each.extra_rows]
    for each in inputs:
        rows = abs(each.extra_rows)
        went_elsewhere = any(
            other.site.width == each.site.width and other.extra_rows * each.extra_rows < 0
            for other in inputs
        )
        is_all = each.measurement.distance < 1.5 * rows * each.row_size
        if rows <= MOST_REROUTED_ROWS and went_elsewhere and is_all:
            each.measurement = replace(each.measurement, may_be_flip=True)


def with_moved_maxima(
    backward: Sequence[tuple[Order, Measurement]], placed: Sequence[Placed]
) -> Iterator[Measurement]:
    """A maximum that moves within its column first shows in the next module that has weights."""
    pools = {id(each.measurement): each for each in placed if each.may_hide_flip}
    largest, owner = 0.0, None
    for _, each in backward:
        if each.quantity is Quantity.LOCAL_GRADIENT:
            owner = owner or (each.model, each.module)
            largest *= owner == (each.model, each.module)
        is_flip = each.scale is None and largest / 1000 < each.distance < largest
        yield replace(each, may_be_flip=True) if is_flip else each
        if pool := pools.get(id(each)):
            largest, owner = 2 * FLIP_SIZE / math.sqrt(pool.elements), None
