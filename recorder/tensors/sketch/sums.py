"""The sums of a sketch, in float64 torch ops. Nothing here waits for a device or copies to one."""

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from tracetui.trace.boxes import Shape
from tracetui.trace.sketch import FREQUENCIES, PERIOD, VALUE_BINS, turns

from ..digest.pages import Stream

SUMS = 4 * FREQUENCIES + 4  # both margins, then total, squares, largest and nonfinite
BLOCK = 1 << 22  # elements that are folded together, which bounds the temporaries
HOST_SLAB = 1 << 18  # elements of a block that are summed together; as float64 they stay in cache
TABLE_ROWS = 4096
_LARGEST = SUMS - 2
_spare: list[Tensor] = []  # one for each read that has run at the same time as another

Boxes = Iterable[tuple[Tensor, Shape]]  # views, each with its offsets in the whole


def sums_of(boxes: Boxes, whole: Shape, device: torch.device, stream: Stream) -> Tensor:
    """The sums of the boxes together. They and `whole` have at least one dimension."""
    fourier = _fourier(device, stream)
    found = [
        _block_sums(block, offsets, whole, fourier)
        for box in boxes
        for block, offsets in _blocks(*box, BLOCK)
    ]
    if len(found) == 1:
        return found[0]
    stacked = torch.stack([*found, fourier.table.new_zeros(SUMS)])
    sums = stacked.sum(0)
    sums[_LARGEST] = stacked[:, _LARGEST].amax()
    return sums


def _blocks(box: Tensor, offsets: Shape, most: int) -> Iterator[tuple[Tensor, Shape]]:
    count = box.numel()
    if count > most:
        dim, size = next((dim, size) for dim, size in enumerate(box.shape) if size > 1)
        stride = max(1, most // (count // size))
        for start in range(0, size, stride):
            moved = (*offsets[:dim], offsets[dim] + start, *offsets[dim + 1 :])
            yield from _blocks(box.narrow(dim, start, min(stride, size - start)), moved, most)
    elif count:
        yield box, offsets


def _block_sums(block: Tensor, offsets: Shape, whole: Shape, fourier: "_Fourier") -> Tensor:
    width = block.shape[-1]
    matrix = block.reshape(-1, width)
    if block.is_cpu and block.numel() > HOST_SLAB:
        slabs = [_slab_sums(each, fourier) for each in torch.split(matrix, HOST_SLAB // width or 1)]
        by_column, by_row, *each_slab = zip(*slabs, strict=True)
        column_sums, row_sums = functools.reduce(torch.add, by_column), torch.cat(by_row)
        added, lows, highs, odd = map(torch.stack, each_slab)
        squares, least, greatest, nonfinite = added.sum(), lows.min(), highs.max(), odd.sum()
    else:
        column_sums, row_sums, squares, least, greatest, nonfinite = _slab_sums(matrix, fourier)
    if block.is_floating_point():
        columns = fourier.run(column_sums, offsets[-1])
    else:
        bins = matrix.to(torch.int64).remainder(VALUE_BINS).reshape(-1)
        ones = row_sums.new_ones(1).expand(len(bins))
        columns = fourier.run(row_sums.new_zeros(VALUE_BINS).index_add_(0, bins, ones), 0)
    rows = fourier.box(row_sums, block.shape[:-1], offsets[:-1], whole[:-1])
    scalars = row_sums.sum(), squares, torch.maximum(least.abs(), greatest), nonfinite
    return torch.cat([columns, rows, torch.stack(scalars)])


def _slab_sums(slab: Tensor, fourier: "_Fourier") -> tuple[Tensor, ...]:
    """Its columns' sums, its rows', its squares', its two extremes, and how many are not finite."""
    with _as_doubles(slab) as matrix:
        return _sums_of_doubles(matrix, fourier)


@contextlib.contextmanager
def _as_doubles(slab: Tensor) -> Iterator[Tensor]:
    # On the host it lends memory that was used before: fresh pages cost more than the sums.
    if not slab.is_cpu or slab.numel() > HOST_SLAB:
        yield slab.double().contiguous()
        return
    try:
        memory = _spare.pop()
    except IndexError:
        with torch.inference_mode(False):  # or it could not be written outside that mode
            memory = torch.empty(HOST_SLAB, dtype=torch.float64, device="cpu")
    yield memory[: slab.numel()].view(slab.shape).copy_(slab)
    _spare.append(memory)


def _sums_of_doubles(matrix: Tensor, fourier: "_Fourier") -> tuple[Tensor, ...]:
    values = matrix.view(-1)
    squares, nonfinite = values.dot(values), fourier.zero
    if not (values.is_cpu and math.isfinite(squares)):  # asking a device would wait for it
        nonfinite = values.numel() - values.isfinite().sum(dtype=torch.float64)
        values = values.nan_to_num(0.0, 0.0, 0.0)
        matrix, squares = values.view_as(matrix), values.dot(values)
    return matrix.sum(0), matrix.sum(1), squares, *values.aminmax(), nonfinite


class _Fourier:
    """Turns a margin into its Fourier sums, as pairs of real and imaginary parts."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._turns = turns(torch.arange(FREQUENCIES, device=device))
        self._shift = functools.lru_cache(1024)(self._phases)
        self.table = _as_real(self._phases(torch.arange(TABLE_ROWS, device=device)[:, None]))
        self.zero = self.table.new_zeros(())

    def run(self, sums: Tensor, start: int) -> Tensor:
        """The Fourier sums of a margin at consecutive indices."""
        count = sums.shape[0]
        if count <= TABLE_ROWS:
            folded = sums @ self.table[:count]
            return _as_real(_as_complex(folded) * self._shift(start)) if start else folded
        runs = torch.nn.functional.pad(sums, (0, -count % TABLE_ROWS)).view(-1, TABLE_ROWS)
        starts = torch.arange(start, start + count, TABLE_ROWS, device=self._device)
        return _as_real((_as_complex(runs @ self.table) * self._phases(starts[:, None])).sum(0))

    def box(self, sums: Tensor, shape: Shape, offsets: Shape, whole: Shape) -> Tensor:
        """The Fourier sums of a margin that fills a box, by row-major indices in the whole."""
        strides = [math.prod(whole[dim + 1 :]) for dim in range(len(whole))]
        first = sum(offset * stride for offset, stride in zip(offsets, strides, strict=True))
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        if span == sums.shape[0]:
            return self.run(sums, first)
        indices = torch.full((), first, device=self._device)
        for size, stride in zip(shape, strides, strict=True):
            indices = indices[..., None] + stride * torch.arange(size, device=self._device)
        pieces = zip(
            *(torch.split(each, TABLE_ROWS) for each in (sums, indices.view(-1, 1))), strict=True
        )
        return torch.stack([some @ _as_real(self._phases(at)) for some, at in pieces]).sum(0)

    def _phases(self, indices: Tensor | int) -> Tensor:
        angles = (self._turns * (indices % PERIOD) % PERIOD).double() * (2 * math.pi / PERIOD)
        return torch.complex(angles.cos(), angles.sin())


@functools.lru_cache(64)
def _fourier(device: torch.device, stream: Stream) -> _Fourier:
    # One for each stream, so that none reads a table before another has written it.
    return _Fourier(device)


def _as_real(numbers: Tensor) -> Tensor:
    return numbers.view(torch.float64)


def _as_complex(pairs: Tensor) -> Tensor:
    return pairs.view(torch.complex128)
