"""Device memory that digests are added into, and its copy to the host once a step.

Each stream has pages of its own, which it zeroes, writes and copies. So digests need no order
between streams, and no stream of ours, which PyTorch's pool would also hand to the script or NCCL.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from tracetui.trace.errors import TraceError

from ...buffer.records import Pending
from ...torch_compat import eager as private
from ..cuda import captures, streams
from ..cuda.waits import Stream as Stream
from ..cuda.waits import wait_for

PAGE_CELLS = 1 << 16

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

    def __init__(self, device: torch.device, stream: Stream) -> None:
        self.device = device
        self.stream = stream
        self.size = PAGE_CELLS
        self.used = 0
        self._saved: tuple[int, Fetch] | None = None  # so many leading cells
        # An inference tensor could not be written once inference mode has ended.
        with torch.inference_mode(False), working_on(stream):
            self.cells = torch.zeros(self.size, dtype=torch.int64, device=device)
            self._one = self.cells.new_ones(1)
        if stream is not None:
            _on_streams.add(weakref.ref(self, _on_streams.discard))
            streams.note_digest(stream)

    def save(self) -> None:
        if self.used > (self._saved[0] if self._saved else 0):
            self._saved = self.used, self._copy(slice(0, self.used))

    def start_copy(self, span: slice) -> Fetch:
        if self.stream is None:
            return lambda: _as_array(self.cells, span)
        if not captures.is_open():
            return self._copy(span)
        if self._saved is not None and span.stop <= self._saved[0]:
            saved = self._saved[1]
            return lambda: saved()[span]
        return self._copy_later(span)

    def _copy(self, span: slice) -> Fetch:
        with working_on(self.stream):
            length = span.stop - span.start
            on_host = torch.zeros(length + 1, dtype=torch.int64, device="cpu", pin_memory=True)
            on_host[:-1].copy_(self.cells[span], non_blocking=True)
            on_host[-1:].copy_(self._one, non_blocking=True)
        values, stream = _as_array(on_host, slice(None)), self.stream

        def fetch() -> NDArray[np.uint64]:
            # Watch the last word: asking CUDA from here would fail a graph capture on any thread.
            wait_for(lambda: values[-1], stream)
            return values[:-1]

        return fetch

    def _copy_later(self, span: slice) -> Fetch:
        # In a capture whose start was not seen. The writer's thread could fail the next one.
        started: list[Fetch] = []
        capturer = threading.get_ident()
        _postponed.append(lambda: started.append(self._copy(span)))

        def fetch() -> NDArray[np.uint64]:
            if threading.get_ident() == capturer and not (started or start_postponed()):
                raise TraceError("digests cannot be fetched during a CUDA graph capture")
            wait_for(lambda: started, self.stream)
            return started[0]()

        return fetch


# Autograd runs a thread for each device. A signal handler or a finalizer may run ops inside.
_lock = threading.RLock()
_open_pages: dict[object, Page] = {}  # by stream, or by device if it has none
_on_streams: set[weakref.ref[Page]] = set()  # a WeakSet cannot be copied while threads add
_postponed: list[Callable[[], None]] = []


def reserve(device: torch.device, cells: int = 1, stream: Stream = None) -> Pending:
    """The first of so many cells in a row, for the current stream. Pass that if it is at hand."""
    if stream is None and device.type == "cuda":
        stream = torch.cuda.current_stream(device)
    key = device if stream is None else stream
    while True:
        if (page := _open_pages.get(key)) is not None:
            with _lock:  # nothing is allocated inside, so the collector takes no other lock here
                first = page.used
                if fits := first + cells <= page.size:
                    page.used = first + cells
            if fits:
                return Pending(page, first)
        _open_pages[key] = Page(device, stream)


def put(values: torch.Tensor) -> Pending:
    """Keep a row of 8-byte numbers in cells, until they are copied as digests are."""
    first = reserve(values.device, len(values))
    with private.unobserved():
        first.page.cells[first.cell : first.cell + len(values)] = values.view(torch.int64)
    return first


def forget() -> None:
    """Drop the pages as a recording starts: the streams of an earlier one may be gone."""
    _open_pages.clear()
    _postponed.clear()
    _on_streams.clear()
    streams.forget()


def save_for_capture() -> None:
    """Copy all cells out before a graph capture: a step may end inside it, and even the run."""
    for reference in list(_on_streams):
        if (page := reference()) is not None:
            page.save()


def start_postponed() -> bool:
    """Start the copies that a capture has held up. Returns whether all have started."""
    while _postponed and not captures.is_open():
        _postponed.pop(0)()
    return not _postponed


def start_transfer(handles: list[Pending], cells: int = 1) -> Fetch:
    """Start copying cells to the host, so many a handle, without waiting for them."""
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
    start_postponed()
    fetches = [page.start_copy(span) for page, span in spans.items()]
    return lambda: np.concatenate([fetch() for fetch in fetches])[places]


def _as_array(tensor: torch.Tensor, span: slice) -> NDArray[np.uint64]:
    with private.unobserved():
        return tensor[span].cpu().numpy().view(np.uint64)
