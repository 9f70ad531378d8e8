"""`--step-on NAME`: a step ends each time that a function or method of this name returns."""

import os
from pathlib import Path
from types import FrameType
from typing import Any

from tracetui.trace import records

from ..core.listeners import Listener
from ..core.loop import ModuleCall
from ..core.session import Session, guarded
from ..messages import warn
from ..sources import short_path, source_line
from .frames import RAISED, FrameWatcher
from .passes import input_record, output_record, read_inputs

_OURS = tuple(f"{Path(each).parents[1]}{os.sep}" for each in (__file__, records.__file__))


class StepOn(Listener):
    """Ends a step as the named function returns.

    NAME may leave out any of the modules and classes that lead to the function.
    """

    def __init__(self, session: Session, name: str, frames: FrameWatcher) -> None:
        self.session = session
        self._name = name
        *self._owners, self._function = name.replace(":", ".").split(".")
        self._frames = frames
        self._is_running = self._is_due = self._was_called = False
        self._others: set[str] = set()  # functions of this name in other places

    def install(self) -> None:
        self.session.steps.end_only_manually()
        self.session.listen(self)
        self._frames.can_pause = False  # until it is known to be called outside of modules
        if not self._frames.watch_calls(self._on_call):
            warn(f"--step-on {self._name} cannot work: other tools hold Python's trace hooks")

    def _on_call(self, frame: FrameType) -> None:
        if frame.f_code.co_name == self._function and not self._is_running:
            self._called(frame)

    @guarded
    def _called(self, frame: FrameType) -> None:
        file = frame.f_code.co_filename
        # A bare `step` or `update` does not mean PyTorch's or the standard library's.
        if file.startswith(_OURS) or not (self._owners or short_path(file)):
            return
        places = _places(frame)
        if not any(_is_within(self._owners, place) for place in places):
            self._others.add(".".join([*places[0], self._function]))
            return
        loop = self.session.loop
        if not self._was_called:
            self._frames.can_pause = not loop.is_nested
        self._was_called = True
        self._is_running = self._frames.watch(frame, self._returned)

    @guarded
    def _returned(self, frame: FrameType, result: object) -> None:
        session, loop = self.session, self.session.loop
        self._is_running = False
        if result is RAISED:
            return
        if loop.is_nested or loop.in_update:  # what is running finishes inside this step
            self._is_due = True
            return
        if not loop.has_trained:  # it may be all that shows what the step computed
            call = ModuleCall(self._function, "", self._function, None, source_line())
            if (record := output_record(session, call, result)).outputs:
                session.add(input_record(call, read_inputs(session, {}, training=False)), record)
        self._is_due = False
        session.end_step_manually()

    def work_begins(self, *, new_batch: bool) -> None:
        if self._is_due:
            self._is_due = False
            self.session.end_step_manually()

    def run_ends(self, *, has_failed: bool) -> None:
        if self._is_due and not has_failed:
            self.session.steps.end_manually(can_stop=False)
        # A launcher imports torch and runs nothing.
        is_idle = self.session.sink.lazy and self.session.steps.in_setup and not self._others
        if not (self._was_called or is_idle or has_failed):
            seen = f"; it called {', '.join(sorted(self._others)[:4])}" if self._others else ""
            warn(
                f"--step-on {self._name} ended no step: the run called no Python function or "
                f"method of that name on its main thread{seen}"
            )


def _places(frame: FrameType) -> list[list[str]]:
    """Where the function is defined and, for a method, each class of its object."""
    code = frame.f_code
    path = getattr(code, "co_qualname", code.co_name).split(".")[:-1]
    modules = [str(frame.f_globals.get("__name__"))]
    if modules == ["__main__"]:
        modules.append(os.path.splitext(os.path.basename(code.co_filename))[0])
    places = [
        [*each.split("."), *(part for part in path if part != "<locals>")] for each in modules
    ]
    if code.co_argcount and code.co_varnames[0] in ("self", "cls"):
        owner: Any = frame.f_locals.get(code.co_varnames[0])
        kind: type = owner if issubclass(type(owner), type) else type(owner)
        places += [f"{each.__module__}.{each.__qualname__}".split(".") for each in kind.__mro__]
    return places


def _is_within(parts: list[str], place: list[str]) -> bool:
    remaining = iter(place)
    return all(part in remaining for part in parts)
