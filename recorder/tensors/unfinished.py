"""Writes that have been launched, and that have no handle by which the script waits for them."""

import weakref
from collections.abc import Callable
from functools import partial

import torch

from .provenance import Extent, InFlight, extent


class Unfinished(InFlight):
    """Adds copies to the host, and the results that an op leaves for `wait_tensor`."""

    def __init__(self) -> None:
        super().__init__()
        # Once CUDA is up: waits for copies into a host tensor, and says whether it may be read.
        self.await_copies: Callable[[str, torch.Tensor], bool] | None = None
        self._unheld: dict[Extent, weakref.ref[torch.UntypedStorage]] = {}

    def begin_unheld(self, tensor: torch.Tensor, is_over: Callable[[], bool]) -> None:
        """The tensor is not kept alive, and the write is forgotten with its storage."""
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
