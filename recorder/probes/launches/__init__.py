"""Which device kernels each op launched, from the PyTorch profiler."""
