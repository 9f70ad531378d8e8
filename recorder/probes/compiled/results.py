"""Link a tensor to the graph that made it, at the level where ops are not followed."""

import weakref

import torch

from tracetui.trace.records import Role

from ...buffer.records import OpenSlot
from ...core.session import Session
from ...tensors.reading import is_dense
from ...torch_compat import eager as private

# An op that changes the tensor afterwards is not seen, but it changes the version.
Identity = tuple[int, int, int]


def _identity(tensor: torch.Tensor) -> Identity:
    return private.version(tensor), int(tensor.storage_offset()), tensor.numel()


class Results:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._made: weakref.WeakKeyDictionary[object, dict[Identity, int]]
        self._made = weakref.WeakKeyDictionary()
        self._unreadable: weakref.WeakSet[object] = weakref.WeakSet()

    def made(self, outputs: list[tuple[torch.Tensor, OpenSlot]], *, is_opaque: bool) -> None:
        """Where the graph's kernels were recorded, they remain the writers."""
        reader = self._session.reader
        outputs = [(tensor, reading) for tensor, reading in outputs if is_dense(tensor)]
        for tensor, _ in outputs:
            self._made.pop(tensor.untyped_storage(), None)
            self._unreadable.discard(tensor.untyped_storage())
        for tensor, reading in outputs:
            storage, is_unread = tensor.untyped_storage(), reading.site.role is Role.UNREAD
            if is_unread:
                self._unreadable.add(storage)
            if reader.follows_ops:
                if is_opaque:
                    reader.writers.wrote(tensor, reading, scratch=is_unread)
            elif not is_unread and not tensor.is_inference():  # which has no version
                self._made.setdefault(storage, {})[_identity(tensor)] = reading.id
        reader.find_writer = self._writer

    def is_unreadable(self, tensor: torch.Tensor) -> bool:
        return is_dense(tensor) and tensor.untyped_storage() in self._unreadable

    def _writer(self, tensor: torch.Tensor) -> int:
        return self._made.get(tensor.untyped_storage(), {}).get(_identity(tensor), 0)
