"""Megatron-Core: its optimizers, and the weights that it cuts by hand."""

from typing import Any

from ...core.listeners import Listener
from ...core.session import Session
from ...core.updates import UpdateRecorder
from ...state.updater import Updater
from .. import Adapter, OptimizerClass
from .optimizer import MegatronUpdater
from .shards import ShardFinder

_OPTIMIZERS = "megatron.core.optimizer.optimizer"


class _LossScales(Listener):
    """Tracks the state of each optimizer's loss scaler, from its first step on."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def optimizer_called(self, updater: Updater) -> None:
        for scaler in updater.scalers() if isinstance(updater, MegatronUpdater) else ():
            self._session.add(*self._session.state.start_values(scaler, _state_of))


def _state_of(scaler: Any) -> dict[str, object]:
    return dict(scaler.state_dict())


def _install(updates: UpdateRecorder) -> None:
    ShardFinder(updates.session).install()
    updates.session.listen(_LossScales(updates.session))


ADAPTER = Adapter(
    optimizers=[
        OptimizerClass(_OPTIMIZERS, name, "step", MegatronUpdater)
        for name in ("ChainedOptimizer", "MixedPrecisionOptimizer", "FP32Optimizer")
    ],
    internal_paths=("megatron/core/optimizer/", "megatron/core/distributed/"),
    install=_install,
)
