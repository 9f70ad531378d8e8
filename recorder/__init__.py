"""Record a PyTorch training run as a trace of checksums. Importing this changes nothing."""

from .run import Run, record

__all__ = ["Run", "record"]
