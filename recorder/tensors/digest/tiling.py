"""Describe a tensor's memory in the terms of the Triton kernels."""

import functools

import torch

TILE_ROWS = 16
MAX_RANK = 4

# How many tiles the memory has, and the kernel's arguments that follow the cell.
Tiled = tuple[int, tuple[int, ...]]


def contiguous(tensor: torch.Tensor, offset: int) -> Tiled:
    """The tiles and arguments of `tracetui_digest`, which counts bytes."""
    item, size = tensor.itemsize, tensor.nbytes
    first, wide = offset * item, int(item == 8)
    return _tiles(first, size, wide), (tensor.data_ptr(), size, first, wide)


def strided(tensor: torch.Tensor, offset: int) -> Tiled | None:
    """Those of `tracetui_digest_strided`, which counts loads. None with too many dimensions."""
    found = _strided(tensor.shape, tensor.stride(), tensor.itemsize, offset)
    return found and (found[0], (tensor.data_ptr(), *found[1]))


@functools.lru_cache(4096)
def _strided(shape: torch.Size, steps: tuple[int, ...], item: int, offset: int) -> Tiled | None:
    unit = item if item <= 8 else 4
    parts = item // unit
    sizes, strides = ([parts], [1]) if parts > 1 else ([], [])  # innermost first
    for size, stride in zip(reversed(shape), reversed(steps), strict=True):
        if size == 1:
            continue
        if sizes and stride * parts == sizes[-1] * strides[-1]:
            sizes[-1] *= size
        else:
            sizes.append(size)
            strides.append(stride * parts)
    if len(sizes) > MAX_RANK:
        return None
    count, padding = shape.numel(), [1] * (MAX_RANK - len(sizes))
    dimensions = (sizes + padding)[:-1] + strides + padding  # the outermost size is not needed
    tiles = _tiles(offset * item, count * item, unit == 8)
    return tiles, (count * parts, offset * parts, unit, len(sizes), *dimensions)


def _tiles(first_byte: int, size: int, wide: int) -> int:
    row = 8192 if wide else 4096
    return -(-(first_byte % row + size) // (row * TILE_ROWS))
