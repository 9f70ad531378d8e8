"""The boxes of a whole tensor that a placed slot holds."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from .records import Placement

Shape = tuple[int, ...]


class Box(NamedTuple):
    first: int  # the index of its first element among the slot's own, in row-major order
    shape: Shape
    offsets: Shape  # in the whole tensor


def boxes_of(placement: Placement, shape: Shape) -> list[Box]:
    """One for a shard. A flat piece is cut into part of a row, whole rows, and part of a row."""
    if placement.start is None:
        return [Box(0, shape, placement.offsets)]
    boxes, first = [], 0
    stop = placement.start + math.prod(shape)
    for sizes, inner in _cut(placement.box, placement.start, stop):
        offsets = tuple(map(sum, zip(placement.offsets, inner, strict=False)))
        boxes.append(Box(first, sizes, offsets))
        first += math.prod(sizes)
    return boxes


def is_at_origin(placement: Placement, shape: Shape) -> bool:
    """Whether a piece is the whole's first elements, so that its place leaves its digest alone."""
    box = shape if placement.start is None else placement.box
    is_first = not (placement.start or any(placement.offsets)) and box[1:] == placement.whole[1:]
    return is_first or 0 in shape


def _cut(box: Shape, start: int, stop: int) -> Iterator[tuple[Shape, Shape]]:
    """The shapes and offsets of the boxes that hold elements `start` to `stop` of a box."""
    if start >= stop or 0 in box:
        return
    if not box:
        yield (), ()
        return
    row = math.prod(box[1:])
    while start < stop:
        at, column = divmod(start, row)
        if not column and (rows := (stop - start) // row):
            yield (rows, *box[1:]), (at, *(0,) * len(box[1:]))
            start += rows * row
            continue
        end = min(stop - at * row, row)
        for shape, offsets in _cut(box[1:], column, end):
            yield (1, *shape), (at, *offsets)
        start = at * row + end
