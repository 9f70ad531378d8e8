"""Whether a CUDA graph is being captured.

An allocation or a wait then fails the capture, whichever thread or stream it comes from.
"""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any

import torch

MOST_SECONDS_HELD_OFF = 1.0

capturing: set[int] = set()  # the threads that have begun one
_holding: list[int] = []  # the threads inside `held_off`. No lock, as finalizers come here.


def is_open() -> bool:
    # CUDA itself tells only of the current stream, but also of captures that we did not see.
    cuda: Any = torch.cuda
    return bool(capturing or (cuda.is_initialized() and cuda.is_current_stream_capturing()))


def begin() -> None:
    """Note a capture that is about to begin, once no other thread is inside `held_off`."""
    thread, deadline = threading.get_ident(), time.monotonic() + MOST_SECONDS_HELD_OFF
    capturing.add(thread)
    while set(_holding) - {thread} and time.monotonic() < deadline:
        time.sleep(0.001)


def end() -> None:
    capturing.discard(threading.get_ident())


@contextlib.contextmanager
def held_off() -> Iterator[None]:
    """Keep other threads from beginning a capture inside, unless one is open already."""
    _holding.append(thread := threading.get_ident())
    try:
        yield
    finally:
        _holding.remove(thread)
