"""Record a PyTorch training run as a trace of checksums. Importing this changes nothing."""

from .compiled.extensions import kernel
from .run import Run, record

__all__ = ["Run", "kernel", "record"]
