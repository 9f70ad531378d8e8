"""Bring one device's digests to the host without making the training thread wait."""

import threading
import time
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from ...buffer.records import Pending
from ...torch_compat import eager as private
from .slots import Page, Stream, top_up, working_on

POLL_SECONDS = 0.001
PATIENCE_SECONDS = 60.0

Arrival = Callable[[], NDArray[np.uint64]]


def start_transfer(handles: list[Pending]) -> Arrival:
    """The handles share a device. The result waits for their values, on any thread."""
    indices: dict[Page, list[int]] = {}
    for handle in handles:
        indices.setdefault(handle.page, []).append(handle.word)
    spans = {page: slice(min(used), max(used) + 1) for page, used in indices.items()}
    shifts, length = {}, 0
    for page, span in spans.items():
        shifts[page] = length - span.start
        length += span.stop - span.start
    places = [shifts[handle.page] + handle.word for handle in handles]

    device = handles[0].page.device
    streams = {stream for page in spans for stream in tuple(page.streams)}
    if streams and _capturing(watched := {*streams, torch.cuda.current_stream(device)}):
        arrival = _copy_after_capture(spans, streams, watched)
    else:
        arrival = _copy(spans, streams)
        top_up(device)
    return lambda: arrival()[places]


def _copy(spans: dict[Page, slice], streams: set[Stream]) -> Arrival:
    own_stream = next(iter(spans)).own_stream
    for stream in streams:
        own_stream.wait_stream(stream)
    with working_on(own_stream):
        gathered = torch.cat([page.slots[span] for page, span in spans.items()])
        if own_stream is None:
            return lambda: _as_array(gathered)
        landing = torch.zeros(
            len(gathered) + 1, dtype=torch.int64, device="cpu", pin_memory=gathered.is_cuda
        )
        landing[:-1].copy_(gathered, non_blocking=True)
        landing[-1:].copy_(gathered.new_ones(1), non_blocking=True)
    values = _as_array(landing)
    done = own_stream.record_event()

    def arrival() -> NDArray[np.uint64]:
        # Watch the last word: asking CUDA from here would abort a graph capture on any thread.
        if not _wait_until(lambda: bool(values[-1])):
            done.synchronize()  # raises if the device has failed
        return values[:-1]

    return arrival


def _copy_after_capture(
    spans: dict[Page, slice], streams: set[Stream], watched: set[Stream]
) -> Arrival:
    """A step that ends inside a graph capture can neither allocate nor wait on a stream."""
    capturer = threading.get_ident()

    def arrival() -> NDArray[np.uint64]:
        if threading.get_ident() != capturer:
            _wait_until(lambda: not _capturing(watched))
        if _capturing(watched):
            raise RuntimeError("digests cannot be fetched during a CUDA graph capture")
        return _copy(spans, streams)()

    return arrival


def _capturing(streams: set[Stream]) -> bool:
    for stream in streams:
        with working_on(stream):
            if torch.cuda.is_current_stream_capturing():
                return True
    return False


def _wait_until(ready: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not ready():
        if time.monotonic() > deadline:
            return False
        time.sleep(POLL_SECONDS)
    return True


def _as_array(tensor: torch.Tensor) -> NDArray[np.uint64]:
    with private.unobserved():
        return tensor.cpu().numpy().view(np.uint64)
