"""Where DeepSpeed keeps each parameter's weight, master weight, gradient and optimizer state.

Only attributes are read. Its own accessors, such as `safe_get_full_grad`, start collectives.
"""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from tracetui.trace.records import Placement
from tracetui.trace.vocabulary import SlotName

from ...state.updater import OptimizerGroup, Updater
from ...tensors.groups import group_text, members
from ...tensors.pieces import Piece, flat_piece
from ...torch_compat import eager as private
from ..torch_optim import TorchUpdater


def weight_of(parameter: Any) -> Piece | None:
    """This rank's partition of a weight under ZeRO 3, or its copy of the whole under 1 and 2."""
    own = vars(parameter)
    if (partition := own.get("ds_tensor")) is not None:
        if partition.status.name != "AVAILABLE":  # it is on disk
            return partition_of(parameter, _unread(partition, partition.ds_numel))
        if partition.dtype != parameter.dtype:  # a frozen weight that is stored quantized
            return _whole(partition, group_text((_own_rank(parameter.ds_process_group),)))
        return partition_of(parameter, partition)
    if (group := own.get("_dp_group")) is not None:
        return _whole(parameter, group_text(members(group)))
    return None


def partition_of(parameter: Any, partition: torch.Tensor) -> Piece:
    """One parameter's partition under ZeRO 3, with its place in the whole.

    ZeRO 3 cuts each parameter by itself, into equal runs. The last may end in padding.
    """
    group = parameter.ds_process_group
    at = -group.rank() * parameter.ds_tensor.ds_numel
    return flat_piece(partition, at, parameter.ds_shape, group_text(members(group)))


def _own_rank(group: Any) -> int:
    rank: int = group.rank()
    return members(group)[rank]


def _whole(tensor: torch.Tensor, group: str) -> Piece:
    return Piece(tensor, Placement(tuple(tensor.shape), (0,) * tensor.dim(), group))


def _unread(like: torch.Tensor, *shape: int) -> torch.Tensor:
    with private.unobserved():
        return torch.empty(shape, dtype=like.dtype, device="meta")


class _Master(NamedTuple):
    """One tensor that the inner optimizer steps, and the parameters that it stands for."""

    tensor: torch.Tensor
    group_number: int  # among the inner optimizer's groups
    parameters: Sequence[Any]
    starts: Sequence[int]  # where each begins in `tensor`; negative if on an earlier rank
    ranks: Any = None  # the process group that it is partitioned over


def _starts(sizes: Sequence[int], first: int = 0) -> list[int]:
    return list(accumulate(sizes, initial=first))[:-1]


def _partition(
    tensor: torch.Tensor, number: int, parameters: Sequence[Any], starts: Sequence[int], ranks: Any
) -> _Master:
    """One rank's equal share of a flat buffer, in which the parameters begin at `starts`."""
    first = ranks.rank() * tensor.numel()
    return _Master(tensor, number, parameters, [each - first for each in starts], ranks)


class _MasterUpdater(Updater):
    """A DeepSpeed optimizer, which steps a torch one over master weights."""

    has_inner_optimizer = True

    @abstractmethod
    def _masters(self) -> Iterator[_Master]: ...

    def _cut(self, master: _Master, at: int, flat: torch.Tensor) -> torch.Tensor | Piece:
        """The share of the master's `at`th parameter in a tensor that is laid out like it."""
        shape, start = master.parameters[at].shape, master.starts[at]
        if master.ranks is not None:
            return flat_piece(flat, start, shape, group_text(members(master.ranks)))
        with private.unobserved():
            return flat.detach().reshape(-1)[start : start + shape.numel()].view(shape)

    def _state_of(self, master: _Master) -> Mapping[str, object]:
        state: Mapping[str, object] = self.optimizer.optimizer.state.get(master.tensor, {})
        return state

    @cached_property
    def _places(self) -> dict[int, tuple[_Master, int]]:
        return {id(p): (m, at) for m in self._masters() for at, p in enumerate(m.parameters)}

    @cached_property
    def _groups(self) -> list[OptimizerGroup]:
        # Read as the update begins: ZeRO then shows the inner optimizer one group at a time.
        own = dict(enumerate(TorchUpdater(self.optimizer.optimizer).groups()))
        held: dict[int, list[torch.Tensor]] = {number: [] for number in own}
        for master in self._masters():
            held.setdefault(master.group_number, []).extend(master.parameters)
        return [
            OptimizerGroup(parameters, own[number].hyperparameters if number in own else {})
            for number, parameters in held.items()
        ]

    def groups(self) -> list[OptimizerGroup]:
        return self._groups

    def state(self) -> dict[torch.Tensor, dict[str, object]]:
        found: dict[torch.Tensor, dict[str, object]] = {}
        for master in self._masters():
            whole = {SlotName.MASTER_WEIGHT: master.tensor, **self._state_of(master)}
            for at, parameter in enumerate(master.parameters):
                own = found[parameter] = {}
                for key, value in whole.items():
                    if not isinstance(value, torch.Tensor) or not value.dim():
                        own[key] = value  # such as the count of steps
                    elif value.shape == master.tensor.shape:
                        own[key] = self._cut(master, at, value)
                    elif not at:  # laid out in its own way, as an 8-bit optimizer's scales are
                        own[key] = value
        return found

    def gradient(self, parameter: torch.Tensor) -> torch.Tensor | Piece | None:
        master, at = self._places[id(parameter)]
        return None if master.tensor.grad is None else self._cut(master, at, master.tensor.grad)

    def stepped_by(self, inner: Updater) -> set[int]:
        stepped = inner.parameter_ids()
        return {key for key, (master, _) in self._places.items() if id(master.tensor) in stepped}

    def inner_optimizers(self) -> list[torch.optim.Optimizer]:
        return [self.optimizer.optimizer]

    def defaults(self) -> Mapping[str, object]:
        return TorchUpdater(self.optimizer.optimizer).defaults()


class ZeroUpdater(_MasterUpdater):
    """ZeRO 1 and 2: each group is one flat buffer, cut into equal parts across parameters."""

    def _masters(self) -> Iterator[_Master]:
        zero = self.optimizer
        for number, tensor in enumerate(zero.single_partition_of_fp32_groups):
            parameters = zero.round_robin_bit16_groups[number]
            if hasattr(zero, "round_robin_bit16_offsets"):  # there may be gaps, for alignment
                starts = zero.round_robin_bit16_offsets[number]
            else:
                starts = _starts([each.numel() for each in parameters])
            yield _partition(tensor, number, parameters, starts, zero.real_dp_process_group[number])


class Bf16Updater(_MasterUpdater):
    """ZeRO 1 with bfloat16 weights whose gradients add up in float32."""

    def _masters(self) -> Iterator[_Master]:
        zero = self.optimizer
        for number, tensor in enumerate(zero.fp32_groups_flat_partition):
            parameters = zero.bf16_groups[number]
            starts = _starts([each.numel() for each in parameters])
            yield _partition(tensor, number, parameters, starts, zero.real_dp_process_group[number])


class Zero3Updater(_MasterUpdater):
    """ZeRO 3: a master holds this rank's partition of each parameter of a sub-group."""

    def _masters(self) -> Iterator[_Master]:
        zero = self.optimizer
        for number, tensor in enumerate(zero.fp32_partitioned_groups_flat):
            parameters = zero.fp16_groups[number]
            starts = _starts([each.ds_tensor.ds_numel for each in parameters])
            yield _Master(tensor, zero.sub_group_to_group_id[number], parameters, starts)

    def _cut(self, master: _Master, at: int, flat: torch.Tensor) -> Piece:
        parameter, start = master.parameters[at], master.starts[at]
        size = parameter.ds_tensor.ds_numel
        if flat.numel() < start + size:  # it is on disk
            return partition_of(parameter, _unread(flat, size))
        with private.unobserved():
            return partition_of(parameter, flat.detach()[start : start + size])

    def inner_optimizers(self) -> list[torch.optim.Optimizer]:
        return []

    def _state_of(self, master: _Master) -> Mapping[str, object]:
        # With part of the state offloaded, a second optimizer steps the rest.
        backup = getattr(self.optimizer, "backup_optimizer", None)
        return super()._state_of(master) or (backup.state.get(master.tensor, {}) if backup else {})

    def state(self) -> dict[torch.Tensor, dict[str, object]]:
        # Small parameters stay gathered, and it is that copy which the next pass reads.
        found = super().state()
        parameter: Any
        for parameter, own in found.items():
            if parameter.ds_persist:
                is_gathered = parameter.ds_status.name == "AVAILABLE"
                with private.unobserved():  # detached: the parameter is emptied when it is freed
                    copy = parameter.detach() if is_gathered else None
                copy = _unread(parameter, *parameter.ds_shape) if copy is None else copy
                group = group_text(members(parameter.ds_process_group))
                own[SlotName.GATHERED_WEIGHT] = _whole(copy, group)
        return found


class FusedUpdater(_MasterUpdater):
    """16-bit weights without ZeRO, under a fused optimizer: one flat master for each group."""

    def _masters(self) -> Iterator[_Master]:
        for number, tensor in enumerate(self.optimizer.fp32_groups_flat):
            parameters = self.optimizer.fp16_groups[number]
            yield _Master(tensor, number, parameters, _starts([p.numel() for p in parameters]))


class UnfusedUpdater(_MasterUpdater):
    """16-bit weights without ZeRO, under any other optimizer: one master for each parameter."""

    def _masters(self) -> Iterator[_Master]:
        for number, tensors in enumerate(self.optimizer.fp32_groups):
            for tensor, parameter in zip(tensors, self.optimizer.fp16_groups[number], strict=True):
                yield _Master(tensor, number, [parameter], [0])
