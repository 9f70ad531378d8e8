"""Where each rank's part of a Megatron weight lies in the whole, and which ranks hold the rest.

Tensor parallelism cuts a weight into boxes. The distributed optimizer cuts the buffer that holds
those boxes into flat runs. A weight that is cut in another way, as experts are, is taken as a
whole of its own, of which only the data-parallel ranks hold copies.
"""

import sys
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from tracetui.trace.records import Placement

from ...core.instances import on_each_instance
from ...core.session import Session, guarded
from ...fingerprint.machine import is_distributed
from ...state.by_identity import ByIdentity
from ...tensors.groups import grid_text, members
from ...tensors.pieces import Piece, flat_piece_of_shard
from ...torch_compat import eager as private

_PACKAGE = "megatron.core"
_WRAPPER = "megatron.core.distributed.distributed_data_parallel", "DistributedDataParallel"
# By class, the dimension along which each parameter is cut. A weight's own `partition_dim` will
# not do: it is set by the initialisation, which a run that loads a checkpoint may skip.
_COLUMNS, _ROWS = {"weight": 0, "bias": 0}, {"weight": 1}
_CUTS = {
    "VocabParallelEmbedding": {"weight": 0},
    "ColumnParallelLinear": _COLUMNS,
    "TEColumnParallelLinear": _COLUMNS,
    "TELayerNormColumnParallelLinear": _COLUMNS,
    "RowParallelLinear": _ROWS,
    "TERowParallelLinear": _ROWS,
}
# These fuse several weights in one, and cut each of them by itself.
_FUSING = frozenset({"MambaMixer", "GatedDeltaNet"})
_CUT_WITHOUT_MARK = frozenset({"softmax_offset"})


class _Ranks(NamedTuple):
    """A process group, which may be destroyed before the last state is read."""

    members: tuple[int, ...]
    own: int  # this rank's place among them

    @classmethod
    def of(cls, group: Any) -> "_Ranks":
        if group is None:
            return cls((dist.get_rank(),), 0)
        return cls(members(group), group.rank())


@dataclass
class Shard:
    """This rank's part of one parameter, and the ranks that hold the rest."""

    shape: tuple[int, ...]
    whole: tuple[int, ...]
    offsets: tuple[int, ...]
    rank: int
    tensor_parallel: tuple[int, ...]
    data_parallel: tuple[int, ...]
    # With `overlap_param_gather`, the other elements are out of date until the next forward pass.
    current: range | None = None

    def placement(self) -> Placement:
        group = grid_text(self.rank, self.tensor_parallel, self.data_parallel)
        return Placement(self.whole, self.offsets, group)

    def box(self, tensor: torch.Tensor) -> Piece:
        """The `Piece` for a tensor of the parameter's shape."""
        if tensor.shape != self.shape:
            with private.unobserved():
                tensor = tensor.detach().reshape(self.shape)
        return Piece(tensor, self.placement())

    def run(self, elements: torch.Tensor, start: int) -> Piece:
        """The `Piece` for a flat tensor that holds the box's elements from `start` on."""
        return flat_piece_of_shard(elements, -start, self.shape, self.placement())

    def run_within(self, tensor: torch.Tensor, span: range) -> Piece:
        with private.unobserved():
            return self.run(tensor.detach().reshape(-1)[span.start : span.stop], span.start)


SHARDS = ByIdentity[Shard]()  # by parameter


class ShardFinder:
    """Fills `SHARDS` from the models that run, and from the wrappers that replicate them."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self._walked: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()

    def install(self) -> None:
        session = self.session
        session.state.reader.cut_weights.append(self._weight)
        on_each_instance(session, *_WRAPPER, self._note_wrapper)

    def _weight(self, parameter: torch.Tensor) -> Piece | None:
        if _PACKAGE not in sys.modules:
            return None
        if parameter not in SHARDS and is_distributed():
            for root in (model.root() for model in self.session.models.known):
                if root is not None and id(root) not in self._walked:
                    self._walked[id(root)] = root
                    _note_model(root, None)
        if (shard := SHARDS.get(parameter)) is None:
            return None
        if shard.current is None:
            return shard.box(parameter)
        return shard.run_within(parameter, shard.current)

    @guarded
    def _note_wrapper(self, wrapper: Any) -> None:
        if "expert_parallel_buffers" not in vars(wrapper) or not is_distributed():
            return
        _note_model(wrapper.module, _Ranks.of(wrapper.tp_group))
        settings = wrapper.ddp_config
        gathers_late = settings.use_distributed_optimizer and settings.overlap_param_gather
        for buffer in [*wrapper.buffers, *wrapper.expert_parallel_buffers]:
            ranks = _Ranks.of(buffer.data_parallel_group)
            for parameter, (start, stop, number) in buffer.param_index_map.items():
                if (shard := SHARDS.get(parameter)) is None:
                    continue
                shard.data_parallel = ranks.members
                if gathers_late:
                    bucket = buffer.buckets[number]
                    size = bucket.grad_data.numel() // len(ranks.members)
                    first = bucket.offset + ranks.own * size - start
                    shard.current = range(max(first, 0), max(min(first + size, stop - start), 0))
        self.session.sink.describe(
            {
                "layout.megatron.tensor_parallel": wrapper.tp_group.size(),
                "layout.megatron.data_parallel": wrapper.dp_cp_group.size(),
                "layout.megatron.distributed_optimizer": settings.use_distributed_optimizer,
                "layout.megatron.bucket_size": wrapper.bucket_size,
            }
        )


def _note_model(root: nn.Module, ranks: _Ranks | None) -> None:
    """Add a model's parameters to `SHARDS`.

    `ranks` are those of tensor parallelism. Without them, the model's own layers say.
    """
    if ranks is None:
        dense = (each for each in root.modules() if not vars(each).get("is_expert"))
        if (layer := next(filter(_cuts_of, dense), None)) is None:
            return
        ranks = _Ranks.of(_group_of(layer))
    for parameter, shard in _shards(root, ranks, parts=1):
        if parameter not in SHARDS and not private.is_dtensor(parameter):
            SHARDS[parameter] = shard


def _shards(
    module: nn.Module, ranks: _Ranks | None, parts: int
) -> Iterator[tuple[torch.Tensor, Shard]]:
    """Each parameter in the module, with its shard.

    `ranks` is None in a module whose cuts are not known. Each of `parts` is cut by itself.
    """
    kinds, cuts = _class_names(module), _cuts_of(module)
    if ranks is not None and len(ranks.members) > 1 and not _FUSING.isdisjoint(kinds):
        ranks = None
    for name, parameter in private.own_parameters(module).items():
        if parameter is None or nn.parameter.is_lazy(parameter):
            continue
        is_marked = getattr(parameter, "tensor_model_parallel", False) or name in _CUT_WITHOUT_MARK
        if ranks is None or not getattr(parameter, "allreduce", True):  # or an expert's
            yield parameter, _uncut(parameter, _Ranks.of(None))
        elif name in cuts:
            yield parameter, _cut(parameter, _Ranks.of(_group_of(module)), cuts[name], parts)
        else:
            yield parameter, _uncut(parameter, _Ranks.of(None) if is_marked else ranks)
    is_gated = "MLP" in kinds and getattr(module.config, "gated_linear_unit", False)
    for name, child in private.children(module).items():
        if child is not None:
            yield from _shards(child, ranks, 2 if is_gated and name == "linear_fc1" else 1)


def _uncut(parameter: torch.Tensor, ranks: _Ranks) -> Shard:
    shape, rank = tuple(parameter.shape), dist.get_rank()
    return Shard(shape, shape, (0,) * len(shape), rank, ranks.members, (rank,))


def _cut(parameter: torch.Tensor, ranks: _Ranks, dim: int, parts: int) -> Shard:
    shard = _uncut(parameter, ranks)
    shape = list(shard.shape)
    if parts > 1:  # a dimension for the parts makes one box of this rank's rows
        shape[dim : dim + 1] = parts, shape[dim] // parts
        dim += 1
    whole, offsets = list(shape), [0] * len(shape)
    whole[dim], offsets[dim] = shape[dim] * len(ranks.members), shape[dim] * ranks.own
    shard.shape, shard.whole, shard.offsets = tuple(shape), tuple(whole), tuple(offsets)
    return shard


def _class_names(module: nn.Module) -> list[str]:
    return [kind.__name__ for kind in type(module).__mro__ if kind.__module__.startswith(_PACKAGE)]


def _cuts_of(module: nn.Module) -> dict[str, int]:
    return next((_CUTS[name] for name in _class_names(module) if name in _CUTS), {})


def _group_of(layer: nn.Module) -> Any:
    # The layers of Transformer Engine have it under a private name.
    return vars(layer).get("_tp_group") or vars(layer).get("tp_group")
