"""Start the work that adds digests into their cells: Triton kernels, or else plain torch ops."""

import functools
import importlib.util
import os
import threading
from typing import Any, NamedTuple

import torch

from ...interruptions import pass_on_interruption
from ...messages import warn
from ...torch_compat.profiler import own_range
from . import tiling
from .pages import Page, Stream, working_on

BLOCK = 1024
CHUNK_WORDS = BLOCK * 4096


class DigestJob(NamedTuple):
    tensor: torch.Tensor
    offset: int
    cell: int


# Neither Triton's first compilation nor its interpreter is safe on two threads at once.
_lock = threading.RLock()
_failed: set[torch.device] = set()


def launch(page: Page, stream: Stream, jobs: list[DigestJob]) -> None:
    page.prepare(stream)
    with working_on(stream), own_range():
        if not _launch_triton(page, jobs):
            for job in jobs:
                # This overwrites whatever a launch that failed half-way has added.
                page.cells[job.cell].copy_(digest_on_device(job.tensor, job.offset))


def uses_triton(device: torch.device) -> bool:
    if device in _failed:
        return False
    # The interpreter reads addresses on the host, so it serves the CPU and nothing else.
    interpreting = device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    kernels = _kernels() if device.type == "cuda" or interpreting else None
    return kernels is not None and interpreting == kernels.INTERPRETED


@functools.cache
def _kernels() -> Any:
    if importlib.util.find_spec("triton") is None:
        return None
    from . import kernels

    return kernels


def _launch_triton(page: Page, jobs: list[DigestJob]) -> bool:
    with _lock:
        try:
            if not uses_triton(page.device):
                return False
            _run_kernels(_kernels(), page.cells, jobs)
        except Exception as error:
            pass_on_interruption(error)
            _failed.add(page.device)
            reason = f"{type(error).__name__}: {str(error).strip().rpartition(os.linesep)[2]}"
            warn(f"Triton failed on {page.device} ({reason}); slower torch ops take the digests")
            return False
    return True


def _run_kernels(kernels: Any, cells: torch.Tensor, jobs: list[DigestJob]) -> None:
    rows: list[tuple[int, ...]] = []
    copies: list[torch.Tensor] = []  # alive until they are launched
    tiles = 0
    for tensor, offset, cell in jobs:
        if not tensor.is_contiguous():
            memory = tiling.strided(tensor, offset)
            if len(memory.sizes) <= tiling.MAX_RANK:
                where = memory.address, memory.units, memory.first, *memory.dimensions()
                kernels.tracetui_digest_strided[(memory.tiles(),)](
                    cells, cell, *where, UNIT=memory.unit, RANK=len(memory.sizes)
                )
                continue
            tensor = tensor.contiguous()
            copies.append(tensor)
        span = tiling.contiguous(tensor, offset)
        rows.append((tiles, cell, *span))
        tiles += span.tiles()
    if len(rows) == 1:
        kernels.tracetui_digest[(tiles,)](cells, *rows[0][1:])
    elif rows:
        # From pageable memory, the upload would wait for the stream.
        table = torch.tensor(rows, dtype=torch.int64, device="cpu", pin_memory=cells.is_cuda)
        table = table.to(cells.device, non_blocking=True)
        kernels.tracetui_digest_many[(tiles,)](cells, table, len(rows))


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
