"""The private names of torch.distributed. tests/distributed/test_private.py pins them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tracetui.trace.vocabulary import CollectiveName as Name

from .eager import DispatchMode, hidden_from_dynamo, hide_from_dynamo
from .features import find

_C: Any = torch._C
_kept_libraries: list[Any] = []

Future: Any = find("torch._C.Future")
Reducer: Any = find("torch._C._distributed_c10d.Reducer")
COLLECT_FUTURES = _C, "_collect_all"  # behind torch.futures.wait_all and collect_all
REGISTER_WORK = find("torch._C._distributed_c10d"), "_register_work"  # for wait_tensor to find
FUNCTIONAL = "_c10d_functional"
WAIT = f"{FUNCTIONAL}::wait_tensor"
START_COALESCING, END_COALESCING = "_start_coalescing", "_end_coalescing"
BROADCAST_COALESCED = "_broadcast_coalesced"  # in torch.distributed: DDP's weights and buffers
REBUILD_BUCKETS = "_rebuild_buckets"
JOINED_REDUCE, JOINED_UNUSED = "_match_all_reduce_for_bwd_pass", "_match_unused_params_allreduce"
FSDP_GROUP = ("torch.distributed.fsdp._fully_shard._fsdp_param_group", "FSDPParamGroup")
FSDP_PARAMETER = ("torch.distributed.fsdp._fully_shard._fsdp_param", "FSDPParam")
ANY_PIPELINE_STAGE = ("torch.distributed.pipelining.stage", "_PipelineStageBase")
PIPELINE_STAGE = ("torch.distributed.pipelining.stage", "PipelineStage")
PARAMETER_GROUPS = ("torch.distributed.pipelining", "_backward", "get_param_groups")
SHAPE_INFERENCE = "_forward_metadata_inference", "_backward_metadata_inference", "_shape_inference"


class GroupMethod(NamedTuple):
    """A method of ProcessGroup: the positions of its input and its output."""

    name: str
    sends: int | None = None
    receives: int | None = None


# Releases differ in which of these they have.
METHODS = {
    spelling: method
    for method, spellings in {
        GroupMethod(Name.ALL_REDUCE, 0, 0): "allreduce allreduce_coalesced",
        GroupMethod(Name.ALL_GATHER, 1, 0): "allgather allgather_coalesced _allgather_base "
        "allgather_into_tensor_coalesced all_gather_single all_gather_single_coalesced",
        GroupMethod(Name.REDUCE_SCATTER, 1, 0): "reduce_scatter _reduce_scatter_base "
        "reduce_scatter_tensor_coalesced reduce_scatter_single reduce_scatter_single_coalesced",
        GroupMethod(Name.ALL_TO_ALL, 1, 0): "alltoall alltoall_base all_to_all_single",
        GroupMethod(Name.BARRIER): "barrier monitored_barrier",
        GroupMethod(Name.RECV, None, 0): "recv recv_anysource",
        GroupMethod(Name.SEND, 0): "send",
        GroupMethod(Name.BROADCAST, 0, 0): "broadcast",
        GroupMethod(Name.REDUCE, 0, 0): "reduce",
        GroupMethod(Name.GATHER, 1, 0): "gather gather_single gather_into_tensor",
        GroupMethod(Name.SCATTER, 1, 0): "scatter",
    }.items()
    for spelling in spellings.split()
}
FUNCTIONAL_OPS = {
    f"{FUNCTIONAL}::{op}": name
    for name, ops in {
        Name.ALL_REDUCE: "all_reduce all_reduce_ all_reduce_coalesced all_reduce_coalesced_",
        Name.ALL_GATHER: "all_gather_into_tensor all_gather_into_tensor_out "
        "all_gather_into_tensor_coalesced",
        Name.REDUCE_SCATTER: "reduce_scatter_tensor reduce_scatter_tensor_out "
        "reduce_scatter_tensor_coalesced",
        Name.ALL_TO_ALL: "all_to_all_single",
        Name.BROADCAST: "broadcast broadcast_",
        Name.SEND: "isend",
        Name.RECV: "irecv",
    }.items()
    for op in ops.split()
}
SHARD_EXCHANGE = "_dtensor::shard_dim_alltoall"  # it has waited by the time that it returns
BATCHED_TRANSFERS = f"{FUNCTIONAL}::batch_p2p_ops"

Interceptor = Callable[[Callable[[], Any], dict[str, Any]], Any]


def intercept(kernels: dict[str, Interceptor]) -> Callable[[], None]:
    """Wrap ops just above their backend, where every tensor is plain. Returns the undo.

    A kernel is given the real call and its arguments by name. Unlike a dispatch mode, this
    leaves every other op alone.
    """
    key = _C.DispatchKey.BackendSelect
    below = _C._dispatch_keyset_full_after(key)
    libraries: dict[str, Any] = {}
    running: list[None] = []

    def register(namespace: str, name: str, op: Any, kernel: Interceptor) -> None:
        names = [argument.name for argument in op._schema.arguments]

        def run(keys: Any, *args: Any, **kwargs: Any) -> Any:
            running.append(None)
            try:
                given = {**dict(zip(names, args, strict=False)), **kwargs}
                return kernel(lambda: op.redispatch(keys & below, *args, **kwargs), given)
            finally:
                running.pop()

        hide_from_dynamo(run.__code__, callees_too=True)
        if namespace not in libraries:
            libraries[namespace] = torch.library.Library(namespace, "IMPL")  # type: ignore[no-untyped-call]
        libraries[namespace].impl(name, run, key.name, with_keyset=True)

    for qualified, kernel in kernels.items():
        namespace, _, name = qualified.partition("::")
        op = getattr(getattr(getattr(torch.ops, namespace), name, None), "default", None)
        if op is not None and not _C._dispatch_has_kernel_for_dispatch_key(qualified, key):
            register(namespace, name, op, kernel)

    def undo() -> None:
        if running:  # a kernel cannot be freed from inside itself; it stays, and passes calls on
            _kept_libraries.extend(libraries.values())
            return
        for library in libraries.values():
            library._destroy()

    return undo


def resolve_group(group: Any) -> Any:
    """A functional collective names its group, or holds it boxed."""
    if isinstance(group, str):
        return _C._distributed_c10d._resolve_process_group(group)
    if isinstance(group, _C.ScriptObject):
        return _C._distributed_c10d.ProcessGroup.unbox(group)
    return group


def stage_module(stage: object) -> object:
    """What a pipeline stage runs. None if its constructor raised before that was set."""
    return vars(stage).get("submod")


def source_rank(work: Any) -> int:
    return int(work._source_rank())


def after_graph(callback: Callable[[], None]) -> None:
    """From inside a backward pass: run this once every node has, before later such callbacks."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def accumulation_hooks(parameter: torch.Tensor) -> int:
    return len(getattr(parameter, "_post_accumulate_grad_hooks", None) or ())


class _NoCopies(DispatchMode):  # type: ignore[misc]
    """Answers `zeros_like` with its argument."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # that would import Dynamo

    @hidden_from_dynamo
    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if op is torch.ops.aten.zeros_like.default else op(*args, **kwargs or {})


def bucket_parameters(reducer: Any) -> list[list[torch.Tensor]]:
    # The only call that lists them also makes zeros of every bucket's size, if it is let.
    with _C.DisableTorchFunction(), _NoCopies():
        return [bucket.parameters() for bucket in reducer._get_zeros_like_grad_buckets()]


def comm_hook_names(ddp: Any) -> list[str]:
    hooks = getattr(ddp, "_comm_hooks", ())
    return [getattr(hook, "__name__", type(hook).__name__) for hook, _ in hooks]


def unsharded_copies(fsdp_parameter: Any) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """What FSDP2 puts in a module in the place of the sharded parameter, each paired with it."""
    names = ("_unsharded_param", "_sharded_post_forward_param")
    copies = (getattr(fsdp_parameter, name, None) for name in names)
    return [(copy, fsdp_parameter.sharded_param) for copy in copies if copy is not None]


def sharded_parameters(fsdp_group: Any) -> list[torch.Tensor]:
    return [each.sharded_param for each in fsdp_group.fsdp_params]


def fsdp_mesh(fsdp_group: Any) -> Any:
    return fsdp_group.mesh_info.mesh


def reduces_gradients(fsdp_group: Any) -> bool:
    """Whether the group reduces, which it does not while gradient synchronisation is off."""
    return bool(fsdp_group.reduce_grads)


def completes_a_reduce(fsdp_group: Any) -> bool:
    """Whether the group has gradients, and its reduce includes the all-reduce across replicas."""
    return bool(fsdp_group.all_reduce_grads) and any(
        each.unsharded_accumulated_grad is not None
        or any(copy.grad is not None for copy, _ in unsharded_copies(each))
        for each in fsdp_group.fsdp_params
    )
