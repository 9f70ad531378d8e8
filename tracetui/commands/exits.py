"""How a command ends."""

from .console import CommandError, Exit

__all__ = ["CommandError", "Exit"]
