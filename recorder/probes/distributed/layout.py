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
from ...tensors.groups import group_text
from ...tensors.sketch.sketcher import Position
from ...torch_compat import eager as private

Cut = tuple[int, int, int]  # interleaved pieces, ranks along the mesh's dimension, this rank
Indices = NDArray[np.int64]


def mesh_group(mesh: Any) -> str:
    with private.unobserved():
        return group_text(tuple(mesh.mesh.flatten().tolist()))


class Placements:
    """Finds where a shard or a replica lies, and which ranks hold the rest."""

    def __init__(self, sink: Sink, replicas: Callable[[torch.Tensor], str | None]) -> None:
        self._sink = sink
        self._replicas = replicas
        # Each one's group and our coordinate: at exit, torch.distributed can no longer say.
        self._meshes: weakref.WeakKeyDictionary[Any, tuple[str, Any]] = weakref.WeakKeyDictionary()
        self._layouts: set[str] = set()

    def place(self, tensor: torch.Tensor, parameter: torch.Tensor | None) -> Placement | None:
        """Where the tensor lies among the ranks.

        `parameter` is the tensor itself, or the one whose optimizer state it is.
        """
        if private.is_dtensor(tensor):
            return self._place_shard(tensor)
        group = None if parameter is None else self._replicas(parameter)
        if group is None or tensor.layout is not torch.strided:
            return None
        return Placement(tuple(tensor.shape), (0,) * tensor.dim(), group)

    def position(self, tensor: Any) -> Position | None:
        """Where a DTensor's local part lies, for its sketch. None if the parts do not add up."""
        mesh = tensor.device_mesh
        if (coordinate := self._on_mesh(mesh)[1]) is None:
            return None
        whole, local = tuple(tensor.shape), tuple(private.local_tensor(tensor).shape)
        return _position(whole, local, tuple(tensor.placements), tuple(mesh.shape), coordinate)

    def _on_mesh(self, mesh: Any) -> tuple[str, Any]:
        if mesh not in self._meshes and is_distributed():
            self._register(mesh)
        return self._meshes.get(mesh, ("", None))

    def _place_shard(self, tensor: Any) -> Placement | None:
        mesh = tensor.device_mesh
        group, coordinate = self._on_mesh(mesh)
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
    found = _position(whole, local, placements, mesh_shape, coordinate)
    if found is None or found.is_partial or any(len(runs) > 1 for runs in found.runs):
        return None
    return tuple(runs[0].start for runs in found.runs)


@functools.lru_cache(maxsize=4096)
def _position(
    whole: tuple[int, ...],
    local: tuple[int, ...],
    placements: tuple[Any, ...],
    mesh_shape: tuple[int, ...],
    coordinate: tuple[int, ...],
) -> Position | None:
    cuts: list[list[Cut]] = [[] for _ in whole]
    share, is_partial = 1.0, False
    for placement, ranks, rank in zip(placements, mesh_shape, coordinate, strict=True):
        if placement.is_shard() or hasattr(placement, "split_factor"):
            cuts[placement.dim].append((int(getattr(placement, "split_factor", 1)), ranks, rank))
        elif placement.is_replicate():
            share /= ranks
        # Its subclasses, for a norm or a masked embedding, are no plain sums.
        elif type(placement).__name__ == "Partial" and placement.reduce_op in ("sum", "avg"):
            share, is_partial = share / (ranks if placement.reduce_op == "avg" else 1), True
        else:
            return None
    runs = tuple(_runs(size, each) for size, each in zip(whole, cuts, strict=True))
    if tuple(sum(map(len, each)) for each in runs) != local:
        return None
    return Position(whole, runs, share, is_partial)


def _runs(size: int, cuts: list[Cut]) -> tuple[range, ...]:
    """The indices that this rank keeps of one dimension, as runs that lie side by side."""
    if not cuts:
        return (range(size),)
    kept: Indices = np.arange(size, dtype=np.int64)
    for pieces, ranks, rank in cuts:
        parts = [_chunk(_chunk(kept, pieces, at), ranks, rank) for at in range(pieces)]
        kept = np.concatenate(parts)
    if not len(kept):
        return (range(size, size),)
    runs = np.split(kept, np.flatnonzero(np.diff(kept) != 1) + 1)
    return tuple(range(int(run[0]), int(run[-1]) + 1) for run in runs)


def _chunk(indices: Indices, count: int, at: int) -> Indices:
    """As torch.chunk cuts: equal parts, then a shorter one, then empty ones."""
    length = -(-len(indices) // count)
    return indices[at * length : (at + 1) * length]
