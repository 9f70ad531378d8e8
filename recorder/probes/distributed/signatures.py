"""What each way of calling a collective sends and receives."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ...tensors.leaves import tensors_in
from ...torch_compat import c10d as private

POINT_TO_POINT = frozenset({"send", "recv"})
REDUCING = frozenset({"all_reduce", "reduce_scatter", "reduce"})
FROM_ROOT = frozenset({"broadcast", "scatter"})
TO_ROOT = frozenset({"reduce", "gather"})


class Method(NamedTuple):
    """A method of ProcessGroup: the positions of its input and its output."""

    name: str
    sends: int | None = None
    receives: int | None = None


def _each(methods: str, method: Method) -> dict[str, Method]:
    return dict.fromkeys(methods.split(), method)


# Releases differ in which of these they have.
METHODS = {
    **_each("allreduce allreduce_coalesced", Method("all_reduce", 0, 0)),
    **_each(
        "allgather allgather_coalesced _allgather_base allgather_into_tensor_coalesced "
        "all_gather_single all_gather_single_coalesced",
        Method("all_gather", 1, 0),
    ),
    **_each(
        "reduce_scatter _reduce_scatter_base reduce_scatter_tensor_coalesced "
        "reduce_scatter_single reduce_scatter_single_coalesced",
        Method("reduce_scatter", 1, 0),
    ),
    **_each("alltoall alltoall_base all_to_all_single", Method("all_to_all", 1, 0)),
    **_each("barrier monitored_barrier", Method("barrier")),
    **_each("recv recv_anysource", Method("recv", None, 0)),
    "send": Method("send", 0),
    "broadcast": Method("broadcast", 0, 0),
    "reduce": Method("reduce", 0, 0),
    **_each("gather gather_single gather_into_tensor", Method("gather", 1, 0)),
    "scatter": Method("scatter", 1, 0),
}

FUNCTIONAL_OPS = {
    f"{private.FUNCTIONAL}::{op}": name
    for name, ops in {
        "all_reduce": "all_reduce all_reduce_ all_reduce_coalesced all_reduce_coalesced_",
        "all_gather": "all_gather_into_tensor all_gather_into_tensor_out "
        "all_gather_into_tensor_coalesced",
        "reduce_scatter": "reduce_scatter_tensor reduce_scatter_tensor_out "
        "reduce_scatter_tensor_coalesced",
        "all_to_all": "all_to_all_single",
        "broadcast": "broadcast broadcast_",
        "send": "isend",
        "recv": "irecv",
    }.items()
    for op in ops.split()
}
# It has waited by the time that it returns.
SHARD_EXCHANGE = "_dtensor::shard_dim_alltoall"
BATCHED_TRANSFERS = f"{private.FUNCTIONAL}::batch_p2p_ops"


@dataclass
class Request:
    name: str
    group: Any
    inputs: list[torch.Tensor] = field(default_factory=list)
    outputs: list[torch.Tensor] = field(default_factory=list)
    peer: int | None = None  # as a rank of the group
    op: str | None = None


def of_method(method: str, group: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Request:
    name, sends, receives = METHODS[method]
    # In every overload the outputs come first, then the inputs, then the root or the options.
    keys = sorted(kwargs, key=lambda k: ("output" not in k, "input" not in k, "tensor" not in k))
    values = [*args, *(kwargs[key] for key in keys if key not in ("tag", "timeout"))]
    request = Request(name, group)
    request.inputs = [] if sends is None else list(tensors_in(values[sends : sends + 1]))
    request.outputs = [] if receives is None else list(tensors_in(values[receives : receives + 1]))
    rest = values[(sends or 0) + 1 :]
    if name in FROM_ROOT | TO_ROOT | POINT_TO_POINT and method != "recv_anysource":
        peer = getattr(rest[0], "rootRank", rest[0]) if rest else 0
        request.peer = peer if isinstance(peer, int) else None
    if name in REDUCING:
        request.op = next(filter(None, map(_op_name, rest)), "sum")
    return request


def _op_name(value: Any) -> str | None:
    op = getattr(value, "reduceOp", value)
    name = getattr(getattr(op, "op", op), "name", None)
    return name.lower() if isinstance(name, str) else None


def of_functional(name: str, given: dict[str, Any]) -> Request:
    """Its outputs are what the op returns."""
    request = Request(name, private.resolve_group(given["group_name"]))
    if name != "recv":
        request.inputs = list(tensors_in(next(iter(given.values()))))
    request.peer = given.get("src", given.get("dst"))
    request.op = str(given["reduce_op"]).lower() if "reduce_op" in given else None
    return request


def of_batch(given: dict[str, Any]) -> list[Request]:
    group = private.resolve_group(given["group_name"])
    transfers = zip(given["op_list"], given["peer_list"], given["tensors"], strict=False)
    return [
        Request("send", group, [tensor], [], peer)
        if "send" in kind
        else Request("recv", group, [], [tensor], peer)
        for kind, peer, tensor in transfers
    ]
