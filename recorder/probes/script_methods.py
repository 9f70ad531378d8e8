"""Records a TorchScript module that is entered by a method, which has no Python frame to find."""

import sys
from typing import Any

import torch
from torch.utils.data import get_worker_info

from tracetui.trace.vocabulary import SlotName, numbered

from ..buffer.records import OpenRecord
from ..core.loop import ModuleCall
from ..core.patches import Function
from ..core.plain_loop import PlainLoop
from ..core.session import Session, guarded
from ..sources import source_line
from ..tensors.leaves import holds_tensors
from ..torch_compat import eager as private
from ..torch_compat.entries import script_method_class
from .frames import RAISED
from .passes import input_record, output_record, read_inputs

_MODEL = "TorchScript"  # a method does not know its Python module


class ScriptMethodCapture:
    """Wraps the call of a TorchScript method, and records its arguments and results.

    Once the run trains, the loss stands for these results, unless gradients are disabled.
    """

    def __init__(self, session: Session, plain: PlainLoop) -> None:
        self.session = session
        self._plain = plain

    def install(self) -> None:
        if (kind := script_method_class()) is not None:
            self.session.patches.wrap(kind, "__call__", self._wrap, native=True)

    def _wrap(self, original: Function) -> Function:
        def call_method(method: Any, /, *args: Any, **kwargs: Any) -> Any:
            # PyTorch calls them for a module's call, and to check what it has traced.
            is_torchs = str(sys._getframe(1).f_globals.get("__name__")).startswith("torch.")
            if is_torchs or (call := self._begin(method.name, args, kwargs)) is None:
                return original(method, *args, **kwargs)
            result = RAISED
            try:
                result = original(method, *args, **kwargs)
                return result
            finally:
                self._end(call, result)

        return call_method

    @guarded
    def _begin(self, name: str, args: Any, kwargs: Any) -> ModuleCall | None:
        session, loop = self.session, self.session.loop
        if loop.is_nested or loop.is_suspended or loop.in_update or not loop.on_training_thread():
            return None
        has_loss = torch.is_grad_enabled() and not self._plain.is_inference
        if has_loss or private.is_tracing() or get_worker_info() is not None:
            return None
        if not holds_tensors((args, kwargs)):
            return None
        session.work_begins()
        self._plain.pass_begins(has_weights=True)
        call = ModuleCall(_MODEL, "", f"{_MODEL}.{name}", None, source_line())
        arguments = {numbered(SlotName.INPUT, at): each for at, each in enumerate(args)}
        self._add(input_record(call, read_inputs(session, arguments | kwargs, training=False)))
        loop.begin_forward()
        return call

    @guarded
    def _end(self, call: ModuleCall, result: object) -> None:
        if result is not RAISED:
            self._add(output_record(self.session, call, result))
        self._plain.pass_ended()

    def _add(self, record: OpenRecord) -> None:
        (self._plain.add_result if self._plain.is_inference else self.session.add)(record)
