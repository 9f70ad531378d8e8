"""DeepSpeed: ZeRO 1, 2 and 3, and its mixed-precision optimizers without ZeRO."""

from ...state.updater import Updater
from .. import Adapter, OptimizerClass
from .engine import EngineHooks
from .optimizers import (
    Bf16Updater,
    FusedUpdater,
    UnfusedUpdater,
    Zero3Updater,
    ZeroUpdater,
    weight_of,
)

_OPTIMIZERS: dict[tuple[str, str], type[Updater]] = {
    ("zero.stage_1_and_2", "DeepSpeedZeroOptimizer"): ZeroUpdater,
    ("zero.stage3", "DeepSpeedZeroOptimizer_Stage3"): Zero3Updater,
    ("bf16_optimizer", "BF16_Optimizer"): Bf16Updater,
    ("fp16.fused_optimizer", "FP16_Optimizer"): FusedUpdater,
    ("fp16.unfused_optimizer", "FP16_UnfusedOptimizer"): UnfusedUpdater,
}

ADAPTER = Adapter(
    optimizers=[
        OptimizerClass(f"deepspeed.runtime.{module}", name, "step", updater)
        for (module, name), updater in _OPTIMIZERS.items()
    ],
    module_wrappers={"DeepSpeedEngine": "module"},
    weight_of=weight_of,
    internal_paths=("deepspeed/",),
    install=lambda updates: EngineHooks(updates).install(),
)
