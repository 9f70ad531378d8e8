"""The probe for collectives, DDP, FSDP and pipelines.

Nothing here communicates or waits. In a run of one process it records nothing.
"""

from typing import Any

import torch

from ...buffer.records import OpenSlot
from ...buffer.step_buffer import StepBuffer
from ...core.listeners import Listener
from ...core.patches import Function
from ...core.session import Session
from ...fingerprint.machine import is_distributed
from ...torch_compat import c10d as private
from ...torch_compat.features import COLLECTIVES
from .collective_records import CollectiveRecorder
from .collectives import CollectiveCapture
from .ddp import DdpCapture
from .fsdp1 import Fsdp1Capture
from .fsdp2 import Fsdp2Capture
from .gradients import GradientRecorder
from .layout import Placements


class DistributedCapture(Listener):
    """Connects the parts, and passes each event to them in the order that they need."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._collectives = CollectiveRecorder(session)
        self._gradients = GradientRecorder(session)
        self._ddp = DdpCapture(self._collectives, self._gradients)
        self._fsdp2 = Fsdp2Capture(session, self._gradients)
        self._fsdp1 = Fsdp1Capture(session, self._gradients)

    def install(self) -> None:
        if not torch.distributed.is_available():
            return
        session, patches, collectives = self._session, self._session.patches, self._collectives
        gradients, ddp, fsdp = self._gradients, self._ddp, self._fsdp2
        collectives.reduces_gradients = lambda call: (
            fsdp.is_reducing or self._fsdp1.is_reducing or gradients.is_reduced_by(call)
        )
        gradients.on_accumulated = ddp.accumulated
        placements = Placements(session.sink, ddp.group_of)
        session.state.use_sharding(fsdp.unsharded_copies, placements.place)
        if session.reader.sketcher is not None:
            session.reader.sketcher.locate = placements.position
        session.listen(self)
        collectives.install()
        patches.add("gradient accumulation hooks", gradients.unhook)
        if COLLECTIVES.is_on():
            CollectiveCapture(collectives).install()
        ddp.install()
        fsdp.install()
        self._fsdp1.install()
        for method in private.SHAPE_INFERENCE:
            patches.wrap_on_import(*private.PIPELINE_STAGE, method, self._wrap_shape_inference)
        patches.wrap_on_import(*private.PARAMETER_GROUPS, _in_stage_order)

    def backward_begins(self, roots: Any, *, outermost: bool) -> None:
        if not is_distributed():
            return
        # DDP's reducer is followed through the same hooks as the gradients are.
        if outermost and (self._ddp.is_in_use or not self._session.steps.is_loss_only):
            self._gradients.begin()
        self._ddp.begin(roots)

    def gradient_computed(
        self, parameter: torch.Tensor, gradient: torch.Tensor, slot: OpenSlot
    ) -> None:
        self._gradients.note_incoming(parameter, gradient, slot)

    def gradient_moves(self, parameter: torch.Tensor) -> None:
        self._gradients.read_early(id(parameter))

    def backward_returned(self, *, outermost: bool, accumulated: bool) -> None:
        self._ddp.leave_reducer()
        if outermost:
            self._ddp.unhook()
            self._gradients.end(accumulated=accumulated)

    def gradients_accumulated(self) -> None:
        self._ddp.record_reduces()
        self._fsdp2.record_reduces()
        self._fsdp1.record_reduces()

    def before_write(self, step: int, part: StepBuffer) -> None:
        self._collectives.before_write()
        self._ddp.forget_freed()

    def _wrap_shape_inference(self, original: Function) -> Function:
        # A pipeline stage learns its shapes by running on uninitialised memory.
        loop = self._session.loop

        def infer_shapes(*args: object, **kwargs: object) -> object:
            if not loop.on_training_thread():
                return original(*args, **kwargs)
            with loop.suspended(), self._collectives.paused():
                return original(*args, **kwargs)

        return infer_shapes


def _in_stage_order(original: Function) -> Function:
    """Sort a pipeline stage's weights.

    Schedules that split the backward pass go through a stage's weights in the order of a set.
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
