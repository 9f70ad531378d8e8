"""`--against`: compare each step with a golden trace while training."""

from .watch import conclude, install

__all__ = ["conclude", "install"]
