"""Which ranks a group or a mesh holds, and where a DTensor's local part lies in the whole."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tracetui.trace.metadata import CaveatKind
from tracetui.trace.records import Placement

from ...fingerprint.machine import is_distributed
from ...output.sink import Sink
from ...tensors.groups import spelled
from ...torch_compat import eager as private

Cut = tuple[int, int, int]  # interleaved pieces, ranks along the mesh's dimension, this rank
Indices = NDArray[np.int64]


def mesh_group(mesh: Any) -> str:
    with private.unobserved():
        return spelled(tuple(mesh.mesh.flatten().tolist()))


class Placements:
    """Finds where a shard or a replica lies, and which ranks hold the rest."""

    def __init__(self, sink: Sink, replicas: Callable[[torch.Tensor], str | None]) -> None:
        self._sink = sink
        self._replicas = replicas
        # Each one's group and our coordinate: at exit, torch.distributed can no longer say.
        self._meshes: weakref.WeakKeyDictionary[Any, tuple[str, Any]] = weakref.WeakKeyDictionary()
        self._layouts: set[str] = set()

    def place(self, tensor: torch.Tensor, parameter: torch.Tensor | None) -> Placement | None:
        """`parameter` is the tensor itself, or the one whose optimizer state it is."""
        if private.is_dtensor(tensor):
            return self._place_shard(tensor)
        group = None if parameter is None else self._replicas(parameter)
        if group is None or tensor.layout is not torch.strided:
            return None
        return Placement(tuple(tensor.shape), (0,) * tensor.dim(), group)

    def _place_shard(self, tensor: Any) -> Placement | None:
        mesh = tensor.device_mesh
        if mesh not in self._meshes:
            if not is_distributed():
                return None
            self._register(mesh)
        group, coordinate = self._meshes[mesh]
        if coordinate is None:  # this rank is not on the mesh
            return None
        whole, local = tuple(tensor.shape), tuple(private.local_tensor(tensor).shape)
        offsets = _offsets(whole, local, tuple(tensor.placements), tuple(mesh.shape), coordinate)
        if offsets is None:
            placements = ", ".join(map(repr, tensor.placements))
            text = f"where shards placed as ({placements}) lie: they are not boxes of the whole"
            self._sink.caveat(CaveatKind.UNSEEN, text)
            return None
        return Placement(whole, offsets, group)

    def _register(self, mesh: Any) -> None:
        coordinate = mesh.get_coordinate()
        self._meshes[mesh] = mesh_group(mesh), None if coordinate is None else tuple(coordinate)
        names = mesh.mesh_dim_names or [""] * mesh.ndim
        sizes = (f"{name}={size}".lstrip("=") for name, size in zip(names, mesh.shape, strict=True))
        self._layouts.add(" x ".join(sizes))
        self._sink.describe({"layout.mesh": ", ".join(sorted(self._layouts))})


@functools.lru_cache(maxsize=4096)
def _offsets(
    whole: tuple[int, ...],
    local: tuple[int, ...],
    placements: tuple[Any, ...],
    mesh_shape: tuple[int, ...],
    coordinate: tuple[int, ...],
) -> tuple[int, ...] | None:
    cuts: list[list[Cut]] = [[] for _ in whole]
    for placement, ranks, rank in zip(placements, mesh_shape, coordinate, strict=True):
        if placement.is_shard() or hasattr(placement, "split_factor"):
            cuts[placement.dim].append((int(getattr(placement, "split_factor", 1)), ranks, rank))
        elif not placement.is_replicate():
            return None
    spans = [_span(size, each) for size, each in zip(whole, cuts, strict=True)]
    if tuple(None if span is None else len(span) for span in spans) != local:
        return None
    return tuple(span.start for span in spans if span is not None)


def _span(size: int, cuts: list[Cut]) -> range | None:
    """The indices that this rank keeps of one dimension, if they lie side by side."""
    if not cuts:
        return range(size)
    kept: Indices = np.arange(size, dtype=np.int64)
    for pieces, ranks, rank in cuts:
        parts = [_chunk(_chunk(kept, pieces, at), ranks, rank) for at in range(pieces)]
        kept = np.concatenate(parts)
    if not len(kept):
        return range(size, size)
    return range(int(kept[0]), int(kept[-1]) + 1) if (np.diff(kept) == 1).all() else None


def _chunk(indices: Indices, count: int, at: int) -> Indices:
    """As torch.chunk cuts: equal parts, then a shorter one, then empty ones."""
    length = -(-len(indices) // count)
    return indices[at * length : (at + 1) * length]
