"""The dispatch mode, and the detours around it for the ops whose bits it would change."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from ...core.patches import Function
from ...torch_compat import eager as private
from .dispatch_keys import call_as_without_mode
from .mode_effects import SENSITIVE_COMPOSITES, SENSITIVE_NODES, SENSITIVE_WRITES, VIEW_WRITE_NODE

if TYPE_CHECKING:
    from .probe import Begun, OpCapture

MOST_WRITES = 4096

# Given the chance, these turn into ops on plain tensors, which the mode then sees.
_SELF_UNWRAPPING = frozenset({"DTensor", "AsyncCollectiveTensor"})
_WRITES_BY_ID = {id(op): node for op, node in SENSITIVE_WRITES.items()}  # an op's hash is slow
_EXPAND = torch.ops.aten.expand.default
_NUMBER_TYPES = {
    bool: torch.bool,
    int: torch.int64,
    float: torch.float64,
    complex: torch.complex128,
}


class Mode(private.DispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self, capture: "OpCapture") -> None:
        super().__init__()
        self._capture = capture
        self._writes: dict[int, str] = {}  # by the number of each one's next node

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # otherwise torch.compile silently runs eagerly

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return not private.CAN_HIDE_CALLEES  # that imports Dynamo, so the handler hides itself

    @private.beyond_dynamo
    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if types and any(kind.__name__ in _SELF_UNWRAPPING for kind in types):
            return NotImplemented
        if id(op) in _WRITES_BY_ID:
            self._note_write(_WRITES_BY_ID[id(op)], args)
        if op is _EXPAND and type(args[0]) in _NUMBER_TYPES:
            # sgn's gradient + 1 expands the 1: C++ held it as a tensor, and Python gets a number.
            number = torch.tensor(args[0], dtype=_NUMBER_TYPES[type(args[0])], device="cpu")
            args = (number, *args[1:])
        kwargs = kwargs or {}
        begun = self._capture.before(op, args, kwargs)
        if begun is None:
            return call_as_without_mode(self, op, args, kwargs)
        rehearsal = self._capture.rehearse(begun, op, len(args)) if self._capture.replayer else None
        with self._capture.launching(begun):
            result = call_as_without_mode(self, op, args, kwargs)
        self._capture.after(begun, result, rehearsal)
        return result

    def _note_write(self, node: str, args: Any) -> None:
        if any(isinstance(each, torch.Tensor) and each.requires_grad for each in args):
            self._writes[private.next_sequence_number()] = node
            if len(self._writes) > MOST_WRITES:
                self._writes.pop(next(iter(self._writes)), None)

    def divert_composites(self) -> Callable[[], None]:
        """Returns the undo."""
        return private.override_composite(tuple(SENSITIVE_COMPOSITES), self._diverted)

    def _diverted(self, name: str, op: Any, original: Function) -> Function:
        is_sensitive = SENSITIVE_COMPOSITES[name]

        @private.beyond_dynamo
        def composite(*args: Any, **kwargs: Any) -> Any:
            is_watched = self in private.mode_stack() and not private.is_faking()
            if not (is_watched and is_sensitive(*args, **kwargs)):
                return original(*args, **kwargs)
            private.place_mode(self, present=False)
            try:
                first_node = private.next_sequence_number()
                begun = self._capture.before(op, args, kwargs)
                with self._capture.launching(begun):
                    result = original(*args, **kwargs)
                if begun is not None:
                    self._capture.claim_nodes(first_node)
                    self._capture.after(begun, result)
                return result
            finally:
                self._capture.presence.restore()

        return composite

    def divert_node(self, node: Any) -> list[Any]:
        """Hook a backward node so that its formula sees no mode. Returns the hooks' handles."""
        kind = type(node).__name__
        if kind == VIEW_WRITE_NODE:
            kind = self._writes.get(private.sequence_number(node), kind)
        if kind not in SENSITIVE_NODES:
            return []
        begun: list[Begun | None] = []

        def before(gradients: Any) -> None:
            if self in private.mode_stack():
                private.place_mode(self, present=False)
                begun.append(self._capture.before_node(SENSITIVE_NODES[kind], gradients))

        def after(results: Any, _: Any) -> None:
            if begun:
                if (found := begun.pop()) is not None:
                    self._capture.after(found, results)
                self._capture.presence.restore()

        return [node.register_prehook(before), node.register_hook(after)]
