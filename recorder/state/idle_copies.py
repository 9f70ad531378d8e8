"""Copies of a model that never run. One that starts to change is an average, and so is state."""

import weakref
from collections.abc import Callable

from torch import nn

from ..buffer.records import OpenRecord
from ..fingerprint.machine import is_capturing_graph
from ..tensors.digest.deferred import collect
from .registry import ModelRegistry


class IdleCopies:
    def __init__(
        self, models: ModelRegistry, read: Callable[[nn.Module], list[OpenRecord]]
    ) -> None:
        self.module_was_copied = False
        self._models = models
        self._read = read
        self._idle: dict[int, tuple[weakref.ref[nn.Module], list[OpenRecord]]] = {}

    @property
    def are_watched(self) -> bool:
        return bool(self._idle)

    def watch(self) -> None:
        """Read the state of each unregistered model that has a known model's shapes."""
        roots = (model.root() for model in self._models.known)
        wanted = [_shapes(root) for root in roots if root is not None]
        unregistered = self._models.unregistered(rescan=self.module_was_copied)
        self.module_was_copied = False
        for copy in unregistered:
            if id(copy) not in self._idle and (shapes := _shapes(copy)) and shapes in wanted:
                self._idle[id(copy)] = weakref.ref(copy), self._read(copy)

    def changed(self) -> list[tuple[nn.Module, list[OpenRecord]]]:
        """Those that have changed, each with the state that it had before."""
        found: list[tuple[nn.Module, list[OpenRecord]]] = []
        if self._idle and is_capturing_graph():
            return found  # comparing digests waits for the device
        for key, (reference, before) in list(self._idle.items()):
            copy = reference()
            if copy is not None and self._models.get(copy) is None:
                if _digests(self._read(copy)) == _digests(before):
                    continue
                found.append((copy, before))
            del self._idle[key]
        if self.module_was_copied:
            self.watch()
        return found

    def forget(self) -> None:
        self._idle.clear()


def _digests(records: list[OpenRecord]) -> list[int]:
    return list(collect([slot.digest for record in records for slot in record.outputs])())


def _shapes(root: nn.Module) -> list[tuple[int, ...]]:
    return [tuple(each.shape) for each in root.parameters() if not nn.parameter.is_lazy(each)]
