"""The hardware, the core libraries, and this process's place in the job."""

import os
import platform
import re
import socket
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from tracetui.trace.metadata import Fingerprint, Setting

from ..interruptions import pass_on_interruption

_torch: Any = torch

Getters = Mapping[str, Callable[[], Any]]  # any of which may raise

_gpus: set[int] = set()


def read_one(getter: Callable[[], Any]) -> Setting:
    # Some getters raise once the API that replaces them was used, and some releases lack them.
    try:
        value = getter()
        return value if value is None or type(value) in (bool, int, float) else str(value)
    except Exception as error:
        pass_on_interruption(error)
        return None


def read_all(getters: Getters) -> Fingerprint:
    return {key: read_one(getter) for key, getter in getters.items()}


def cuda_is_up() -> bool:
    return bool(_torch.cuda.is_initialized())


def gpus_in_use(*, look: bool = True) -> list[int]:
    """The GPUs on which the process has held memory. Without `look`, those known, if any are.

    Not the current one: a script may name `cuda:3` and leave GPU 0 current, and most calls that
    concern a GPU make a context on it.
    """
    if not cuda_is_up():
        return []
    if look or not _gpus:
        count = torch.cuda.device_count()
        try:
            _gpus.update(at for at in range(count) if count == 1 or torch.cuda.memory_reserved(at))
        except RuntimeError:  # an allocator of the script's own keeps no statistics
            _gpus.add(torch.cuda.current_device())
    return sorted(_gpus)


def is_capturing_graph() -> bool:
    return cuda_is_up() and torch.cuda.is_current_stream_capturing()


def group_is_up() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def is_distributed() -> bool:
    return group_is_up() and torch.distributed.get_world_size() > 1


def _find(path: str, pattern: str) -> str | None:
    # The start is enough, and the kernel would poll every core to list the rest.
    with open(path, errors="replace") as file:
        found = re.search(pattern, file.read(2048), re.MULTILINE)
    return found[1] if found else None


def _cores() -> int | None:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def _gpu() -> Any:
    gpus, current = gpus_in_use(look=False), torch.cuda.current_device()
    return torch.cuda.get_device_properties(current if current in gpus else gpus[0])


_HOST: Getters = {
    "version.python": platform.python_version,
    "version.torch": lambda: torch.__version__,
    "version.numpy": lambda: np.__version__,
    "version.cuda": lambda: torch.version.cuda,
    "version.hip": lambda: torch.version.hip,
    "version.libc": lambda: os.confstr("CS_GNU_LIBC_VERSION"),
    "cpu.architecture": platform.machine,
    "cpu.model": lambda: _find("/proc/cpuinfo", r"^(?:model name|CPU part|cpu)\s*: (.+)"),
    "cpu.instruction_set": _torch.backends.cpu.get_cpu_capability,
    "cpu.cores": _cores,
    "torch.num_interop_threads": torch.get_num_interop_threads,
    "layout.host": socket.gethostname,
    "layout.local_world_size": lambda: int(os.environ["LOCAL_WORLD_SIZE"]),
}
_GPU: Getters = {
    "gpu.model": lambda: _gpu().name,
    "gpu.capability": lambda: f"{_gpu().major}.{_gpu().minor}",
    "gpu.sm_count": lambda: _gpu().multi_processor_count,
    "gpu.memory": lambda: _gpu().total_memory,
    "gpu.uuid": lambda: _gpu().uuid,
    "version.driver": lambda: _find("/proc/driver/nvidia/version", r"\s(\d+\.\d+[\d.]*)\s"),
    "version.cudnn": lambda: _torch.backends.cudnn.version(),
    "version.nccl": lambda: ".".join(map(str, _torch.cuda.nccl.version())),
}
_GROUP: Getters = {
    "layout.world_size": lambda: torch.distributed.get_world_size(),
    "layout.rank": lambda: torch.distributed.get_rank(),
    "layout.backend": lambda: torch.distributed.get_backend(),
}


def machine() -> Fingerprint:
    # Asking about the GPU any earlier would start CUDA in a run that does not use it.
    gpu: Getters = _GPU if gpus_in_use() else {"gpu.model": lambda: None}
    return read_all({**_HOST, **gpu, **(_GROUP if group_is_up() else {})})
