"""Describe a tensor's memory in the terms of the Triton kernels."""

from typing import NamedTuple

import torch

TILE_ROWS = 16
MAX_RANK = 4


class ContiguousMemory(NamedTuple):
    """Contiguous memory, in bytes. `first` is its place in the whole tensor."""

    address: int
    size: int
    first: int
    wide: int

    def tiles(self) -> int:
        return _tiles(self.first, self.size, self.wide)


class StridedMemory(NamedTuple):
    """Strided memory, in units of one load, with the innermost dimension first."""

    address: int
    units: int
    first: int
    unit: int
    sizes: list[int]
    strides: list[int]

    def tiles(self) -> int:
        return _tiles(self.first * self.unit, self.units * self.unit, self.unit == 8)

    def dimensions(self) -> list[int]:
        """Padded to the kernel's arguments. It has no need of the outermost size."""
        padding = [1] * (MAX_RANK - len(self.sizes))
        return (self.sizes + padding)[:-1] + self.strides + padding


def contiguous(tensor: torch.Tensor, offset: int) -> ContiguousMemory:
    item = tensor.element_size()
    return ContiguousMemory(tensor.data_ptr(), tensor.numel() * item, offset * item, int(item == 8))


def strided(tensor: torch.Tensor, offset: int) -> StridedMemory:
    item = tensor.element_size()
    unit = item if item <= 8 else 4
    parts = item // unit
    sizes, strides = ([parts], [1]) if parts > 1 else ([], [])
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
        if size == 1:
            continue
        if sizes and stride * parts == sizes[-1] * strides[-1]:
            sizes[-1] *= size
        else:
            sizes.append(size)
            strides.append(stride * parts)
    return StridedMemory(
        tensor.data_ptr(), tensor.numel() * parts, offset * parts, unit, sizes, strides
    )


def _tiles(first_byte: int, size: int, wide: int) -> int:
    row = 8192 if wide else 4096
    return -(-(first_byte % row + size) // (row * TILE_ROWS))
