"""Tells when a module gets its first member, and when its constructor has returned.

`Module.__init__` is left alone: Dynamo knows it by identity, and cannot trace a wrapper of it.
"""

import sys
from collections.abc import Callable
from traceback import walk_stack
from types import FrameType

import torch
from torch import nn
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from ..core.patches import Patches
from ..torch_compat import eager as private

OnMember = Callable[[nn.Module, object], object]

# A global, as Dynamo cannot trace a hook that has a closure.
_listeners: list[OnMember] = []


def _registered(module: nn.Module, name: str, member: object) -> None:
    if not torch.compiler.is_compiling():
        for listener in _listeners:
            listener(module, member)


def watch_members(patches: Patches, listener: OnMember) -> None:
    """Have the listener called before any module takes a parameter, a buffer or a child."""
    _listeners.append(listener)
    patches.add("the listener to modules' members", lambda: _listeners.remove(listener))
    for register in (
        register_module_parameter_registration_hook,
        register_module_buffer_registration_hook,
        register_module_module_registration_hook,
    ):
        # Registering raises if a hook is removed while it goes through them.
        patches.add(register.__name__, register(_registered).remove, until_close=True)


def outermost_constructor() -> tuple[FrameType | None, int]:
    """The outermost frame that constructs a module, and its depth, with the caller's as 1."""
    found, depth = None, 0
    for count, (frame, _) in enumerate(walk_stack(sys._getframe(1)), 1):
        code = frame.f_code
        # Looking at a frame's locals keeps them alive as long as it runs, so few are looked at.
        if code.co_name == "__init__" and (found is None or "__class__" in code.co_freevars):
            first = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
            if issubclass(type(first), nn.Module):
                found, depth = frame, count
    return found, depth


class _OnReturn:
    def __init__(self, then: Callable[[], object]) -> None:
        self._then = then

    def __call__(self, *_: object) -> None:
        """Do nothing. It is called only if a debugger starts meanwhile."""

    def __del__(self) -> None:
        self._then()


def on_return(frame: FrameType, then: Callable[[], object]) -> bool:
    """Call `then` as the frame is freed. False if a debugger or a coverage tool traces it.

    With tracing off nothing reads `f_trace`, and what it holds is freed with the frame.
    """
    if frame.f_trace is not None:
        return False
    frame.f_trace = _OnReturn(then)
    return True


private.hide_from_dynamo(_registered.__code__, callees_too=True)
private.hide_from_dynamo(_OnReturn.__del__.__code__, callees_too=True)
