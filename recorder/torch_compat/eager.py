"""The private names of autograd, the dispatcher, Dynamo, modules and tensors.

Each has a fallback, or is used only by a part that `features` turns off where it is missing.
tests/recorder/test_private.py pins them.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial, wraps
from itertools import chain
from types import CodeType
from typing import Any, ParamSpec, TypeVar

import torch

from .features import HIDING_FROM_DYNAMO, NODE_NUMBERS, OWN_OPS, VERSIONS, find

P = ParamSpec("P")
R = TypeVar("R")

_C: Any = torch._C
_NO_CALL = 2**64 - 1  # the number of a node that belongs to no module


def _nothing(*_: object) -> None:
    return None


DispatchMode: Any = find("torch.utils._python_dispatch.TorchDispatchMode", object)
ENGINE_ENTRY = "_engine_run_backward"  # in torch.autograd; both backward() and grad() call it
COMPILED_MODULE = "OptimizedModule"  # the name of the class that torch.compile(module) returns
# Tensor classes that turn an op into ops on plain tensors, if a dispatch mode declines it.
SELF_UNWRAPPING = frozenset({"DTensor", "AsyncCollectiveTensor"})
WRAPPED_ATTRIBUTES = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})
# The module and function in which a distributed checkpoint steps an optimizer that has no state.
CHECKPOINT_SETUP = "torch.distributed.checkpoint.state_dict", "_init_optim_state"

_frames = find("torch._C._dynamo.eval_frame")
_CAN_HIDE = HIDING_FROM_DYNAMO.is_on()
CAN_HIDE_CALLEES = _CAN_HIDE and all(
    hasattr(_frames, name)
    for name in ("set_code_exec_strategy", "_FrameAction", "_FrameExecStrategy")
)
MODES_ALLOW_COMPILING = hasattr(DispatchMode, "ignore_compile_internals")
_HAS_NUMBERS, _HAS_VERSIONS, _CAN_HIDE_OPS = NODE_NUMBERS.is_on(), VERSIONS.is_on(), OWN_OPS.is_on()

_graph_task = find("torch._C._current_graph_task_id", lambda: -1)
_FAKE = find("torch._C._TorchDispatchModeKey.FAKE")
_active_mode = _nothing if _FAKE is None else find("torch._C._get_dispatch_mode", _nothing)
_jit_trace = find("torch._C._get_tracing_state", _nothing)
_fx = find("torch.fx._symbolic_trace")
_fx_trace = getattr(_fx, "_get_is_fx_tracing", partial(getattr, _fx, "_is_fx_tracing_flag", False))
_transform = find("torch._C._functorch.peek_interpreter_stack", _nothing)
_dispatch_keys = find("torch._C._dispatch_keys")
_FakeTensor = find("torch._subclasses.FakeTensor", ())

next_sequence_number: Callable[[], int] = _C._autograd._get_sequence_nr if _HAS_NUMBERS else int
# Where a frame cannot hide its callees from Dynamo, as in torch 2.6, Dynamo is switched off.
switch_dynamo: Callable[[Any], Any] = id  # does nothing, and has no frame
if _CAN_HIDE and not CAN_HIDE_CALLEES:
    switch_dynamo = _frames.set_eval_frame
# Whether a tensor is a wrapper that grad, vmap or another transform made.
is_wrapped = find("torch._C._functorch.is_functorch_wrapped_tensor", _nothing)
is_batched = find("torch._C._functorch.is_legacy_batchedtensor", _nothing)
current_node: Callable[[], Any] = find("torch._C._current_autograd_node", _nothing)


def sequence_number(node: Any) -> int:
    return int(node._sequence_nr()) if _HAS_NUMBERS else _NO_CALL


def in_backward() -> bool:
    return bool(_graph_task() != -1)


def is_faking() -> bool:
    return _active_mode(_FAKE) is not None


def is_tracing() -> bool:
    """Whether modules are running on placeholders: fake tensors, proxies, or vmap's wrappers."""
    return bool(is_faking() or _jit_trace() or _transform() is not None or _fx_trace())


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Run our own ops where no mode, subclass or autograd graph sees them."""
    if not _CAN_HIDE_OPS:
        with torch.no_grad():
            yield
        return
    with _C._DisableTorchDispatch(), _C.DisableTorchFunction(), torch.no_grad():
        yield


def hide_from_dynamo(code: CodeType, *, callees_too: bool) -> None:
    """Keep Dynamo from compiling this frame, without importing Dynamo or breaking a graph."""
    if CAN_HIDE_CALLEES:
        action = _frames._FrameAction
        callees = action.SKIP if callees_too else action.DEFAULT
        _frames.set_code_exec_strategy(code, _frames._FrameExecStrategy(action.SKIP, callees))
    elif _CAN_HIDE:
        _frames.skip_code(code)


def hidden_from_dynamo(function: Callable[P, R]) -> Callable[P, R]:
    """Hide a function and all that it calls, also where a frame cannot hide its callees."""

    @wraps(function)
    def switched_off(*args: P.args, **kwargs: P.kwargs) -> R:
        dynamo = switch_dynamo(None)
        try:
            return function(*args, **kwargs)
        finally:
            switch_dynamo(dynamo)

    hidden = function if CAN_HIDE_CALLEES else switched_off
    hide_from_dynamo(hidden.__code__, callees_too=True)
    return hidden


def mode_stack() -> list[Any]:
    return [_C._get_dispatch_stack_at(at) for at in range(_C._len_torch_dispatch_stack())]


def place_mode(mode: Any, *, present: bool) -> None:
    """Put the mode under this thread's other modes, or take it out, leaving those in order."""
    stack = mode_stack()
    # A guard such as inference_mode restores the dispatch keys without restoring the stack.
    keyed = _C._dispatch_tls_is_dispatch_key_included(_C.DispatchKey.Python)
    if (mode in stack) == present and keyed == bool(stack):
        return
    for _ in stack:
        _C._pop_torch_dispatch_stack(None)
    others = [each for each in stack if each is not mode]
    for each in [mode, *others] if present else others:
        _C._push_on_torch_dispatch_stack(each)
    if not present and not others:
        _C._dispatch_tls_set_dispatch_key_included(_C.DispatchKey.Python, False)
        _C._dispatch_tls_set_dispatch_key_included(_C.DispatchKey.PythonTLSSnapshot, False)


def schema(op: Any) -> Any:
    return getattr(op, "_schema", None)


def override_composite(
    names: tuple[str, ...], wrap: Callable[[str, Any, Callable[..., Any]], Callable[..., Any]]
) -> Callable[[], None]:
    """Wrap ATen ops that decompose before any mode sees them. Returns the undo."""
    library: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    composite = _C.DispatchKey.CompositeImplicitAutograd
    overridden = []
    for name in names:
        packet, _, overload = name.partition(".")
        op = getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)
        if op is None or not _C._dispatch_has_kernel_for_dispatch_key(op.name(), composite):
            continue

        def original(*args: Any, _op: Any = op, **kwargs: Any) -> Any:
            # The compiler prefers an op's Python decomposition, which the override would hide.
            if _C._dispatch_tls_is_dispatch_key_included(_C.DispatchKey.PythonDispatcher):
                return _op.decompose(*args, **kwargs)
            return _op._op_dk(composite, *args, **kwargs)

        hide_from_dynamo(original.__code__, callees_too=True)
        overridden.append(op)
        for key in ("AutogradCPU", "AutogradCUDA"):
            if not _C._dispatch_has_kernel_for_dispatch_key(op.name(), key):
                library.impl(name, wrap(name, op, original), key)

    def undo() -> None:
        library._destroy()
        for op in overridden:
            op._dispatch_cache.clear()

    return undo


def version(tensor: torch.Tensor) -> int:
    return int(tensor._version) if _HAS_VERSIONS and not tensor.is_inference() else -1


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    return module._parameters


def is_hooked(module: torch.nn.Module) -> bool:
    """Whether a hook, or a function set in the place of `forward`, runs before its own code."""
    held = vars(module)
    return bool(held.get("_forward_pre_hooks")) or "forward" in held


def own_buffers(module: torch.nn.Module) -> dict[str, Any]:
    return module._buffers


def children(module: torch.nn.Module) -> dict[str, Any]:
    # A module whose __init__ is still running, or failed, has no such attribute yet.
    return getattr(module, "_modules", {})


def outline(modules: list[Any]) -> object:
    """What the names in a tree of these modules depend on. It keeps none of them alive.

    None if one is no ordinary module, as a scripted one is not.
    """
    try:
        tables = [module._modules for module in modules]
        return (
            [*map(id, chain.from_iterable(map(dict.values, tables)))],
            [*chain.from_iterable(tables)],
            [*map(len, tables)],
            [*map(id, map(type, modules))],
            [not module._parameters for module in modules],
        )
    except (AttributeError, TypeError):
        return None


def is_built(module: object) -> bool:
    """Whether `Module.__init__` has run on it."""
    return "_modules" in vars(module)


def unsaved_buffers(module: torch.nn.Module) -> set[str]:
    return getattr(module, "_non_persistent_buffers_set", set())


def has_extra_state(module: torch.nn.Module) -> bool:
    is_own = type(module).get_extra_state is not torch.nn.Module.get_extra_state
    return is_own and not isinstance(module, torch.jit.ScriptModule)


def packed_weights(module: torch.nn.Module) -> object:
    """What a quantized module saves in place of parameters, or None."""
    packed: Any = vars(module).get("_packed_params")
    is_packed = isinstance(packed, torch.ScriptObject)
    if not (is_packed and packed._has_method("__getstate__")):
        return None
    with unobserved():
        return packed.__getstate__()


def local_shards(value: Any) -> list[torch.Tensor] | None:
    """This rank's parts of a ShardedTensor, which refuses most of a tensor's methods."""
    if type(value).__name__ != "ShardedTensor" or not isinstance(value, torch.Tensor):
        return None
    return [shard.tensor for shard in vars(value)["_local_shards"]]


def scaler_state(scaler: Any) -> tuple[object, object]:
    """The scale and its growth count as tensors, though the scaler makes them on first use."""
    if scaler._scale is not None:
        return scaler._scale, scaler._growth_tracker
    with unobserved():
        scale = torch.tensor(scaler._init_scale, dtype=torch.float32, device="cpu")
        return scale, torch.tensor(scaler._init_growth_tracker, dtype=torch.int32, device="cpu")


def coo_parts(tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    return {"indices": tensor._indices(), "values": tensor._values()}


def is_pending_collective(tensor: torch.Tensor) -> bool:
    return type(tensor).__name__ == "AsyncCollectiveTensor" and not getattr(tensor, "completed", 0)


def awaited(pending: Any) -> Any:
    """The result of a pending collective, which this waits for."""
    return pending.trigger_wait()


def is_dtensor(tensor: torch.Tensor) -> bool:
    return type(tensor).__name__ == "DTensor"


def local_tensor(tensor: Any) -> torch.Tensor:
    """This rank's part of a DTensor, or the result of a collective that was waited for."""
    kind = type(tensor).__name__
    if kind == "DTensor":
        return local_tensor(tensor._local_tensor)
    is_result = kind == "AsyncCollectiveTensor" and tensor.completed
    return local_tensor(tensor.elem) if is_result else tensor


def is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, _FakeTensor)


def inner_tensors(tensor: Any) -> dict[str, Any] | None:
    """What a wrapper subclass such as DTensor holds; None for any other tensor."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return None
    return {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}


def has_python_dispatch(tensor: torch.Tensor) -> bool:
    if _dispatch_keys is None:  # then any subclass may have it
        return type(tensor) not in (torch.Tensor, torch.nn.Parameter)
    return bool(_dispatch_keys(tensor).has(_C.DispatchKey.Python))
