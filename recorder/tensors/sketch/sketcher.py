"""Sketches tensors for --sketch, each where it lies in the whole, and gathers a step's sketches."""

import math
from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tracetui.trace.boxes import Shape
from tracetui.trace.records import Placement
from tracetui.trace.sketch import FREQUENCIES, PARTIAL, SKETCH_LENGTH, WEIGHTED, Sketches
from tracetui.trace.vocabulary import SlotName

from ...buffer.records import OpenSketch, OpenSlot, Pending
from ...interruptions import pass_on_interruption
from ...torch_compat import eager as private
from ..digest.deferred import defers_on_host
from ..digest.pages import put, start_transfer
from ..pieces import as_boxes
from .sums import SUMS, Boxes, sums_of

MOST_REMEMBERED = 1 << 13
_ROWS = slice(2 * FREQUENCIES, 4 * FREQUENCIES)


class Position(NamedTuple):
    """Where a DTensor's local part lies, which need not be one box, and how the ranks' add up."""

    whole: Shape
    runs: tuple[tuple[range, ...], ...]  # for each dimension, the indices that it holds, in order
    share: float
    is_partial: bool


class Sketcher:
    """Sketches tensors, and remembers recent sketches by their digests."""

    def __init__(self) -> None:
        self.locate: Callable[[Tensor], Position | None] = lambda dtensor: None
        self.reads_results = False  # of an outermost call, which decide in inference
        # A step reads most tensors several times: as an output, an input, a weight, and state.
        # Two generations and no lock, as a finalizer may read state in the middle of a read.
        self._recent: dict[object, OpenSketch | None] = {}
        self._older: dict[object, OpenSketch | None] = {}

    def sketch(
        self, slot: OpenSlot, tensor: Tensor, dtensor: Tensor | None = None
    ) -> OpenSketch | None:
        """The sketch of the dense tensor in this slot, which may be a DTensor's local part."""
        site = slot.site
        where: Position | Placement | None = site.placement
        if dtensor is not None:
            if (where := self.locate(dtensor)) is None:
                return None
        elif site.placement and site.placement.start is None and site.placement.whole == site.shape:
            where = None  # a replica
        weighs = self.reads_results and site.name.startswith(SlotName.OUTPUT)
        weighs = weighs and tensor.dim() > 1 and tensor.is_floating_point() and tensor.itemsize > 1
        if isinstance(slot.digest, Pending):
            return _sketch(tensor, where, weighs)
        key = slot.digest, site.dtype, site.shape, site.placement, where, weighs
        found = self._recent.get(key) or self._older.get(key) or _sketch(tensor, where, weighs)
        if len(self._recent) >= MOST_REMEMBERED:
            self._older, self._recent = self._recent, {}
        self._recent[key] = found
        return found


def sketch_filled_in(sparse: Tensor) -> OpenSketch | None:
    """The sketch of the dense tensor that a sparse one stands for."""
    try:
        with private.unobserved():
            return _sketch(sparse.to_dense(), None)
    except RuntimeError as error:
        pass_on_interruption(error)
        return None


def _sketch(
    tensor: Tensor, where: Position | Placement | None, weighs: bool = False
) -> OpenSketch | None:
    """The sketch. None for a dtype or a device without float64, and if memory is short."""
    device = tensor.device
    stream = torch.cuda.current_stream(device) if tensor.is_cuda else None
    whole = tuple(tensor.shape if where is None else where.whole) or (1,)
    try:
        with private.unobserved():
            boxes = _boxes(tensor.detach(), where)
            if tensor.is_complex():
                boxes, whole = map(_as_pairs, boxes), (*whole[:-1], 2 * whole[-1])
            sums = sums_of(boxes, whole, device, stream)
            if weighs:
                sums[_ROWS] = sums_of(map(_weighted, boxes), whole, device, stream)[_ROWS]
            if tensor.is_cpu and not defers_on_host():
                values: np.ndarray | Pending = np.array(sums.numpy())
            else:
                values = put(sums)
    except (RuntimeError, TypeError) as error:
        pass_on_interruption(error)
        return None
    share, is_partial = where[2:] if isinstance(where, Position) else (where is not None, False)
    flags = PARTIAL * is_partial | WEIGHTED * weighs
    return OpenSketch(values, (math.prod(whole[:-1]), whole[-1], share, flags))


def _weighted(box: tuple[Tensor, Shape]) -> tuple[Tensor, Shape]:
    """Each column times 1 or -0.5, which rounds nothing."""
    tensor, offsets = box
    columns = torch.arange(offsets[-1], offsets[-1] + tensor.shape[-1], device=tensor.device)
    is_halved = columns * 2654435761 % 2**32 >= 2**31
    return tensor * (1 - 1.5 * is_halved.to(tensor.dtype)), offsets


def _boxes(tensor: Tensor, where: Position | Placement | None) -> Boxes:
    if where is None:
        boxes: Boxes = [(tensor, (0,) * tensor.dim())]
    elif isinstance(where, Placement):
        boxes = as_boxes(tensor, where)
    else:
        corners = (zip(*each, strict=True) for each in product(*map(_slices, where.runs)))
        boxes = (
            [(tensor[at], offsets) for at, offsets in corners] if where.whole else [(tensor, ())]
        )
    return [(box, offsets) if offsets else (box[None], (0,)) for box, offsets in boxes]


def _slices(runs: tuple[range, ...]) -> Iterator[tuple[slice, int]]:
    """Where each run is in the local part, and where it starts in the whole."""
    at = 0
    for run in runs:
        yield slice(at, at + len(run)), run.start
        at += len(run)


def _as_pairs(box: tuple[Tensor, Shape]) -> tuple[Tensor, Shape]:
    """A complex element counts as two columns."""
    tensor, offsets = box
    return torch.view_as_real(tensor.resolve_conj()).flatten(-2), (*offsets[:-1], 2 * offsets[-1])


def collect_sketches(column: list[OpenSketch | None]) -> Callable[[], Sketches] | None:
    """Start copying them to the host. Calling the result, on any thread, waits for them."""
    distinct = {id(each): each for each in column if each is not None}
    if not distinct:
        return None
    rows = {key: number for number, key in enumerate(distinct, 1)}
    numbers = np.array([rows.get(id(each), 0) for each in column], np.uint32)
    table = np.empty((len(distinct), SKETCH_LENGTH))
    pending: dict[int, Pending] = {}
    for at, (sums, description) in enumerate(distinct.values()):
        table[at, SUMS:] = description
        if isinstance(sums, Pending):
            pending[at] = sums
        else:
            table[at, :SUMS] = sums
    fetch = start_transfer(list(pending.values()), SUMS) if pending else None

    def wait() -> Sketches:
        if fetch is not None:
            table[list(pending), :SUMS] = fetch().view(np.float64).reshape(-1, SUMS)
        return Sketches(numbers, table)

    return wait
