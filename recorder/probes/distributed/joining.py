"""A rank that has run out of batches under `Join` shadows the steps that the others still take.

Each counts as an empty step here, so that step n means the same on every rank.
"""

from collections.abc import Callable
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from ...core.patches import Function, patch
from ...core.session import guarded
from ...torch_compat import c10d as private
from .traffic import CollectiveRecorder


class _Shadow:
    """Stands where the optimizer would, in a step that has none."""

    def __init__(self, ddp: Any) -> None:
        self.param_groups = [{"params": list(ddp.parameters())}]


class JoinCapture:
    def __init__(self, traffic: CollectiveRecorder, falls_behind: Callable[[Any], None]) -> None:
        self.session = traffic.session
        self._traffic = traffic
        self._falls_behind = falls_behind

    def install(self) -> None:
        for name, wrap in (
            (private.SHADOW_REDUCE, self._wrap_reduce),
            (private.SHADOW_UNUSED, self._silenced),
        ):
            if hasattr(DistributedDataParallel, name):
                patch(self.session, DistributedDataParallel, name, wrap)

    def _silenced(self, original: Function) -> Function:
        """The other ranks launch these from the reducer, where they are not counted."""

        def shadow(ddp: Any) -> Any:
            traffic = self._traffic
            silenced, muted = traffic.is_silenced, traffic.mute(True)
            traffic.is_silenced = True
            try:
                return original(ddp)
            finally:
                traffic.is_silenced = silenced
                traffic.mute(muted)

        return shadow

    def _wrap_reduce(self, original: Function) -> Function:
        silently = self._silenced(original)

        def shadow(ddp: Any) -> Any:
            self._count_step(ddp)
            return silently(ddp)

        return shadow

    @guarded
    def _count_step(self, ddp: Any) -> None:
        session = self.session
        if not session.on_training_thread():
            return
        session.work_begins(new_batch=True)
        self._falls_behind(ddp)
        if session.steps.by_hand:
            session.steps.end_by_hand()
        else:
            session.steps.update_ended(_Shadow(ddp))
            session.state.expect_snapshot()
