"""Keeps the recorder's short-lived objects away from Python's cycle collector."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the collector, for a block that makes many objects and runs none of the script's code.

    Each collection inside would age them, and the old ones soon cause a pass over the whole heap.
    """
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
