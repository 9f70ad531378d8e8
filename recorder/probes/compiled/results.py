"""Link a tensor to the graph that made it, at the level where ops are not followed."""

import weakref
from typing import Any

import torch

from tracetui.trace.records import Role

from ...buffer.entries import Reading
from ...core.patches import Function, patch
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
        self._made: weakref.WeakKeyDictionary[object, dict[Identity, Reading]]
        self._made = weakref.WeakKeyDictionary()
        self._unreadable: weakref.WeakSet[object] = weakref.WeakSet()
        self._is_linking = False

    def made(self, outputs: list[tuple[torch.Tensor, Reading]], *, is_opaque: bool) -> None:
        """Where the graph's kernels were recorded, they remain the writers."""
        observer = self._session.observer
        outputs = [(tensor, reading) for tensor, reading in outputs if is_dense(tensor)]
        for tensor, _ in outputs:
            self._made.pop(tensor.untyped_storage(), None)
            self._unreadable.discard(tensor.untyped_storage())
        for tensor, reading in outputs:
            storage, is_unread = tensor.untyped_storage(), reading.role is Role.UNREAD
            if is_unread:
                self._unreadable.add(storage)
            if observer.follows_ops:
                if is_opaque:
                    observer.writers.wrote(tensor, reading, scratch=is_unread)
            elif not is_unread and not tensor.is_inference():  # which has no version
                self._made.setdefault(storage, {})[_identity(tensor)] = reading
        if not self._is_linking:
            self._is_linking = True
            patch(self._session, observer, "tensor", self._linking)

    def is_unreadable(self, tensor: torch.Tensor) -> bool:
        return is_dense(tensor) and tensor.untyped_storage() in self._unreadable

    def _linking(self, original: Function) -> Function:
        def read(name: str, tensor: torch.Tensor, *rest: Any, **named: Any) -> list[Reading]:
            readings: list[Reading] = original(name, tensor, *rest, **named)
            if is_dense(tensor) and not self._session.observer.follows_ops:
                made = self._made.get(tensor.untyped_storage(), {})
                readings[0].writer = made.get(_identity(tensor))
            return readings

        return read
