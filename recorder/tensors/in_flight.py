"""Memory that a collective may still be writing, and that therefore may not be read."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from .reading import is_dense


class Extent(NamedTuple):
    """The bytes of a storage from a tensor's first element to its last."""

    storage: int  # its id, which is good for as long as the tensor is held
    start: int
    stop: int

    def overlaps(self, other: "Extent") -> bool:
        return self.storage == other.storage and self.start < other.stop and other.start < self.stop


def extent(tensor: torch.Tensor) -> Extent:
    """Where the tensor lies. Empty for one with no plain memory of its own."""
    if not is_dense(tensor) or not tensor.numel():
        return Extent(0, 0, 0)
    return Extent(id(tensor.untyped_storage()), *byte_range(tensor))


def byte_range(dense: torch.Tensor) -> tuple[int, int]:
    """Where in its storage a tensor starts and stops."""
    item, first = dense.element_size(), int(dense.storage_offset())
    steps = zip(dense.shape, dense.stride(), strict=True)
    elements = 1 + sum((size - 1) * stride for size, stride in steps) if dense.numel() else 0
    return first * item, (first + elements) * item


class _Write(NamedTuple):
    extents: list[Extent]
    is_over: Callable[[], bool]


class InFlight:
    """The extents that unfinished collectives write. Each collective is an `owner`."""

    def __init__(self) -> None:
        self.on_refusal: Callable[[], None] = lambda: None
        self.writes: dict[int, dict[object, _Write]] = {}  # by storage, then by owner
        self._storages: dict[object, set[int]] = {}

    def begin(
        self, owner: object, tensors: Iterable[torch.Tensor], is_over: Callable[[], bool]
    ) -> None:
        for each in map(extent, tensors):
            writes = self.writes.setdefault(each.storage, {})
            writes.setdefault(owner, _Write([], is_over)).extents.append(each)
            self._storages.setdefault(owner, set()).add(each.storage)

    def end(self, owner: object) -> None:
        """Forget its writes. Any thread may call this, as the owner's handle is freed."""
        for storage in self._storages.pop(owner, ()):
            writes = self.writes.get(storage, {})
            writes.pop(owner, None)
            if not writes:
                self.writes.pop(storage, None)

    def covers(self, tensor: torch.Tensor) -> bool:
        wanted = extent(tensor)
        for write in list(self.writes.get(wanted.storage, {}).values()):
            if any(map(wanted.overlaps, write.extents)) and not write.is_over():
                self.on_refusal()
                return True
        return False
