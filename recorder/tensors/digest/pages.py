"""Device memory that digests are added into, and its copy to the host once a step."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ...buffer.records import Pending
from ...torch_compat import eager as private

PAGE_CELLS = 1 << 16
POLL_SECONDS = 0.001
TIMEOUT_SECONDS = 60.0

Stream = Any  # a torch.cuda.Stream, or None on a device whose work we take to run in order
Fetch = Callable[[], NDArray[np.uint64]]  # waits for digests, on any thread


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
    """Zeroed cells, each handed out once. The memory goes when the last handle on it does."""

    def __init__(self, device: torch.device, own_stream: Stream) -> None:
        self.device = device
        self.own_stream = own_stream
        self.size = PAGE_CELLS
        self.used = 0
        self.streams: set[Stream] = set()
        # An inference tensor could not be written once inference mode has ended.
        with torch.inference_mode(False), working_on(own_stream):
            self.cells = torch.zeros(self.size, dtype=torch.int64, device=device)
        self._zeroed = own_stream and own_stream.record_event()

    def prepare(self, stream: Stream) -> None:
        """Order the stream after the zeroing. Call this before it writes here."""
        if stream is not None and stream not in self.streams:
            stream.wait_event(self._zeroed)
            with private.unobserved():
                self.cells.record_stream(stream)
            self.streams.add(stream)


# Autograd runs a thread for each device. A signal handler or a finalizer may run ops inside.
_lock = threading.RLock()
_open_pages: dict[torch.device, Page] = {}


def reserve(device: torch.device, cells: int = 1) -> Pending:
    """The first of so many cells in a row."""
    with _lock:
        page = _open_pages.get(device)
        if page is None or page.used + cells > page.size:
            page = _open_page(device)
        page.used += cells
        return Pending(page, page.used - cells)


def _renew_if_half_full(device: torch.device) -> None:
    """Allocate between steps, so that it rarely happens inside one."""
    with _lock:
        page = _open_pages[device]
        if 2 * page.used > page.size:
            _open_page(device)


def _open_page(device: torch.device) -> Page:
    if device in _open_pages:
        own_stream = _open_pages[device].own_stream
    else:
        # Zeroing and copying on a stream of ours adds no order between the user's streams.
        cuda: Any = torch.cuda
        own_stream = cuda.Stream(device) if device.type == "cuda" else None
    _open_pages[device] = Page(device, own_stream)
    return _open_pages[device]


def start_transfer(handles: list[Pending], cells: int = 1) -> Fetch:
    """Start copying one device's cells to the host, so many a handle, without waiting for them."""
    indices: dict[Page, list[int]] = {}
    for handle in handles:
        indices.setdefault(handle.page, []).append(handle.cell)
    spans = {page: slice(min(used), max(used) + cells) for page, used in indices.items()}
    shifts, length = {}, 0
    for page, span in spans.items():
        shifts[page] = length - span.start
        length += span.stop - span.start
    firsts = [shifts[handle.page] + handle.cell for handle in handles]
    places = np.add.outer(firsts, np.arange(cells)).ravel()

    device = handles[0].page.device
    streams = {stream for page in spans for stream in tuple(page.streams)}
    if streams and _capturing(watched := {*streams, torch.cuda.current_stream(device)}):
        fetch = _copy_after_capture(spans, streams, watched)
    else:
        fetch = _copy(spans, streams)
        _renew_if_half_full(device)
    return lambda: fetch()[places]


def _copy(spans: dict[Page, slice], streams: set[Stream]) -> Fetch:
    own_stream = next(iter(spans)).own_stream
    for stream in streams:
        own_stream.wait_stream(stream)
    with working_on(own_stream):
        gathered = torch.cat([page.cells[span] for page, span in spans.items()])
        if own_stream is None:
            return lambda: _as_array(gathered)
        on_host = torch.zeros(
            len(gathered) + 1, dtype=torch.int64, device="cpu", pin_memory=gathered.is_cuda
        )
        on_host[:-1].copy_(gathered, non_blocking=True)
        on_host[-1:].copy_(gathered.new_ones(1), non_blocking=True)
    values = _as_array(on_host)
    done = own_stream.record_event()

    def fetch() -> NDArray[np.uint64]:
        # Watch the last word: asking CUDA from here would abort a graph capture on any thread.
        if not _wait_until(lambda: bool(values[-1])):
            done.synchronize()  # raises if the device has failed
        return values[:-1]

    return fetch


def _copy_after_capture(
    spans: dict[Page, slice], streams: set[Stream], watched: set[Stream]
) -> Fetch:
    """Copy later: a step that ends inside a graph capture may not allocate or wait on a stream."""
    capturer = threading.get_ident()

    def fetch() -> NDArray[np.uint64]:
        if threading.get_ident() != capturer:
            _wait_until(lambda: not _capturing(watched))
        if _capturing(watched):
            raise RuntimeError("digests cannot be fetched during a CUDA graph capture")
        return _copy(spans, streams)()

    return fetch


def _capturing(streams: set[Stream]) -> bool:
    for stream in streams:
        with working_on(stream):
            if torch.cuda.is_current_stream_capturing():
                return True
    return False


def _wait_until(ready: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not ready():
        if time.monotonic() > deadline:
            return False
        time.sleep(POLL_SECONDS)
    return True


def _as_array(tensor: torch.Tensor) -> NDArray[np.uint64]:
    with private.unobserved():
        return tensor.cpu().numpy().view(np.uint64)
