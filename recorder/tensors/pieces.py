"""One rank's part of a tensor that a library has cut by hand, with its place in the whole."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from tracetui.trace.boxes import Shape, boxes_of
from tracetui.trace.records import Placement

from ..torch_compat import eager as private


@dataclass(frozen=True, eq=False)
class Piece:
    """One rank's part of a tensor, with its place in the whole.

    It may stand wherever state or a gradient is read. The ranks' digests then add up.
    """

    tensor: torch.Tensor  # a view of the library's memory
    placement: Placement

    def at_same_place(self, tensor: torch.Tensor) -> "Piece":
        """Another tensor that is cut in the same way, such as this weight's momentum."""
        return Piece(tensor, self.placement)


def flat_piece(flat: torch.Tensor, at: int, shape: Shape, group: str) -> Piece:
    """What a rank's partition of a flat buffer holds of one tensor in that buffer.

    `at` is the index in `flat` of the tensor's first element. It is negative if the tensor begins
    in an earlier partition. The piece is empty if none of the tensor is in this one.
    """
    shape = tuple(shape)
    return flat_piece_of_shard(flat, at, shape, Placement(shape, (0,) * len(shape), group))


def flat_piece_of_shard(flat: torch.Tensor, at: int, shape: Shape, shard: Placement) -> Piece:
    """The same for a tensor that is itself a box of the whole, as under tensor parallelism."""
    first = min(max(at, 0), flat.numel())
    count = max(min(at + math.prod(shape), flat.numel()) - first, 0)
    elements = flat
    if flat.shape != (count,) or flat.requires_grad:  # most of ZeRO 3's need no cut, which is slow
        with private.unobserved():
            elements = flat.detach().reshape(-1)[first : first + count]
    return Piece(elements, shard._replace(box=tuple(shape), start=first - at if count else 0))


def as_boxes(tensor: torch.Tensor, placement: Placement) -> Iterator[tuple[torch.Tensor, Shape]]:
    """Views of a shard or a flat piece that have the whole's dimensions, each with its offsets."""
    if placement.start is None:
        yield tensor, placement.offsets
        return
    for first, shape, offsets in boxes_of(placement, tuple(tensor.shape)):
        yield tensor[first : first + math.prod(shape)].view(shape), offsets
