"""Device memory that digests are added into, and that the host reads once a step."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch

from ...buffer.records import Pending
from ...torch_compat import eager as private

PAGE_SLOTS = 1 << 16

Stream = Any  # a torch.cuda.Stream, or None on a device whose work we take to run in order


@contextlib.contextmanager
def working_on(stream: Stream) -> Iterator[None]:
    """Run our own ops, unseen, on this stream and its device."""
    if stream is None or stream == torch.cuda.current_stream():
        with private.unobserved():
            yield
    else:
        with private.unobserved(), torch.cuda.device(stream.device), torch.cuda.stream(stream):
            yield


class Page:
    """Zeroed slots, each handed out once. The memory goes when the last handle on it does."""

    def __init__(self, device: torch.device, own_stream: Stream) -> None:
        self.device = device
        self.own_stream = own_stream
        self.size = PAGE_SLOTS
        self.used = 0
        self.streams: set[Stream] = set()
        # An inference tensor could not be written once inference mode has ended.
        with torch.inference_mode(False), working_on(own_stream):
            self.slots = torch.zeros(self.size, dtype=torch.int64, device=device)
        self._zeroed = own_stream and own_stream.record_event()

    def admit(self, stream: Stream) -> None:
        """Call before `stream` writes here."""
        if stream is not None and stream not in self.streams:
            stream.wait_event(self._zeroed)
            with private.unobserved():
                self.slots.record_stream(stream)
            self.streams.add(stream)


_lock = threading.Lock()  # autograd runs a thread for each device
_open_pages: dict[torch.device, Page] = {}


def reserve(device: torch.device) -> Pending:
    with _lock:
        page = _open_pages.get(device)
        if page is None or page.used == page.size:
            page = _turn_page(device)
        page.used += 1
        return Pending(page, page.used - 1)


def top_up(device: torch.device) -> None:
    """Allocate between steps, so that it rarely happens inside one."""
    with _lock:
        page = _open_pages[device]
        if 2 * page.used > page.size:
            _turn_page(device)


def _turn_page(device: torch.device) -> Page:
    if device in _open_pages:
        own_stream = _open_pages[device].own_stream
    else:
        # Zeroing and copying on a stream of ours adds no order between the user's streams.
        cuda: Any = torch.cuda
        own_stream = cuda.Stream(device) if device.type == "cuda" else None
    _open_pages[device] = Page(device, own_stream)
    return _open_pages[device]
