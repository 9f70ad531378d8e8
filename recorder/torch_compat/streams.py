"""The private PyTorch name that digests use. tests/recorder/test_launches.py pins it."""

from contextlib import AbstractContextManager, nullcontext

from .lookup import find

_Range = find("torch._C._profiler._RecordFunctionFast", nullcontext)


def own_range() -> AbstractContextManager[None]:
    """Tell a profiler that these kernels are ours, whatever their names. Free when none runs."""
    marked: AbstractContextManager[None] = _Range("tracetui_digest")
    return marked
