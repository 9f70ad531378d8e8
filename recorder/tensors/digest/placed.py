"""The digest of a shard at its place in the whole tensor, so that the shards' digests add up.

Zeros add nothing to a digest. A box that is not one run of the whole tensor is therefore copied,
a slab at a time, between zeros that stand for the other ranks' elements.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch

from tracetui.trace.boxes import Shape
from tracetui.trace.digest import digest_bytes
from tracetui.trace.records import Placement

from ...buffer.records import Digest
from ...torch_compat import eager as private
from ..pieces import as_boxes
from .deferred import defer, defer_sum, defers_on_host
from .host import digest_memory, memory_at

HOST_SLAB_BYTES = 1 << 20  # stays in cache
DEVICE_SLAB_BYTES = 1 << 26

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def digest_placed(shard: torch.Tensor, placement: Placement) -> Digest:
    if not shard.numel():
        return 0
    if placement.start is not None and placement.box == placement.whole:
        placement = Placement((math.prod(placement.whole),), (placement.start,), placement.group)
    whole, offsets = placement.whole, placement.offsets
    on_host = shard.is_cpu and not defers_on_host()
    with private.unobserved():
        # As integers, so that no copy can touch a NaN's bits.
        bits = shard.detach().resolve_conj().resolve_neg()
        bits = bits.view(_INTEGERS.get(bits.element_size(), bits.dtype))
        if not on_host and placement.start is None and bits.shape[1:] == whole[1:]:
            return defer(bits, offsets[0] * math.prod(whole[1:]) if whole else 0)
        most = (HOST_SLAB_BYTES if on_host else DEVICE_SLAB_BYTES) // bits.element_size()
        boxes = as_boxes(bits, placement)
        runs = (run for box, at in boxes for run in _runs(box, whole, at, 0, most))
        if on_host:
            return sum(_digest_run(run, first) for run, first in runs) % 2**64
        return defer_sum(runs, bits.device)


def _runs(
    box: torch.Tensor, whole: Shape, offsets: Shape, base: int, most: int
) -> Iterator[tuple[torch.Tensor, int]]:
    """Contiguous tensors, each with the row-major index of its first element in the whole."""
    row = math.prod(whole[1:])
    first = base + (offsets[0] * row if whole else 0)
    if box.shape[1:] == whole[1:] and box.is_contiguous():
        yield box, first
    elif row > most:
        for at in range(len(box)):
            yield from _runs(box[at], whole[1:], offsets[1:], first + at * row, most)
    else:
        inner = zip(offsets[1:], box.shape[1:], strict=True)
        window = (slice(None), *(slice(start, start + size) for start, size in inner))
        for at in range(0, len(box), most // row):
            rows = box[at : at + most // row]
            slab = rows.new_zeros((len(rows), *whole[1:]))
            slab[window] = rows
            yield slab, first + at * row


def _digest_run(run: torch.Tensor, first: int) -> int:
    item = run.element_size()
    if not first:
        return digest_memory(run.data_ptr(), item, tuple(run.shape), ())
    data = np.frombuffer(memory_at(run.data_ptr(), run.nbytes), np.uint8)
    if item == 8:
        return digest_bytes(data, wide=True, offset=first)
    word, lead = divmod(first * item, 4)
    if not lead:
        return digest_bytes(data, offset=word)
    shared = np.concatenate([np.zeros(lead, np.uint8), data[: 4 - lead]])
    return digest_bytes(shared, offset=word) + digest_bytes(data[4 - lead :], offset=word + 1)
