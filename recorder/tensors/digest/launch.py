"""Start the work that adds digests into their cells: Triton kernels, or else plain torch ops."""

import functools
import importlib.util
import os
import threading
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from ...interruptions import pass_on_interruption
from ...messages import warn
from ...torch_compat.profiler import own_range
from . import tiling
from .pages import Page, Stream, working_on

BLOCK = 1024
CHUNK_WORDS = BLOCK * 4096
# How many launches go to torch ops after each failure in a row. A lack of memory passes, and a
# missing compiler does not.
PAUSES = (0, 16, 256, 4096)


class DigestJob(NamedTuple):
    """A tensor to digest, its offset in the whole tensor, and the cell for the result."""

    tensor: torch.Tensor
    offset: int
    cell: int


@dataclass
class _Failures:
    """Triton's failures in a row on one device."""

    count: int = 0
    pause: int = 0  # launches until it is tried again


# Neither Triton's compiler nor its interpreter is safe on two threads at once.
_lock = threading.RLock()
_built: dict[tuple[torch.device, str], Any] = {}
_failures: dict[torch.device, _Failures] = {}
_failed: set[torch.device] = set()  # for good


def launch(page: Page, stream: Stream, jobs: list[DigestJob]) -> None:
    if not _launch_triton(page, stream, jobs):
        with working_on(stream), own_range():
            for job in jobs:
                # This overwrites whatever a launch that failed half-way has added.
                page.cells[job.cell].copy_(digest_on_device(job.tensor, job.offset))


def uses_triton(device: torch.device) -> bool:
    return device not in _failed and _has_kernels(device)


@functools.cache
def _has_kernels(device: torch.device) -> bool:
    # The interpreter reads addresses on the host, so it serves the CPU and nothing else.
    kind = device.type
    interpreting = kind == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    kernels = _kernels() if kind == "cuda" or interpreting else None
    return kernels is not None and interpreting == kernels.INTERPRETED


@functools.cache
def _kernels() -> Any:
    if importlib.util.find_spec("triton") is None:
        return None
    from . import kernels

    return kernels


def _launch_triton(page: Page, stream: Stream, jobs: list[DigestJob]) -> bool:
    device = page.device
    failures = _failures.get(device) if _failures else None
    if failures is not None and failures.pause > 0:
        failures.pause -= 1
        return False
    try:
        if not uses_triton(device):
            return False
        if stream is None or device.index == torch.cuda.current_device():
            _run_kernels(page, stream, jobs)
        else:
            with torch.cuda.device(device):  # a kernel is loaded into one device's context
                _run_kernels(page, stream, jobs)
    except Exception as error:
        pass_on_interruption(error)
        _note_failure(device, error)
        return False
    if failures is not None:
        failures.count = 0
    return True


def _note_failure(device: torch.device, error: Exception) -> None:
    if device not in _failures:
        reason = f"{type(error).__name__}: {str(error).strip().rpartition(os.linesep)[2]}"
        warn(f"Triton failed on {device} ({reason}); slower torch ops take digests while it does")
    failures = _failures.setdefault(device, _Failures())
    if failures.count < len(PAUSES):
        failures.count, failures.pause = failures.count + 1, PAUSES[failures.count]
    else:
        _failed.add(device)


def _run_kernels(page: Page, stream: Stream, jobs: list[DigestJob]) -> None:
    # A lone tensor takes no torch op, as hiding one from the script would double the cost.
    device, cells = page.device, page.cells.data_ptr()
    rows: list[tuple[int, tuple[int, ...]]] = []
    copies: list[torch.Tensor] = []  # alive until they are launched
    for tensor, offset, cell in jobs:
        if not tensor.is_contiguous():
            if found := tiling.strided(tensor, offset):
                arguments = cells + 8 * cell, *found[1]
                _run("tracetui_digest_strided", device, stream, found[0], arguments)
                continue
            with working_on(stream), own_range():
                copies.append(tensor := tensor.contiguous())
        tiles, memory = tiling.contiguous(tensor, offset)
        rows.append((tiles, (cells + 8 * cell, *memory)))
    if len(rows) > 1 and _run_together(page, stream, rows):
        return
    for tiles, arguments in rows:
        _run("tracetui_digest", device, stream, tiles, arguments)


def _run_together(page: Page, stream: Stream, rows: list[tuple[int, tuple[int, ...]]]) -> bool:
    """Launch once for all. False with no memory for its table; single launches need none."""
    flat: list[int] = []
    total = 0
    for tiles, arguments in rows:
        flat += (total, *arguments)
        total += tiles
    try:
        with working_on(stream), own_range():
            table = torch.from_numpy(np.array(flat, dtype=np.int64))
            if page.cells.is_cuda:  # from pageable memory, the upload would wait for the stream
                table = table.pin_memory().to(page.device, non_blocking=True)
    except torch.OutOfMemoryError:
        return False
    _run("tracetui_digest_many", page.device, stream, total, (table.data_ptr(), len(rows)))
    return True


def _run(
    name: str, device: torch.device, stream: Stream, tiles: int, arguments: tuple[int, ...]
) -> None:
    # Launches the build itself. A call of the function would look for it among its builds.
    built = _built.get((device, name))
    if built is None:
        with _lock:
            kernel = getattr(_kernels(), name)
            if _kernels().INTERPRETED:
                kernel[(tiles,)](*arguments)
                return
            built = _built[device, name] = kernel.warmup(*[2**40 + 1] * len(arguments), grid=(1,))
    built[tiles, 1, 1](*arguments, stream=stream and stream.cuda_stream)


def _signed(value: int) -> int:
    return value - 2**64 if value >= 2**63 else value


def _fold(z: torch.Tensor, bits: int) -> torch.Tensor:
    # torch shifts int64 arithmetically; the mask makes the shift logical.
    return z ^ ((z >> bits) & ((1 << (64 - bits)) - 1))


def _mix(z: torch.Tensor) -> torch.Tensor:
    z = _fold(z, 30) * _signed(0xBF58476D1CE4E5B9)
    return _fold(_fold(z, 27) * _signed(0x94D049BB133111EB), 31)


def _keys(start: int, count: int, device: torch.device) -> torch.Tensor:
    ordinals = torch.arange(start + 1, start + count + 1, dtype=torch.int64, device=device)
    return _mix(ordinals * _signed(0x9E3779B97F4A7C15)) | 1


def digest_on_device(tensor: torch.Tensor, offset: int = 0) -> torch.Tensor:
    """The digest in plain torch ops, as an int64 scalar on the device, so nothing waits for it.

    `offset` is the row-major index of a shard's first element in the whole tensor.
    """
    device = tensor.device
    total = torch.zeros((), dtype=torch.int64, device=device)
    if tensor.numel() == 0:
        return total
    wide = tensor.element_size() == 8
    word_size = 8 if wide else 4
    block_size, chunk_size = BLOCK * word_size, CHUNK_WORDS * word_size
    first_block, lead = divmod(offset * tensor.element_size(), block_size)
    flat = tensor.contiguous().as_strided((tensor.numel(),), (1,))
    data = flat.view(torch.uint8)
    keys = _keys(0, BLOCK, device)
    for start in range(-lead, data.numel(), chunk_size):
        chunk, gap = data[max(start, 0) : start + chunk_size], max(-start, 0)
        blocks = -(-(gap + chunk.numel()) // block_size)
        # The copy pads to whole blocks and aligns the words.
        padded = torch.zeros(blocks * block_size, dtype=torch.uint8, device=device)
        padded[gap : gap + chunk.numel()] = chunk
        if wide:
            words = _mix(padded.view(torch.int64))
        else:
            words = padded.view(torch.int32).to(torch.int64) & 0xFFFFFFFF
        sums = (words.view(blocks, BLOCK) * keys).sum(dim=1)
        block = first_block + (start + lead) // block_size
        total += (sums * _keys(BLOCK + block, blocks, device)).sum()
    return total
