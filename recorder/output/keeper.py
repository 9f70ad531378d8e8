"""Copies into the trace the tensors that --keep and --replay ask for."""

import ctypes

import torch

from tracetui.trace.metadata import (
    CaveatKind,
    TensorKey,
)

from ..buffer.records import OpenRecord
from ..tensors.digest.host import digest_memory
from ..tensors.slots import describe
from ..torch_compat import eager as private
from .sink import Sink

MOST_BYTES = 256 << 20
MOST_TENSORS = 50_000


class Keeper:
    """Stores each distinct tensor once, up to a cap. `flag` is the option that asked."""

    def __init__(self, sink: Sink, flag: str) -> None:
        self._sink = sink
        self._flag = flag
        self._kept: set[TensorKey] = set()
        self._room = MOST_BYTES

    def keep_all(self, record: OpenRecord) -> None:
        for slot in record.slots():
            is_new = (slot.digest, slot.site.dtype, slot.site.shape) not in self._kept
            if slot.tensor is not None and is_new:
                self.keep(slot.tensor)

    def keep(self, tensor: torch.Tensor) -> TensorKey | None:
        """Store a tensor. Returns its key in the trace, or None once the cap is reached."""
        if tensor.nbytes > self._room or len(self._kept) >= MOST_TENSORS:
            cap = f"{MOST_BYTES >> 20} MiB or {MOST_TENSORS:,} tensors"
            self._sink.caveat(CaveatKind.UNSEEN, f"tensors for {self._flag} past the cap of {cap}")
            return None
        with private.unobserved():
            dense = tensor.resolve_conj().resolve_neg().cpu().contiguous()
        site = describe("", dense).site
        digest = digest_memory(dense.data_ptr(), dense.element_size(), site.shape, ())
        key = TensorKey(digest, site.dtype, site.shape)
        if key not in self._kept:
            self._kept.add(key)
            self._room -= dense.nbytes
            self._sink.keep(key, ctypes.string_at(dense.data_ptr(), dense.nbytes))
        return key
