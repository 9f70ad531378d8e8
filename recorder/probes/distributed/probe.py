"""The probe for collectives, DDP, FSDP2 and pipelines.

Nothing here communicates or waits. In a run of one process it records nothing.
"""

from typing import Any

import torch

from ...core.patches import Function
from ...core.session import Session
from ...fingerprint.machine import is_distributed
from ...torch_compat import c10d as private
from ...torch_compat.eager import current_node
from ...torch_compat.features import COLLECTIVES
from ..compiled.imports import LatePatches
from ..ops.probe import OpCapture
from .collective_records import CollectiveRecorder
from .collectives import CollectiveCapture
from .ddp import DdpCapture
from .fsdp import FsdpCapture
from .gradients import Gradients
from .layout import Placements


class Ranks:
    """The parts, wired together. The backward capture tells it of each pass."""

    def __init__(self, session: Session, ops: OpCapture | None) -> None:
        self._session = session
        self._collectives = CollectiveRecorder(session, ops)
        self.gradients = Gradients(session)
        self._ddp = DdpCapture(self._collectives, self.gradients)
        self._fsdp = FsdpCapture(session, self.gradients)

    def install(self) -> None:
        if not torch.distributed.is_available():
            return
        collectives, gradients, ddp, fsdp = self._collectives, self.gradients, self._ddp, self._fsdp
        collectives.reduces_gradients = lambda each: (
            fsdp.is_reducing or gradients.is_reduced_by(each)
        )
        gradients.on_accumulated = lambda tensor: ddp.accumulated(tensor, current_node())
        state = self._session.state
        state.stand_ins, state.place = (
            fsdp.stand_ins,
            Placements(self._session.sink, ddp.group_of).place,
        )
        if COLLECTIVES.is_on():
            CollectiveCapture(collectives).install()
        ddp.install()
        late = LatePatches(self._session)
        late.install()
        fsdp.install(late)
        for method in private.SHAPE_INFERENCE:
            late.patch(*private.PIPELINE_STAGE, method, self._wrap_shape_inference)
        late.patch(*private.PARAMETER_GROUPS, _in_stage_order)

    def _wrap_shape_inference(self, original: Function) -> Function:
        """A pipeline stage learns its shapes by running on uninitialised memory."""
        session = self._session

        def infer_shapes(*args: object, **kwargs: object) -> object:
            if not session.on_training_thread():
                return original(*args, **kwargs)
            before, session.in_loader = session.in_loader, True
            try:
                with self._collectives.paused():
                    return original(*args, **kwargs)
            finally:
                session.in_loader = before

        return infer_shapes

    def backward_begins(self, roots: Any, *, outermost: bool) -> None:
        if not is_distributed():
            return
        if outermost:
            self.gradients.begin()
        self._ddp.begin(roots)

    def backward_returned(self, *, outermost: bool, accumulated: bool) -> None:
        """`accumulated` is false for autograd.grad, and for a pass that raised."""
        self._ddp.leave_reducer()
        if outermost:
            self._ddp.unhook()
            self.gradients.end(accumulated=accumulated)

    def record_reduces(self) -> None:
        self._ddp.record_reduces()
        self._fsdp.record_reduces()


def _in_stage_order(original: Function) -> Function:
    """Schedules that split the backward pass go through a stage's weights in the order of a set.

    That would make equal runs look different. Each weight's gradient is a sum of its own, so no
    bit depends on the order.
    """

    def parameter_groups(inputs: Any, params: Any, *args: Any, **kwargs: Any) -> Any:
        groups = original(inputs, params, *args, **kwargs)
        order = {node: at for at, node in enumerate(params)}
        for group in groups:
            if isinstance(group, dict) and isinstance(group.get("params"), set):
                group["params"] = sorted(group["params"], key=lambda node: order.get(node, 0))
        return groups

    return parameter_groups
