"""Start the work that adds digests into their slots: Triton kernels, or else plain torch ops."""

import functools
import importlib.util
import os
import threading
from typing import Any, NamedTuple

import torch

from ...interruptions import pass_on_interruption
from ...messages import warn
from ...torch_compat.streams import own_range
from . import tiling
from .device import digest_on_device
from .slots import Page, Stream, working_on


class Job(NamedTuple):
    tensor: torch.Tensor
    offset: int
    slot: int


# Neither Triton's first compilation nor its interpreter is safe on two threads at once.
_lock = threading.RLock()
_failed: set[torch.device] = set()


def launch(page: Page, stream: Stream, jobs: list[Job]) -> None:
    page.admit(stream)
    with working_on(stream), own_range():
        if not _launch_triton(page, jobs):
            for job in jobs:
                # This overwrites whatever a launch that failed half-way has added.
                page.slots[job.slot].copy_(digest_on_device(job.tensor, job.offset))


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


def _launch_triton(page: Page, jobs: list[Job]) -> bool:
    with _lock:
        try:
            if not uses_triton(page.device):
                return False
            _run_kernels(_kernels(), page.slots, jobs)
        except Exception as error:
            pass_on_interruption(error)
            _failed.add(page.device)
            reason = f"{type(error).__name__}: {str(error).strip().rpartition(os.linesep)[2]}"
            warn(f"Triton failed on {page.device} ({reason}); slower torch ops take the digests")
            return False
    return True


def _run_kernels(kernels: Any, slots: torch.Tensor, jobs: list[Job]) -> None:
    rows: list[tuple[int, ...]] = []
    copies: list[torch.Tensor] = []  # alive until they are launched
    tiles = 0
    for tensor, offset, slot in jobs:
        if not tensor.is_contiguous():
            lattice = tiling.lattice(tensor, offset)
            if len(lattice.sizes) <= tiling.MAX_RANK:
                _run_strided(kernels, slots, slot, lattice)
                continue
            tensor = tensor.contiguous()
            copies.append(tensor)
        span = tiling.span(tensor, offset)
        rows.append((tiles, slot, *span))
        tiles += span.tiles()
    if len(rows) == 1:
        kernels.tracetui_digest[(tiles,)](slots, *rows[0][1:])
    elif rows:
        # From pageable memory, the upload would wait for the stream.
        table = torch.tensor(rows, dtype=torch.int64, device="cpu", pin_memory=slots.is_cuda)
        table = table.to(slots.device, non_blocking=True)
        kernels.tracetui_digest_many[(tiles,)](slots, table, len(rows))


def _run_strided(kernels: Any, slots: torch.Tensor, slot: int, lattice: tiling.Lattice) -> None:
    kernels.tracetui_digest_strided[(lattice.tiles(),)](
        slots,
        slot,
        lattice.address,
        lattice.units,
        lattice.first,
        *lattice.dimensions(),
        UNIT=lattice.unit,
        RANK=len(lattice.sizes),
    )
