"""What ranks exchange: collectives, gradients on either side of the reduce, and shards.

Nothing here communicates or waits. In a run of one process it records nothing.
"""

from typing import Any

import torch

from ...core.session import Session
from ...torch_compat.eager import current_node
from ...torch_compat.features import COLLECTIVES, DDP
from ..compiled.imports import LatePatches
from ..ops.probe import OpCapture
from . import pipelining
from .collectives import CollectiveCapture
from .ddp import DdpCapture
from .fsdp import FsdpCapture
from .gradients import Gradients
from .groups import is_distributed
from .joining import JoinCapture
from .shards import Shards
from .traffic import CollectiveRecorder


class Ranks:
    """The parts, wired together. The backward capture tells it of each pass."""

    def __init__(self, session: Session, ops: OpCapture | None) -> None:
        self._session = session
        self._traffic = CollectiveRecorder(session, ops)
        self.gradients = Gradients(session)
        self._ddp = DdpCapture(self._traffic, self.gradients)
        self._fsdp = FsdpCapture(session, self.gradients)

    def install(self) -> None:
        if not torch.distributed.is_available():
            return
        traffic, gradients, ddp, fsdp = self._traffic, self.gradients, self._ddp, self._fsdp
        traffic.reduces_gradients = lambda each: fsdp.is_reducing or gradients.is_reduced_by(each)
        gradients.on_accumulated = lambda tensor: ddp.accumulated(tensor, current_node())
        state = self._session.state
        state.stand_ins, state.place = (
            fsdp.stand_ins,
            Shards(self._session.sink, ddp.group_of).place,
        )
        if COLLECTIVES.is_on():
            CollectiveCapture(traffic).install()
        if DDP.is_on():
            ddp.install()
        JoinCapture(traffic, ddp.falls_behind).install()
        late = LatePatches(self._session)
        late.install()
        fsdp.install(late)
        pipelining.install(traffic, late)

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
