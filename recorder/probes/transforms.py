"""Records the outermost call of a `torch.func` transform: its arguments, and what it returns.

Inside one, tensors are wrappers whose bits cannot be read.
"""

import sys
from functools import partial
from typing import Any

import torch
from torch.utils.data import get_worker_info

from tracetui.trace.records import Kind, Phase
from tracetui.trace.vocabulary import SlotName, numbered

from ..core.functional_weights import FunctionalWeights
from ..core.loop import ModuleCall
from ..core.patches import Function
from ..core.plain_loop import PlainLoop
from ..core.session import Session, guarded
from ..sources import source_line
from ..tensors.leaves import leaf_tensors
from ..torch_compat import eager as private
from ..torch_compat.entries import TRANSFORMS, plain_tensor, transform_arguments
from .frames import RAISED
from .passes import input_record, output_record, read_inputs


class TransformCapture:
    """Wraps the transforms of `torch.func`, and records their arguments and results.

    Once an optimizer has stepped, the gradients that it gets stand for these.
    """

    def __init__(self, session: Session, plain: PlainLoop, weights: FunctionalWeights) -> None:
        self.session = session
        self._weights = weights
        self._plain = plain
        self._leaves: dict[int, torch.Tensor] | None = None  # of the transform that is running

    def install(self) -> None:
        self.session.listen(self._weights)
        for name, (module, function) in TRANSFORMS.items():
            if hasattr(sys.modules.get(module), function):
                self.session.patches.wrap(sys.modules[module], function, partial(self._wrap, name))

    @property
    def is_running(self) -> bool:
        return self._leaves is not None

    def note_leaves(self, tensors: list[torch.Tensor]) -> None:
        """A backward pass inside the transform has reached these."""
        if self._leaves is not None:
            self._leaves.update((id(each), each) for each in tensors)

    def _wrap(self, name: str, original: Function) -> Function:
        def transform(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return original(*args, **kwargs)
            if (call := self._begin(name, args, kwargs)) is None:
                return original(*args, **kwargs)
            result = RAISED
            try:
                result = original(*args, **kwargs)
                return result
            finally:
                self._end(call, result)

        return transform

    @guarded
    def _begin(self, name: str, args: Any, kwargs: Any) -> ModuleCall | None:
        session, loop = self.session, self.session.loop
        positional, named = transform_arguments(name, args)
        # Forward mode runs no backward pass, and finds gradients all the same.
        primals = list(map(plain_tensor, leaf_tensors(positional))) if name == "jvp" else []
        self.note_leaves(primals)
        if session.steps.has_optimizer and name != "vmap":
            self._follow(positional[:1])
        is_inside = self.is_running or loop.is_nested or loop.is_suspended or private.is_tracing()
        if is_inside or session.steps.has_optimizer or not loop.on_training_thread():
            return None
        if get_worker_info() is not None:
            return None
        session.work_begins()
        if name != "grad":
            self._plain.pass_begins(has_weights=False)
        arguments = {numbered(SlotName.INPUT, at): each for at, each in enumerate(positional)}
        call = ModuleCall(name, "", name, None, source_line())
        inputs = read_inputs(
            session, arguments | (kwargs if name == "vmap" else named), training=False
        )
        record = input_record(call, inputs)
        session.buffer.relabel_data(record)
        self._plain.add_transform(record)
        loop.begin_forward()
        self._leaves = {}
        self.note_leaves(primals)
        return call

    def _follow(self, differentiated: object) -> None:
        loop = self.session.loop
        is_inside = loop.is_nested or loop.is_suspended or loop.in_update or private.is_faking()
        if loop.on_training_thread() and not is_inside:
            tensors = list(map(plain_tensor, leaf_tensors(differentiated)))
            self._weights.follow(source_line(), tensors)

    @guarded
    def _end(self, call: ModuleCall, result: object) -> None:
        reached, self._leaves = list((self._leaves or {}).values()), None
        if result is RAISED:
            return
        record = output_record(self.session, call, result)
        if reached:
            record.kind, record.phase = Kind.GRADIENT, Phase.BACKWARD
            record.model = record.module = None
            self._plain.leaves_reached(reached, follows_module=False, is_functional=True)
        self._plain.add_transform(record)
        if reached:
            self._plain.backward_ended(accumulated=False)
        else:
            self._plain.pass_ended()
