"""Calls of `optimizer.step()` that only create the optimizer's state, and are no step."""

import weakref
from types import FrameType
from typing import Any

from ..torch_compat import eager as private

# Before it saves or loads an optimizer with no state, torch.distributed.checkpoint steps it once.
CHECKPOINT_MODULE, CHECKPOINT_FUNCTION = (
    "torch.distributed.checkpoint.state_dict",
    "_init_optim_state",
)
MOST_FRAMES = 8  # a scheduler and a trainer may each wrap step()


class SetupUpdates:
    def __init__(self) -> None:
        self.has_computed = False  # a forward or backward pass has run
        self._met: weakref.WeakSet[Any] = weakref.WeakSet()

    def includes(self, optimizer: Any, frame: FrameType, *, has_closure: bool) -> bool:
        if _is_checkpointing(frame):
            return True
        if self.has_computed or has_closure or optimizer in self._met:
            return False
        self._met.add(optimizer)
        # A loop may work out its gradients by hand, with no pass that the recorder sees.
        gradients = [each.grad for group in optimizer.param_groups for each in group["params"]]
        return not any(each is not None and _has_effect(each) for each in gradients)


def _is_checkpointing(frame: FrameType | None) -> bool:
    for _ in range(MOST_FRAMES):
        if frame is None:
            break
        if frame.f_code.co_name == CHECKPOINT_FUNCTION:
            return bool(frame.f_globals.get("__name__") == CHECKPOINT_MODULE)
        frame = frame.f_back
    return False


def _has_effect(gradient: Any) -> bool:
    if gradient.is_sparse or private.has_python_dispatch(gradient):
        return True  # looking into a sharded tensor could start a collective
    with private.unobserved():
        return bool(gradient.any())
