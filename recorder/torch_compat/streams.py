from .profiler import own_range

__all__ = ["own_range"]
