"""What ranks exchange: collectives, gradients on either side of the reduce, and shards."""

from .probe import Ranks

__all__ = ["Ranks"]
