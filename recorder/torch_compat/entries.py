"""The private names through which a model runs without being called: attributes and torch.func."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch

from .eager import hide_from_dynamo, is_wrapped
from .features import find

_EAGER = "torch._functorch.eager_transforms"
# By the name that users know: the module and function that every call of it goes through.
TRANSFORMS = {
    "grad": (_EAGER, "grad_and_value_impl"),
    "vjp": (_EAGER, "_vjp_with_argnums"),
    "jvp": (_EAGER, "_jvp_with_argnums"),
    "vmap": ("torch._functorch.apis", "vmap_impl"),
}
_unwrap = find("torch._C._functorch.get_unwrapped")


def transform_arguments(name: str, args: tuple[Any, ...]) -> tuple[Any, Any]:
    """The script's positional and keyword arguments, among those of a function in TRANSFORMS."""
    if name == "grad":
        return args[-2], args[-1]
    return (args[1] if name == "jvp" else args[5 if name == "vmap" else 1 :]), {}


def engine_inputs(args: tuple[Any, ...]) -> tuple[object, ...]:
    """What a backward pass is asked for, among the engine's arguments after the roots."""
    return args[3] if len(args) > 3 and isinstance(args[3], tuple) else ()


def engine_makes_graph(args: tuple[Any, ...]) -> bool:
    """`create_graph`, among the same arguments. The first of them is the roots' gradients."""
    return len(args) > 2 and args[2] is True


def plain_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """The script's own tensor, inside the wrappers of transforms."""
    while _unwrap is not None and is_wrapped(tensor):
        tensor = _unwrap(tensor)
    return tensor


def script_method_class() -> Any:
    """What `forward` and the other methods of a TorchScript module are. None if it is unknown."""
    return find("torch._C.ScriptMethod")


def watch_scripting(notify: Callable[[torch.nn.Module], object]) -> Callable[[], None]:
    """Call `notify` with each new TorchScript module, whatever made it. Returns the undo."""
    owner, name = torch.jit._script.RecursiveScriptModule, "_finalize_scriptmodule"
    if not isinstance(original := vars(owner).get(name), staticmethod):
        return lambda: None

    def finalize(module: torch.nn.Module) -> None:
        original(module)
        notify(module)

    setattr(owner, name, staticmethod(finalize))
    return lambda: setattr(owner, name, original)


def watch_attributes(notify: Callable[[], object]) -> Callable[[], None]:
    """Call `notify` whenever a module is asked for a weight or a child. Returns the undo.

    The function keeps its identity and changes its code: Dynamo recognises it by the first, and
    would trace a wrapper into another graph.
    """
    function: Any = torch.nn.Module.__getattr__
    code, defaults = function.__code__, function.__kwdefaults__
    if function.__closure__:  # someone else's wrapper
        return lambda: None
    original = FunctionType(code, function.__globals__, None, function.__defaults__)
    original.__kwdefaults__ = defaults
    hooks = torch.compiler.is_compiling, notify, original
    function.__kwdefaults__ = {**(defaults or {}), "tracetui_hooks": hooks}
    function.__code__ = _get_attribute.__code__
    hide_from_dynamo(function.__code__, callees_too=True)

    def undo() -> None:
        function.__code__, function.__kwdefaults__ = code, defaults

    return undo


def _get_attribute(self: torch.nn.Module, name: str, *, tracetui_hooks: Any) -> Any:
    is_compiling, notify, original = tracetui_hooks
    value = original(self, name)
    if not is_compiling():
        notify()
    return value
