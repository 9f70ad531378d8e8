"""Records a model that is entered by a method: `model.forward(x)`, `encode` or `generate`.

The method is found on the stack when it first asks a module for a weight or a child, or calls one.
The modules that it calls are recorded as outermost calls, and together they are one pass.
"""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from inspect import CO_COROUTINE, CO_GENERATOR, CO_VARARGS, CO_VARKEYWORDS
from traceback import walk_stack
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import get_worker_info

from tracetui.trace.metadata import CaveatKind

from ..buffer.records import OpenSlot
from ..core.listeners import Listener
from ..core.loop import ModuleCall
from ..core.plain_loop import PlainLoop
from ..core.session import Session, guarded
from ..core.variables import variables_of
from ..sources import source_line
from ..state.registry import class_name
from ..tensors.leaves import holds_tensors
from ..torch_compat import eager as private
from ..torch_compat.entries import watch_attributes
from .frames import RAISED, FrameWatcher
from .generation import GENERATE, Generations
from .passes import input_record, output_record, read_inputs
from .trials import TrialPasses

FORWARD = "forward"
UNWATCHED = "what a model's methods return, as other tools hold Python's trace and profile hooks"
# `apply`, `load_state_dict` and `__call__` are here: what runs under them is no entry.
_MODULE_FILE = nn.Module.apply.__code__.co_filename


@dataclass(eq=False)
class _Method:
    frame: FrameType
    module: nn.Module
    inputs: list[OpenSlot] = field(default_factory=list)
    scores: bool = False  # it was given a tensor of several numbers, as no timer is
    call: ModuleCall | None = None  # once it has proved to be a pass

    @property
    def name(self) -> str:
        return self.frame.f_code.co_name


class MethodCapture(Listener):
    """Finds the running methods of models, and records their arguments and results.

    Once the run trains, the loss stands for these results, unless gradients are disabled.
    """

    def __init__(self, session: Session, plain: PlainLoop, frames: FrameWatcher) -> None:
        self.session = session
        self._plain = plain
        self._frames = frames
        self.trials = TrialPasses(session)
        self._generations = Generations(session)
        self._running: list[_Method] = []  # outermost first
        self._called: list[int] = []  # the ids of the modules that this pass has called
        self._watches_attributes = False
        self._stop_watching: Callable[[], None] = lambda: None

    def install(self) -> None:
        loop = self.session.loop

        def notify() -> None:
            if loop.call is None:
                self._attribute_read(sys._getframe(2))

        undo, self._watches_attributes = watch_attributes(notify), True

        def stop_watching() -> None:
            if self._watches_attributes:
                self._watches_attributes = False
                undo()

        self._stop_watching = stop_watching
        self.session.patches.add("torch.nn.Module.__getattr__", stop_watching)
        self.session.listen(self)

    def backward_begins(self, roots: object, *, outermost: bool) -> None:
        self._training_begins()

    def optimizer_called(self, updater: object) -> None:
        if not self._plain.is_inference:
            self._training_begins()

    def _training_begins(self) -> None:
        # Later on, a `generate` may take gradients to guide its sampling.
        generates = any(each.name == GENERATE for each in self._running)
        if self._watches_attributes or not generates:
            self._stop_watching()
            while self._running:
                self._frames.forget(self._running.pop().frame, self._returned)

    def module_begins(self, module: nn.Module, *, has_weights: bool) -> None:
        """An outermost module call, before its records."""
        self._find_methods(sys._getframe(1))
        for method in self._running:
            self._confirm(method)
        self._part_begins(module, self._running, has_weights=has_weights)
        self._frames.pause(True)

    def module_ended(self) -> None:
        self._frames.pause(False)
        self._plain.pass_ended()

    def _attribute_read(self, reader: FrameType) -> None:
        # Cheap tests first: building a model reads thousands of attributes.
        is_known = bool(self._running) and self._running[-1].frame is reader
        if not is_known and _may_be_entry(reader.f_code):
            self._look(reader)

    @guarded
    def _look(self, reader: FrameType) -> None:
        loop = self.session.loop
        if loop.on_training_thread() and not (loop.is_suspended or loop.is_nested):
            is_real = not private.is_tracing() and get_worker_info() is None
            if is_real and (reader.f_code.co_name == FORWARD or holds_tensors(_arguments(reader))):
                self._find_methods(reader)
                # Any other method may only be setting the model up.
                if any(each.name == FORWARD for each in self._running):
                    for method in self._running:
                        self._confirm(method)

    def _find_methods(self, innermost: FrameType) -> None:
        known = self._running[-1].frame if self._running else None
        has_no_loss, found = self._plain.is_inference or not torch.is_grad_enabled(), []
        for frame, _ in walk_stack(innermost):
            code = frame.f_code
            if frame is known:
                break
            if not has_no_loss and code.co_name != GENERATE:
                continue
            if code.co_filename == _MODULE_FILE:
                return
            if code.co_name == "__init__" and _module_of(frame) is not None:
                return
            if _may_be_entry(code) and (module := _module_of(frame)) is not None:
                found.append(_Method(frame, module))
        for method in reversed(found):
            if not self._frames.watch(method.frame, self._returned):
                self.session.sink.caveat(CaveatKind.UNREAD, UNWATCHED)
                return
            if has_no_loss and self._is_recorded(method):
                training = bool(vars(method.module).get("training"))
                arguments = _arguments(method.frame)
                method.inputs = read_inputs(self.session, arguments, training=training)
                method.scores = any(math.prod(each.site.shape) > 1 for each in method.inputs)
            self._running.append(method)

    def _is_recorded(self, method: _Method) -> bool:
        # The outermost method is, and so is a `forward` that a loop inside it calls.
        is_inside = any(each.name == FORWARD for each in self._running)
        return not self._running or (method.name == FORWARD and not is_inside)

    def _confirm(self, method: _Method) -> None:
        """Begin a pass with the method, which has proved to compute."""
        if method.call is not None:
            return
        session, kind = self.session, class_name(method.module)
        models, module = session.models, method.module
        is_inference, place = self._plain.is_inference, models.get(module)
        if place is None and (is_inference or method.name == GENERATE):
            place = models.find(module, merge=self.trials.are_possible)
        model, name = (place.model.name, place.name) if place else (kind, "")
        method.call = ModuleCall(model, name, f"{kind}.{method.name}", None, source_line())
        outer = self._running[: self._running.index(method)]
        if method.inputs and is_inference:
            session.work_begins()
        if not outer or method.name == FORWARD:
            self._part_begins(method.module, outer, has_weights=place is not None)
        if not outer:
            self._called.clear()
        if method.name == GENERATE:
            self._generations.begin(method, _arguments(method.frame))
        if method.inputs and is_inference and place is not None:
            self.trials.restart_if_reloaded(place.model)
            session.start_model(place.model)

    def _part_begins(self, module: nn.Module, outer: list[_Method], *, has_weights: bool) -> None:
        # Inside a method, a new pass begins where a loop comes round to the model again.
        names = [each.name for each in outer]
        if FORWARD in names:
            return
        is_whole = any(each.module is module for each in outer)
        is_first_again = GENERATE in names and self._called[:1] == [id(module)]
        if not outer or is_first_again or (is_whole and id(module) in self._called):
            self._called.clear()
            self._plain.pass_begins(has_weights=has_weights)
        if not self._called:
            self._generations.pass_begins()
        if is_whole or not self._called:
            self._called.append(id(module))

    @guarded
    def _returned(self, frame: FrameType, result: object) -> None:
        if not self._running or self._running[-1].frame is not frame:
            return
        method = self._running[-1]
        if method.call is not None and method.scores:
            result = _as_array(result)
        has_result = isinstance(result, np.ndarray) or (
            result is not RAISED and holds_tensors(result)
        )
        if has_result and method.inputs:
            for each in self._running:
                self._confirm(each)
        self._running.pop()
        if method.call is None:
            return
        self._generations.end(method, method.call, result if has_result else None)
        if has_result and method.inputs:
            # Only here: a method that returns no tensor is represented by the modules it called.
            add = self._plain.add_result if self._plain.is_inference else self.session.add
            add(input_record(method.call, method.inputs))
            add(output_record(self.session, method.call, result))
            self.session.loop.begin_forward()
        self.trials.pass_ended(method.module)
        self._plain.pass_ended()


def _may_be_entry(code: CodeType) -> bool:
    owner = getattr(code, "co_qualname", "").rpartition(".")[0]  # from Python 3.11 on
    is_in_class = bool(owner) and not owner.endswith(">")
    is_method = code.co_argcount > 0 and (is_in_class or code.co_varnames[0] == "self")
    is_plain = not code.co_flags & (CO_GENERATOR | CO_COROUTINE)
    return is_method and is_plain and not code.co_name.startswith(("__", "<"))


def _module_of(frame: FrameType) -> nn.Module | None:
    code = frame.f_code
    owner = variables_of(frame).get(code.co_varnames[0]) if code.co_argcount else None
    is_module = issubclass(type(owner), nn.Module) and private.is_built(owner)
    return owner if is_module else None


def _arguments(frame: FrameType) -> dict[str, object]:
    code, variables = frame.f_code, variables_of(frame)
    count = code.co_argcount + code.co_kwonlyargcount
    count += bool(code.co_flags & CO_VARARGS) + bool(code.co_flags & CO_VARKEYWORDS)
    return {name: variables.get(name) for name in code.co_varnames[1:count]}


def _as_array(result: object) -> object:
    """A score or a list of labels as an array: plain numbers would not decide the verdict."""
    numbers: Any = result if type(result) in (list, tuple) else [result]
    are_numbers = all(isinstance(each, int | float | np.number) for each in numbers)
    return np.array(numbers) if numbers and are_numbers else result
