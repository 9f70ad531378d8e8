"""The memory that a collective or a copy may still be writing, and so cannot be read yet."""

import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import torch

from .slots import is_dense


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
    """The extents that are being written, each by an `owner` such as a collective.

    An unheld write has no handle that the script waits for: a copy to the host, or the result
    that an op leaves for `wait_tensor`.
    """

    def __init__(self) -> None:
        self.on_refusal: Callable[[], None] = lambda: None
        self.writes: dict[int, dict[object, _Write]] = {}  # by storage, then by owner
        # Once CUDA is up: waits for copies into a host tensor, and says whether it may be read.
        self.await_copies: Callable[[str, torch.Tensor], bool] | None = None
        self._storages: dict[object, set[int]] = {}
        self._unheld: dict[Extent, weakref.ref[torch.UntypedStorage]] = {}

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

    def begin_unheld(self, tensor: torch.Tensor, is_over: Callable[[], bool]) -> None:
        """Note a write that is forgotten with its storage. The tensor is not kept alive."""
        if (written := extent(tensor)).storage:
            self.end(written)
            self.begin(written, [tensor], is_over)
            forget = partial(self._forget, written)
            self._unheld[written] = weakref.ref(tensor.untyped_storage(), forget)

    def end_unheld(self, tensor: torch.Tensor) -> None:
        for owner in list(self.writes.get(extent(tensor).storage, ())):
            if isinstance(owner, Extent):
                self._forget(owner)

    def _forget(self, written: Extent, _: object = None) -> None:
        self._unheld.pop(written, None)
        self.end(written)
