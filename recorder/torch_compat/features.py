"""The optional parts of the recorder, and the private PyTorch names that each needs.

tests/recorder/test_missing_names.py takes each name away.
"""

import sys
from dataclasses import dataclass
from typing import Any

import torch.fx  # `find` imports nothing
import torch.utils.data  # noqa: F401

from tracetui.trace.metadata import CaveatKind
from tracetui.trace.records import Level


def find(path: str, otherwise: Any = None) -> Any:
    """What a dotted path names, in a module that is already imported."""
    module, attributes = path, list[str]()
    while module and module not in sys.modules:
        module, _, last = module.rpartition(".")
        attributes.insert(0, last)
    found = sys.modules.get(module)
    for name in attributes:
        fields: Any = getattr(found, "__dataclass_fields__", {}) if isinstance(found, type) else {}
        found = getattr(found, name, fields.get(name))
    return otherwise if found is None else found


@dataclass(frozen=True)
class Feature:
    """A part of the recorder that turns off, alone, where PyTorch lacks one of its names."""

    consequence: str  # what a run goes without, as its caveat says it
    names: tuple[str, ...]  # `owner.new|old` where releases differ, and either will do
    kind: CaveatKind = CaveatKind.UNREAD  # which keeps a trace from being called identical
    # A run misses it only from this level on, once this module is imported, or with other ranks.
    level: Level = Level.STEP
    module: str = "torch"
    is_distributed: bool = False

    def missing(self) -> list[str]:
        return [name for name in self.names if all(find(path) is None for path in paths(name))]

    def is_on(self) -> bool:
        return not self.missing()


def paths(name: str) -> list[str]:
    owner, _, spellings = name.rpartition(".")
    return [f"{owner}.{each}" for each in spellings.split("|")]


def _within(owner: str, *names: str) -> tuple[str, ...]:
    return tuple(f"{owner}.{name}" for name in names)


_C = "torch._C"
_FRAMES = "torch._C._dynamo.eval_frame"
_C10D = "torch._C._distributed_c10d"
_FSDP = "torch.distributed.fsdp._fully_shard"
_PIPELINING = "torch.distributed.pipelining"
COMPILER = "torch._inductor.compile_fx"  # imported by the first torch.compile
_AUTOTUNER = "torch._inductor.runtime.triton_heuristics"
_CURRENT_NODE = "torch._C._current_autograd_node"

BATCHES = Feature(
    "a DataLoader's batches are not recorded", ("torch.utils.data.dataloader._BaseDataLoaderIter",)
)
BACKWARD = Feature(
    "the loss and the backward pass are not recorded", ("torch.autograd._engine_run_backward",)
)
BACKWARD_THREADS = Feature(
    "the backward pass is not recorded on a device's own thread",
    ("torch._C._current_graph_task_id",),
)
NODE_NUMBERS = Feature(
    "gradients between modules are not recorded",
    (
        "torch._C._autograd._get_sequence_nr",
        "torch.autograd.function.BackwardCFunction._sequence_nr",
    ),
    level=Level.LAYER,
)
VERSIONS = Feature("writes in place are not traced to their writer", ("torch.Tensor._version",))
PROXY_TENSORS = Feature(
    "fake, traced, wrapped and vmapped tensors are not told from plain ones",
    (
        *_within(_C, "_get_dispatch_mode", "_TorchDispatchModeKey.FAKE", "_get_tracing_state"),
        *_within(_C, "_dispatch_keys", "_functorch.peek_interpreter_stack"),
        *_within(f"{_C}._functorch", "is_functorch_wrapped_tensor", "is_legacy_batchedtensor"),
        "torch._subclasses.FakeTensor",
        "torch.fx._symbolic_trace._get_is_fx_tracing|_is_fx_tracing_flag",
    ),
)
OWN_OPS = Feature(
    "the script's dispatch modes and tensor subclasses see the recorder's own ops",
    _within(_C, "_DisableTorchDispatch", "DisableTorchFunction"),
    CaveatKind.PERTURBED,
)
HIDING_FROM_DYNAMO = Feature(
    "torch.compile may trace the recorder's hooks, and so compile otherwise",
    (
        *_within(_FRAMES, "set_code_exec_strategy|skip_code", "set_eval_frame"),
        *_within(_FRAMES, "_FrameAction|skip_code", "_FrameExecStrategy|skip_code"),
    ),
    CaveatKind.PERTURBED,
    module="torch._dynamo",
)
OPS = Feature(
    "ops are not recorded, only what `--level layer` holds",
    (
        "torch.utils._python_dispatch.TorchDispatchMode",
        *_within(_C, "_get_dispatch_stack_at", "_len_torch_dispatch_stack"),
        *_within(_C, "_pop_torch_dispatch_stack", "_push_on_torch_dispatch_stack"),
        *_within(_C, "_dispatch_tls_is_dispatch_key_included"),
        *_within(_C, "_dispatch_tls_set_dispatch_key_included"),
        *_within(_C, "_dispatch_has_kernel_for_dispatch_key"),
        "torch.library.Library._destroy",
        _CURRENT_NODE,
        *NODE_NUMBERS.names,
        *PROXY_TENSORS.names,
        *OWN_OPS.names,
        *BACKWARD.names,  # where ops that a mode would change bypass it
    ),
    level=Level.KERNEL,
)
KERNEL_NAMES = Feature(
    "the names of device kernels",
    (
        *_within(f"{_C}._profiler", "_RecordFunctionFast", "RecordScope.FUNCTION"),
        *_within("torch.autograd", "_prepare_profiler", "_enable_profiler", "_disable_profiler"),
        *_within("torch.autograd", "_profiler_enabled", "_enable_record_function"),
        *_within("torch.autograd.profiler", "_prepare_profiler", "_enable_profiler"),
        *_within("torch.autograd.profiler", "_disable_profiler", "_is_profiler_enabled"),
        *BACKWARD_THREADS.names,
    ),
    CaveatKind.UNSEEN,
    level=Level.KERNEL,
)
GRAPHS = Feature(
    "compiled graphs are not recorded",
    _within(
        "torch._inductor.output_code.CompiledFxGraph",
        *("cache_key", "cache_linemap", "mutated_input_idxs", "fx_kwargs"),
        *("cudagraph_info", "device_types", "current_callable"),
    ),
    module=COMPILER,
)
CPP_KERNELS = Feature(
    "Inductor's C++ kernels may go unrecorded",
    ("torch._inductor.codecache.PyCodeCache.modules",),
    level=Level.KERNEL,
    module=COMPILER,
)
TRITON_KERNELS = Feature(
    "Inductor's Triton kernels are not recorded",
    (f"{_AUTOTUNER}.CachingAutotuner.run",),
    level=Level.KERNEL,
    module=_AUTOTUNER,
)
COLLECTIVES = Feature(
    "collectives are not recorded",
    (
        *_within(_C10D, "ProcessGroup._start_coalescing", "ProcessGroup._end_coalescing"),
        *_within(_C10D, "Work._source_rank", "_resolve_process_group"),
        *_within(_C, "Future", "_dispatch_keyset_full_after"),
        *_within(_C, "_dispatch_has_kernel_for_dispatch_key"),
        "torch.distributed._broadcast_coalesced",
        "torch._ops.OpOverload.redispatch",
        "torch.library.Library._destroy",
    ),
    is_distributed=True,
)
DDP = Feature(
    "DDP's reduce is not recorded",
    (
        *_within(f"{_C10D}.Reducer", "prepare_for_backward", "_rebuild_buckets"),
        "torch.autograd.Variable._execution_engine",
        _CURRENT_NODE,
    ),
    is_distributed=True,
)
FSDP = Feature(
    "FSDP2's reduce is not recorded",
    (
        f"{_FSDP}._fsdp_param.FSDPParam.to_unsharded",
        f"{_FSDP}._fsdp_param_group.FSDPParamGroup.post_backward",
        f"{_FSDP}._fsdp_param_group.FSDPParamGroup.finalize_backward",
    ),
    module="torch.distributed.fsdp",
    is_distributed=True,
)
FSDP1 = Feature(
    "FSDP1's flat parameters are not taken apart",
    (
        "torch.distributed.fsdp._runtime_utils._reduce_grad",
        "torch.distributed.fsdp._runtime_utils._reduce_grad_no_shard",
        "torch.distributed.fsdp._flat_param.FlatParamHandle.uses_sharded_strategy",
    ),
    module="torch.distributed.fsdp",
    is_distributed=True,
)
PIPELINES = Feature(
    "a pipeline's trial run and the order of its weights may make equal runs look different",
    (
        f"{_PIPELINING}.stage.PipelineStage._forward_metadata_inference|_shape_inference",
        f"{_PIPELINING}._backward.get_param_groups",
    ),
    module=_PIPELINING,
    is_distributed=True,
)

FEATURES = (
    *(BATCHES, BACKWARD, BACKWARD_THREADS, NODE_NUMBERS, VERSIONS, PROXY_TENSORS, OWN_OPS),
    *(HIDING_FROM_DYNAMO, OPS, KERNEL_NAMES, GRAPHS, CPP_KERNELS, TRITON_KERNELS),
    *(COLLECTIVES, DDP, FSDP, FSDP1, PIPELINES),
)
