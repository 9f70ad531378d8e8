"""The private PyTorch name that digests use. tests/recorder/test_launches.py pins it."""

from contextlib import AbstractContextManager
from typing import Any

import torch

_C: Any = torch._C


def own_range() -> AbstractContextManager[None]:
    """Tell a profiler that these kernels are ours, whatever their names. Free when none runs."""
    marked: AbstractContextManager[None] = _C._profiler._RecordFunctionFast("tracetui_digest")
    return marked
