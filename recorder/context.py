"""Evidence for the cause of a divergence: generators, settings, and the run's fingerprint."""

import os
import platform
import random
import re
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tracetui.store.metadata import Fingerprint, Setting
from tracetui.store.records import Role

from .digest.host import digest_memory
from .entries import Reading
from .reading import hashed, read_value

_backends: Any = torch.backends

# Cheap enough to read at every step, as scripts change them in mid-run.
SETTINGS: dict[str, Callable[[], Any]] = {
    "torch.num_threads": torch.get_num_threads,
    "torch.deterministic_algorithms": torch.are_deterministic_algorithms_enabled,
    "torch.deterministic_warn_only": torch.is_deterministic_algorithms_warn_only_enabled,
    "torch.default_dtype": torch.get_default_dtype,
    "torch.float32_matmul_precision": torch.get_float32_matmul_precision,
    "cuda.matmul.fp32_precision": lambda: _backends.cuda.matmul.fp32_precision,
    "cudnn.conv.fp32_precision": lambda: _backends.cudnn.conv.fp32_precision,
    "cudnn.enabled": lambda: _backends.cudnn.enabled,
    "cudnn.deterministic": lambda: _backends.cudnn.deterministic,
    "cudnn.benchmark": lambda: _backends.cudnn.benchmark,
    "mkldnn.enabled": lambda: _backends.mkldnn.enabled,
    "attention.flash": _backends.cuda.flash_sdp_enabled,
    "attention.efficient": _backends.cuda.mem_efficient_sdp_enabled,
    "attention.math": _backends.cuda.math_sdp_enabled,
    "attention.cudnn": lambda: _backends.cuda.cudnn_sdp_enabled(),
}
_PLATFORM: dict[str, Callable[[], Any]] = {
    "version.python": platform.python_version,
    "version.torch": lambda: torch.__version__,
    "version.numpy": lambda: np.__version__,
    "version.cuda": lambda: torch.version.cuda,
    "cpu.architecture": platform.machine,
    "cpu.instruction_set": _backends.cpu.get_cpu_capability,
    # Asking any earlier would start CUDA in a run that does not use it.
    "gpu.model": lambda: torch.cuda.get_device_name() if _cuda_is_up() else None,
}
_ALLOWED_VARIABLES = re.compile(
    r"PYTHONHASHSEED|(OMP|MKL)_NUM_THREADS|MKL_CBWR|ATEN_CPU_CAPABILITY|CUBLAS_WORKSPACE_CONFIG"
    r"|NCCL_(ALGO|PROTO|NVLS_ENABLE)|NVIDIA_TF32_OVERRIDE|TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"
    r"|NVTE_ALLOW_NONDETERMINISTIC_ALGO|CUDA_DEVICE_MAX_CONNECTIONS"
)


def _cuda_is_up() -> bool:
    return bool(torch.cuda.is_initialized())  # type: ignore[no-untyped-call]


def is_capturing_graph() -> bool:
    return _cuda_is_up() and torch.cuda.is_current_stream_capturing()


def _setting(getter: Callable[[], Any]) -> Setting:
    # Some getters raise once their newer twin was used, and some releases lack them.
    try:
        value = getter()
    except Exception:
        return None
    return value if value is None or type(value) in (bool, int, float) else str(value)


def fingerprint() -> Fingerprint:
    found = {key: _setting(getter) for key, getter in {**SETTINGS, **_PLATFORM}.items()}
    for name, value in sorted(os.environ.items()):
        if _ALLOWED_VARIABLES.fullmatch(name):
            found[f"env.{name}"] = value
    return found


def settings() -> list[Reading]:
    return [read_value(key, _setting(getter)) for key, getter in SETTINGS.items()]


def generator_state(name: str, generators: list[torch.Generator]) -> Reading:
    total = 0
    for generator in generators:
        state = generator.get_state()
        total = (total * 3 + digest_memory(state.data_ptr(), 1, (state.numel(),), ())) % 2**64
    return Reading(name, Role.VALUE, "hash", digest=total)


def default_generators() -> list[torch.Generator]:
    if _cuda_is_up() and not is_capturing_graph():
        return [torch.default_generator, torch.cuda.default_generators[torch.cuda.current_device()]]
    return [torch.default_generator]


def rng_states() -> list[Reading]:
    python_state = np.array(random.getstate()[1], dtype=np.uint32)
    states = [
        generator_state("torch", default_generators()),
        hashed("python", python_state.tobytes()),
    ]
    if "numpy.random" in sys.modules:
        state: Any = np.random.get_state(legacy=False)["state"]
        spelled = b"".join(np.asarray(part).tobytes() for part in state.values())
        states.append(hashed("numpy", spelled))
    return states
