"""A collective's name, group, tensors and peer, from each of the ways to call one."""

from dataclasses import dataclass, field
from typing import Any

import torch

from tracetui.trace.vocabulary import POINT_TO_POINT, CollectiveName

from ...tensors.leaves import tensors_in
from ...torch_compat import c10d as private

REDUCING = {CollectiveName.ALL_REDUCE, CollectiveName.REDUCE_SCATTER, CollectiveName.REDUCE}
FROM_ROOT = {CollectiveName.BROADCAST, CollectiveName.SCATTER}
TO_ROOT = {CollectiveName.REDUCE, CollectiveName.GATHER}


@dataclass
class CollectiveCall:
    """A collective's arguments, however it was called."""

    name: str
    group: Any
    inputs: list[torch.Tensor] = field(default_factory=list)
    outputs: list[torch.Tensor] = field(default_factory=list)
    peer: int | None = None  # as a rank of the group
    op: str | None = None


def describe_method(
    method: str, group: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> CollectiveCall:
    name, sends, receives = private.METHODS[method]
    # In every overload the outputs come first, then the inputs, then the root or the options.
    keys = sorted(kwargs, key=lambda k: ("output" not in k, "input" not in k, "tensor" not in k))
    values = [*args, *(kwargs[key] for key in keys if key not in ("tag", "timeout"))]
    call = CollectiveCall(name, group)
    call.inputs = [] if sends is None else list(tensors_in(values[sends : sends + 1]))
    call.outputs = [] if receives is None else list(tensors_in(values[receives : receives + 1]))
    rest = values[(sends or 0) + 1 :]
    if name in FROM_ROOT | TO_ROOT | POINT_TO_POINT and method != "recv_anysource":
        peer = getattr(rest[0], "rootRank", rest[0]) if rest else 0
        call.peer = peer if isinstance(peer, int) else None
    if name in REDUCING:
        call.op = next(filter(None, map(_op_name, rest)), "sum")
    return call


def _op_name(value: Any) -> str | None:
    op = getattr(value, "reduceOp", value)
    name = getattr(getattr(op, "op", op), "name", None)
    return name.lower() if isinstance(name, str) else None


def describe_functional(name: str, given: dict[str, Any]) -> CollectiveCall:
    # Its outputs are what the op returns.
    call = CollectiveCall(name, private.resolve_group(given["group_name"]))
    if name != CollectiveName.RECV:
        call.inputs = list(tensors_in(next(iter(given.values()))))
    call.peer = given.get("src", given.get("dst"))
    call.op = str(given["reduce_op"]).lower() if "reduce_op" in given else None
    return call


def describe_batch(given: dict[str, Any]) -> list[CollectiveCall]:
    group = private.resolve_group(given["group_name"])
    transfers = zip(given["op_list"], given["peer_list"], given["tensors"], strict=False)
    return [
        CollectiveCall(CollectiveName.SEND, group, [tensor], [], peer)
        if "send" in kind
        else CollectiveCall(CollectiveName.RECV, group, [], [tensor], peer)
        for kind, peer, tensor in transfers
    ]
