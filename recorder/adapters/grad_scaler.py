"""torch.amp.GradScaler. Its scale is state, and an update that it skips still ends a step."""

from typing import Any

import torch

from tracetui.trace.vocabulary import GROWTH_TRACKER, SCALE

from ..core.patches import Function, preceded_by
from ..core.session import guarded
from ..core.updates import UpdateRecorder
from ..torch_compat import eager as private
from . import Adapter
from .torch_optim import TorchUpdater


class _ScalerHooks:
    """Tracks each scaler's state, and counts the updates that it skips."""

    def __init__(self, updates: UpdateRecorder) -> None:
        self.session = updates.session
        self._updates = updates

    def install(self) -> None:
        self.session.patches.wrap(torch.amp.GradScaler, "scale", preceded_by(self._track))
        self.session.patches.wrap(torch.amp.GradScaler, "step", self._wrap_step)

    def _wrap_step(self, original: Function) -> Function:
        def step(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            updates_before = self._track(scaler)
            result = original(scaler, optimizer, *args, **kwargs)
            self._count_if_skipped(optimizer, updates_before)
            return result

        return step

    @guarded
    def _track(self, scaler: Any) -> int | None:
        """Returns the number of updates so far, or None if this scaler is not recorded."""
        if not scaler.is_enabled() or not self.session.loop.on_training_thread():
            return None
        self.session.add(*self.session.state.start_values(scaler, _state_of))
        return self._updates.count

    @guarded
    def _count_if_skipped(self, optimizer: Any, updates_before: int | None) -> None:
        if updates_before == self._updates.count:
            self._updates.add_skipped(TorchUpdater(optimizer))


def _state_of(scaler: Any) -> dict[str, object]:
    return dict(zip((SCALE, GROWTH_TRACKER), private.scaler_state(scaler), strict=True))


ADAPTER = Adapter(install=lambda updates: _ScalerHooks(updates).install())
