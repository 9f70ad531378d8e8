"""Record a PyTorch training run as a trace of checksums. Importing this changes nothing."""

from .determinism import deterministic
from .probes.compiled.extensions import kernel
from .rng import rng_state, set_rng_state
from .run import Run, record

__all__ = ["Run", "deterministic", "kernel", "record", "rng_state", "set_rng_state"]
