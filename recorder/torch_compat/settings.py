"""The private PyTorch names that the fingerprint reads. Where one is missing, its key is None."""

import sys
from functools import partial
from operator import attrgetter

from ..fingerprint.getters import Getters

COMPILER = "torch._inductor.compile_fx"  # imported by the first torch.compile
INDUCTOR_CONFIG = "torch._inductor.config"
INDUCTOR_OPTIONS = (
    "deterministic",
    "max_autotune",
    "max_autotune_gemm",
    "max_autotune_pointwise",
    "coordinate_descent_tuning",
    "benchmark_fusion",
    "shape_padding",
    "fallback_random",
    "emulate_precision_casts",
    "triton.cudagraphs",
)


def inductor_options() -> Getters:
    if COMPILER not in sys.modules:
        return {}
    config = sys.modules.get(INDUCTOR_CONFIG)
    return {name: partial(attrgetter(name), config) for name in INDUCTOR_OPTIONS}
