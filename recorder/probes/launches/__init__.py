"""Which device kernels each op launched, from the PyTorch profiler."""

from .kernel_names import LaunchRecorder

__all__ = ["LaunchRecorder"]
