"""The private names of FSDP1. tests/stacks/test_fsdp1.py fails if a release moves one."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

WRAPPER = "torch.distributed.fsdp.fully_sharded_data_parallel", "FullyShardedDataParallel"
RUNTIME = "torch.distributed.fsdp", "_runtime_utils"
REDUCES = "_reduce_grad", "_reduce_grad_no_shard"  # each is given a wrapper and its handle
FLAT_PARAMETER = "_flat_param"  # its name in the wrapped module, without `use_orig_params`


class Flattened(NamedTuple):
    """One parameter in a flat parameter."""

    holders: list[tuple[nn.Module, str]]  # several if it is tied
    parameters: list[torch.Tensor]  # with `use_orig_params`, what each of the holders has
    shape: tuple[int, ...]
    first: int  # the index of its first element in the unsharded flat parameter
    number: int  # among the parts that a forward pass splits that into, padding included


def flat_parameter(wrapper: Any) -> torch.Tensor | None:
    """A wrapper's flat parameter. None if its children have all the weights."""
    flat: torch.Tensor | None = getattr(vars(wrapper).get("_handle"), "flat_param", None)
    return flat


def flattened(flat: Any) -> Iterator[Flattened]:
    places, first = [], 0
    for number, size in enumerate(flat._numels_with_padding):
        if not flat._is_padding_mask[number]:
            places.append((first, number))
        first += size
    for at, (name, module, _) in enumerate(flat._param_infos):
        holders = [(module, name)]
        parameters = [] if flat._params is None else [flat._params[at]]
        for number, tie in enumerate(flat._shared_param_infos):
            if tie.prim_module is module and tie.prim_param_name == name:
                holders.append((tie.module, tie.param_name))
                parameters += [flat._shared_params[number]] if parameters else []
        yield Flattened(holders, parameters, tuple(flat._shapes[at]), *places[at])


def viewed_part(node: Any) -> tuple[torch.Tensor, int] | None:
    """For the node of a view of one part of a split leaf: the leaf, and that part's number."""
    if len(edges := node.next_functions) != 1:
        return None
    split, number = edges[0]
    if type(split).__name__ != "SplitWithSizesBackward0":
        return None
    leaf = getattr(split.next_functions[0][0], "variable", None)
    return None if leaf is None else (leaf, number)


def first_in_shard(wrapper: Any) -> int:
    """The index of this rank's first element in the unsharded flat parameter."""
    handle = wrapper._handle
    return handle.rank * handle.flat_param._sharded_size[0] if handle.uses_sharded_strategy else 0


def replicating_group(wrapper: Any) -> Any:
    """The group that holds copies of this rank's shard. None unless the sharding is hybrid."""
    return vars(wrapper).get("_inter_node_pg")


def own_shard(flat: Any) -> torch.Tensor:
    # While its module runs, the flat parameter itself is gathered or in a lower precision.
    shard: torch.Tensor = getattr(flat, "_local_shard", flat)
    is_at_rest = flat.shape == shard.shape and flat.dtype == shard.dtype
    return (flat if is_at_rest else shard).data
