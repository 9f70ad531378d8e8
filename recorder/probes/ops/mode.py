"""The dispatch mode, and the bypasses around it for the ops whose bits it would change.

PyTorch puts the mode back when its handler or a backward pass returns, so a recording that stops
there cannot remove it. It stays idle, with its bypasses, until it can leave: without them it would
change bits.
"""

import functools
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.overrides import enable_reentrant_dispatch

from ...core.patches import Function
from ...core.session import Session
from ...tensors.op_facts import cached_by_op
from ...torch_compat import eager as private
from .mode_effects import (
    AUTOCAST_INSIDE,
    SENSITIVE_COMPOSITES,
    SENSITIVE_NODES,
    SENSITIVE_WRITES,
    VIEW_WRITE_NODE,
    VIEWS_INSIDE,
)

MOST_WRITES = 4096

_WRITES_BY_ID = {id(op): node for op, node in SENSITIVE_WRITES.items()}  # an op's hash is slow
_EXPAND = torch.ops.aten.expand.default
_NUMBER_TYPES = {
    bool: torch.bool,
    int: torch.int64,
    float: torch.float64,
    complex: torch.complex128,
}
_NO_TENSORS = frozenset({*_NUMBER_TYPES, list, type(None)})  # isinstance() is slow to say no

_torch: Any = torch  # its type stubs leave out what is used here
_KEYS = _torch.DispatchKey.__members__
_AUTOCAST = tuple(name for name in _KEYS if name.startswith("Autocast"))

_VIEWS = "ADInplaceOrView"

# They have done their work on this op by the time that a mode sees it.
_ALREADY_APPLIED = (
    _VIEWS,
    "AutogradFunctionality",
    "AutogradNestedTensor",
    "AutogradOther",
    "Functionalize",
    "PreDispatch",
)


class OpHooks(Protocol):
    """What the mode calls. `before` and `before_node` give None, or what `after` takes."""

    def before(self, op: Any, args: Any, kwargs: dict[str, Any], replays: bool, /) -> Any: ...
    def before_node(self, name: str, gradients: Any, /) -> Any: ...
    def launching(self, started: Any, /) -> AbstractContextManager[None]: ...
    def claim_nodes(self, first: int, /) -> None: ...
    def after(self, started: Any, result: Any, /) -> None: ...


class OpMode(private.DispatchMode):  # type: ignore[misc]
    """Calls the hooks around each op, while it is wanted."""

    supports_higher_order_operators = True

    def __init__(self, session: Session, hooks: OpHooks) -> None:
        super().__init__()
        self._session = session
        self._hooks = hooks
        self._writes: dict[int, str] = {}  # by the number of each one's next node
        self._is_wanted = False
        self._began_in_inference = torch.is_inference_mode_enabled()
        self._backward_passes = 0  # under way

    def wrap_backward(self) -> None:
        if hasattr(torch.autograd, private.ENGINE_ENTRY):
            self._session.patches.wrap(
                torch.autograd, private.ENGINE_ENTRY, self._counted, keep_while=self._must_stay
            )

    def install(self) -> None:
        patches = self._session.patches
        undo = private.override_composite(tuple(SENSITIVE_COMPOSITES), self._bypassing)
        patches.add("composite op bypasses", undo, keep_while=self._must_stay)
        patches.add("dispatch mode", lambda: self.want(False), keep_while=self._must_stay)

    def want(self, is_wanted: bool) -> None:
        """Put the mode on the stack, or take it off."""
        self._is_wanted = is_wanted
        self._restore()

    def _restore(self) -> None:
        private.place_mode(self, present=self._is_wanted)

    def _must_stay(self) -> bool:
        """Whether PyTorch would put the mode back if it left here."""
        if not self._is_wanted:
            return False
        # Leaving inference_mode restores the dispatch keys that send ops to the mode.
        is_guarded = torch.is_inference_mode_enabled() and not self._began_in_inference
        return is_guarded or self._backward_passes > 0 or self not in private.mode_stack()

    def _counted(self, original: Function) -> Function:
        def run_backward(*args: Any, **kwargs: Any) -> Any:
            if self._session.closed:
                self._session.patches.retry()
                private.place_mode(self, present=False)  # this graph has no bypasses
            self._backward_passes += 1
            try:
                return original(*args, **kwargs)
            finally:
                self._backward_passes -= 1
                if self._session.closed:
                    self._session.patches.retry()

        return run_backward

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # otherwise torch.compile silently runs eagerly

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return not private.CAN_HIDE_CALLEES  # that imports Dynamo, so the handler hides itself

    @private.hidden_from_dynamo
    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if types and any(kind.__name__ in private.SELF_UNWRAPPING for kind in types):
            return NotImplemented
        if id(op) in _WRITES_BY_ID:
            self._note_write(_WRITES_BY_ID[id(op)], args)
        if op is _EXPAND and type(args[0]) in _NUMBER_TYPES:
            # sgn's gradient + 1 expands the 1: C++ held it as a tensor, and Python gets a number.
            number = torch.tensor(args[0], dtype=_NUMBER_TYPES[type(args[0])], device="cpu")
            args = (number, *args[1:])
        kwargs = kwargs or {}
        started = self._hooks.before(op, args, kwargs, True)
        if started is None:
            return self.call_as_without_mode(op, args, kwargs)
        with self._hooks.launching(started):
            result = self.call_as_without_mode(op, args, kwargs)
        self._hooks.after(started, result)
        return result

    def call_as_without_mode(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an op from inside the handler, with the dispatch keys that PyTorch turns off there.

        A kernel that calls other ops needs them: without the Conjugate key a lazy `conj()` is
        ignored, so a complex `lstsq` is wrong, and without autocast a custom op runs in float32.
        """
        stay_off = _keys_off_inside(op)
        if stay_off is not None and torch.is_inference_mode_enabled() and _leaves_views_on(op):
            stay_off = stay_off - _key_set(_VIEWS)
        if stay_off is None:
            for each in args:
                if type(each) not in _NO_TENSORS and isinstance(each, Tensor) and each.is_complex():
                    break
            else:
                return op(*args, **kwargs)
            stay_off = _key_set(*_ALREADY_APPLIED, *_AUTOCAST)
        if private.schema(op) is None or private.is_tracing():
            return op(*args, **kwargs)
        with enable_reentrant_dispatch(), _torch.ExcludeDispatchKeyGuard(stay_off):
            private.place_mode(self, present=False)  # the restored keys would still send ops to it
            return op(*args, **kwargs)

    def has_tangent(self, args: Any) -> bool:
        """Whether forward-mode autograd follows an argument. Call it from the handler."""
        unpack = _torch.autograd.forward_ad.unpack_dual
        with enable_reentrant_dispatch(), torch.no_grad():
            private.place_mode(self, present=False)
            tensors = (each for each in args if isinstance(each, torch.Tensor))
            return any(unpack(tensor).tangent is not None for tensor in tensors)

    def _note_write(self, node: str, args: Any) -> None:
        if any(isinstance(each, torch.Tensor) and each.requires_grad for each in args):
            self._writes[private.next_sequence_number()] = node
            if len(self._writes) > MOST_WRITES:
                self._writes.pop(next(iter(self._writes)), None)

    def _bypassing(self, name: str, op: Any, original: Function) -> Function:
        """A composite op's kernel that runs its sensitive calls outside the mode, as one op."""
        is_sensitive = SENSITIVE_COMPOSITES[name]

        @private.hidden_from_dynamo
        def composite(*args: Any, **kwargs: Any) -> Any:
            is_active = self in private.mode_stack() and not private.is_faking()
            if not (is_active and is_sensitive(*args, **kwargs)):
                return original(*args, **kwargs)
            private.place_mode(self, present=False)
            try:
                first_node = private.next_sequence_number()
                started = self._hooks.before(op, args, kwargs, False)
                with self._hooks.launching(started):
                    result = original(*args, **kwargs)
                if started is not None:
                    self._hooks.claim_nodes(first_node)
                    self._hooks.after(started, result)
                return result
            finally:
                self._restore()

        return composite

    def bypass_in_node(self, node: Any) -> list[Any]:
        """Hook a backward node so that its formula sees no mode. Returns the hooks' handles."""
        kind = type(node).__name__
        if kind == VIEW_WRITE_NODE:
            kind = self._writes.get(private.sequence_number(node), kind)
        if kind not in SENSITIVE_NODES:
            return []
        started: list[Any] = []

        def before(gradients: Any) -> None:
            if self in private.mode_stack():
                private.place_mode(self, present=False)
                started.append(self._hooks.before_node(SENSITIVE_NODES[kind], gradients))

        def after(results: Any, _: Any) -> None:
            if started:
                if (found := started.pop()) is not None:
                    self._hooks.after(found, results)
                self._restore()

        return [node.register_prehook(before), node.register_hook(after)]


@cached_by_op
def _keys_off_inside(op: Any) -> Any:
    """The keys that stay off inside a kernel. None if it needs none back, complex inputs aside.

    The keys come back as they were at the outermost op, whose own autocast rule may since have
    turned autocast off. So only kernels that are known to call other ops get it back.
    """
    schema = private.schema(op)
    if schema is None:
        return None
    try:
        # Under inference_mode, composite ops reach the mode whole.
        is_composite = op.has_kernel_for_dispatch_key(_KEYS["CompositeImplicitAutograd"])
        cast_already = [name for name in _AUTOCAST if op.has_kernel_for_dispatch_key(_KEYS[name])]
    except RuntimeError:  # known to TorchScript alone
        return None
    if is_composite or op.namespace != "aten" or schema.name in AUTOCAST_INSIDE | VIEWS_INSIDE:
        return _key_set(*_ALREADY_APPLIED, *cast_already)
    return None


@cached_by_op
def _leaves_views_on(op: Any) -> bool:
    """Whether views that its kernel makes are tracked under inference_mode, where autograd is off.

    Only a tracked view of a weight requires a gradient, and `matmul` picks its formula by that.
    """
    return not op.has_kernel_for_dispatch_key(_KEYS[_VIEWS])


@functools.cache
def _key_set(*names: str) -> Any:
    keys = _torch.DispatchKeySet(_KEYS["Undefined"])
    for name in names:
        if name in _KEYS:
            keys = keys.add(_KEYS[name])
    return keys
