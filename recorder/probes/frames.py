"""Sees Python functions return, through the interpreter's trace hook.

A wrapper around a module's method would change what TorchScript, fx and Dynamo make of it, and a
function in `__main__` does not exist yet when recording starts. The hook changes nothing but the
speed of Python code, so it is on only while it is needed.
"""

import dis
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from ..core.session import Session
from ..torch_compat import eager as private

RAISED = object()
_RESULTS = {code for name, code in dis.opmap.items() if name.startswith(("RETURN_", "YIELD_"))}

OnReturn = Callable[[FrameType, object], object]


class FrameWatcher:
    """Reports calls and returns of Python frames.

    It uses `sys.settrace`, or `sys.setprofile` beside a debugger or a coverage tool.
    """

    def __init__(self, session: Session) -> None:
        self.can_pause = True
        self._on_call: Callable[[FrameType], object] | None = None
        self._watched: dict[FrameType, list[OnReturn]] = {}
        self._is_paused = False
        self._hook = self._on_event  # one object, to know it again
        session.patches.add("trace hook", self._stop)

    def watch_calls(self, on_call: Callable[[FrameType], object]) -> bool:
        """Report every call on this thread. False if other tools hold both hooks."""
        self._on_call = on_call
        return self._update()

    def watch(self, frame: FrameType, on_return: OnReturn) -> bool:
        """Report a running frame's result, or RAISED. False if other tools hold both hooks."""
        self._watched.setdefault(frame, []).append(on_return)
        if not self._update():
            del self._watched[frame]
            return False
        if sys.getprofile() is not self._hook:
            frame.f_trace, frame.f_trace_lines = self._hook, False
        return True

    def forget(self, frame: FrameType, on_return: OnReturn) -> None:
        others = [each for each in self._watched.pop(frame, ()) if each != on_return]
        if others:
            self._watched[frame] = others
        self._update()

    def pause(self, is_paused: bool) -> None:
        """Switch the hook off or on, around code in which no watched frame starts or ends."""
        self._is_paused = is_paused and self.can_pause
        if self._watched or self._on_call:
            self._update()

    def _stop(self) -> None:
        self._on_call = None
        self._watched.clear()
        self._update()

    def _update(self) -> bool:
        hooks = (sys.gettrace, sys.settrace), (sys.getprofile, sys.setprofile)
        held = next((put for get, put in hooks if get() is self._hook), None)
        if self._is_paused or not (self._watched or self._on_call):
            if held is not None:
                held(None)
            return True
        put = held or next((put for get, put in hooks if get() is None), None)
        if put is not None and held is None:
            put(self._hook)
        return put is not None

    def _on_event(self, frame: FrameType, event: str, result: object) -> Any:
        if event == "call":
            if self._on_call is not None:
                self._on_call(frame)
            return None  # which leaves `f_trace` as `watch` has set it
        if event == "return" and frame in self._watched:
            has_result = frame.f_code.co_code[frame.f_lasti] in _RESULTS
            for on_return in reversed(self._watched.pop(frame)):
                on_return(frame, result if has_result else RAISED)
            self._update()
        return None


private.hide_from_dynamo(FrameWatcher._on_event.__code__, callees_too=True)
