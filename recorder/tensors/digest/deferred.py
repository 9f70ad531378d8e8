"""Digests that stay on their device until the step is over, so that nothing waits for them."""

import contextlib
import threading
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from ...buffer.records import Digest, Pending
from .launch import DigestJob, launch
from .pages import Fetch, Page, Stream, reserve, start_transfer, working_on


class _BatchedJobs(threading.local):
    def __init__(self) -> None:
        self.depth = 0
        self.jobs: dict[tuple[Page, Stream], list[DigestJob]] = {}


_batch = _BatchedJobs()
_on_host = False


def defer_on_host(enabled: bool) -> None:
    """Treat CPU tensors as device tensors, to test the device path without a device."""
    global _on_host
    _on_host = enabled


def defers_on_host() -> bool:
    return _on_host


def defer(tensor: torch.Tensor, offset: int = 0) -> Digest:
    """Start a dense tensor's digest on the current stream.

    `offset` is the row-major index of a shard's first element in the whole tensor.
    """
    if not tensor.numel():
        return 0
    device = tensor.device
    stream = torch.cuda.current_stream(device.index) if tensor.is_cuda else None
    pending = reserve(device, 1, stream)
    job = DigestJob(tensor, offset, pending.cell)
    if _batch.depth:
        _batch.jobs.setdefault((pending.page, stream), []).append(job)
    else:
        launch(pending.page, stream, [job])
    return pending


def defer_sum(pieces: Iterable[tuple[torch.Tensor, int]], device: torch.device) -> Pending:
    """The digests of tensors, each at its offset, added up. Never batched: that would hold them."""
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
    total = reserve(device)
    for tensor, offset in pieces:
        part = reserve(device)
        launch(part.page, stream, [DigestJob(tensor, offset, part.cell)])
        with working_on(stream):
            total.page.cells[total.cell].add_(part.page.cells[part.cell])
    return total


@contextlib.contextmanager
def batched() -> Iterator[None]:
    """Let this thread's digests share one launch, at the end. Nothing may write the tensors."""
    _batch.depth += 1
    try:
        yield
    finally:
        _batch.depth -= 1
        if not _batch.depth:
            _flush()


def _flush() -> None:
    waiting, _batch.jobs = _batch.jobs, {}
    for (page, stream), jobs in waiting.items():
        launch(page, stream, jobs)


def collect(digests: list[Digest]) -> Fetch:
    """Start copying digests to the host. Calling the result, on any thread, waits for them."""
    _flush()
    if Pending not in set(map(type, digests)):
        ready = np.array(digests, dtype=np.uint64)
        return lambda: ready
    values = np.array([each if isinstance(each, int) else 0 for each in digests], dtype=np.uint64)
    pending = {at: each for at, each in enumerate(digests) if isinstance(each, Pending)}
    fetch = start_transfer(list(pending.values()))

    def wait() -> NDArray[np.uint64]:
        values[list(pending)] = fetch()
        return values

    return wait
