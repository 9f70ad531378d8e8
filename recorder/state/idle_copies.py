"""Copies of a model that never run. One that starts to change is an average, and so is state."""

import weakref
from collections.abc import Callable

from torch import nn

from ..buffer.records import OpenRecord
from ..fingerprint.context import is_capturing_graph
from ..tensors.digest.deferred import collect
from .registry import Models


class IdleCopies:
    def __init__(self, models: Models, read: Callable[[nn.Module], list[OpenRecord]]) -> None:
        self.may_have_grown = False
        self._models = models
        self._read = read
        self._idle: dict[int, tuple[weakref.ref[nn.Module], list[OpenRecord]]] = {}

    @property
    def are_watched(self) -> bool:
        return bool(self._idle)

    def watch(self) -> None:
        roots = (model.root() for model in self._models.known)
        wanted = [_shapes(root) for root in roots if root is not None]
        strangers = self._models.strangers(look_again=self.may_have_grown)
        self.may_have_grown = False
        for twin in strangers:
            if id(twin) not in self._idle and (shapes := _shapes(twin)) and shapes in wanted:
                self._idle[id(twin)] = weakref.ref(twin), self._read(twin)

    def woken(self) -> list[tuple[nn.Module, list[OpenRecord]]]:
        """Those that have changed, each with the state that it had until now."""
        found: list[tuple[nn.Module, list[OpenRecord]]] = []
        if self._idle and is_capturing_graph():
            return found  # comparing digests waits for the device
        for key, (reference, before) in list(self._idle.items()):
            twin = reference()
            if twin is not None and self._models.get(twin) is None:
                if _digests(self._read(twin)) == _digests(before):
                    continue
                found.append((twin, before))
            del self._idle[key]
        if self.may_have_grown:
            self.watch()
        return found

    def forget(self) -> None:
        self._idle.clear()


def _digests(entries: list[OpenRecord]) -> list[int]:
    return list(collect([reading.digest for entry in entries for reading in entry.outputs])())


def _shapes(root: nn.Module) -> list[tuple[int, ...]]:
    return [tuple(each.shape) for each in root.parameters() if not nn.parameter.is_lazy(each)]
