"""PyTorch's switches for determinism, precision and the choice of kernels."""

import sys
from typing import Any

import torch

from tracetui.trace.metadata import Fingerprint

from ..torch_compat import inductor as private
from .machine import Getters, cuda_is_up, read_all

_backends: Any = torch.backends
_cuda: Any = torch.backends.cuda
_utils: Any = torch.utils

# Cheap enough to read at every step, as scripts change them in mid-run.
SETTINGS: Getters = {
    "torch.num_threads": torch.get_num_threads,
    "torch.deterministic_algorithms": torch.are_deterministic_algorithms_enabled,
    "torch.deterministic_warn_only": torch.is_deterministic_algorithms_warn_only_enabled,
    "torch.default_dtype": torch.get_default_dtype,
    "torch.float32_matmul_precision": torch.get_float32_matmul_precision,
    "cuda.matmul.fp32_precision": lambda: _cuda.matmul.fp32_precision,
    "cudnn.conv.fp32_precision": lambda: _backends.cudnn.conv.fp32_precision,
    "cudnn.enabled": lambda: _backends.cudnn.enabled,
    "cudnn.deterministic": lambda: _backends.cudnn.deterministic,
    "cudnn.benchmark": lambda: _backends.cudnn.benchmark,
    "mkldnn.enabled": lambda: _backends.mkldnn.enabled,
    "attention.flash": _cuda.flash_sdp_enabled,
    "attention.efficient": _cuda.mem_efficient_sdp_enabled,
    "attention.math": _cuda.math_sdp_enabled,
    "attention.cudnn": lambda: _cuda.cudnn_sdp_enabled(),
}
_AT_THE_START: Getters = {
    "torch.fill_uninitialized_memory": lambda: _utils.deterministic.fill_uninitialized_memory,
    # There is no getter, but the switch acts on Python's floats too.
    "torch.flush_denormal": lambda: sys.float_info.min / 2 == 0,
    "cuda.matmul.fp16_reduction": lambda: _cuda.matmul.allow_fp16_reduced_precision_reduction,
    "cuda.matmul.bf16_reduction": lambda: _cuda.matmul.allow_bf16_reduced_precision_reduction,
    "cuda.matmul.fp16_accumulation": lambda: _cuda.matmul.allow_fp16_accumulation,
    "cuda.blas_library": lambda: _cuda.preferred_blas_library() if cuda_is_up() else None,
    "cuda.linalg_library": lambda: _cuda.preferred_linalg_library() if cuda_is_up() else None,
    "cudnn.allow_tf32": lambda: _backends.cudnn.allow_tf32,
    "cudnn.rnn.fp32_precision": lambda: _backends.cudnn.rnn.fp32_precision,
    "mkldnn.deterministic": lambda: _backends.mkldnn.deterministic,
    "mkldnn.matmul.fp32_precision": lambda: _backends.mkldnn.matmul.fp32_precision,
    "mkldnn.conv.fp32_precision": lambda: _backends.mkldnn.conv.fp32_precision,
    "mkldnn.rnn.fp32_precision": lambda: _backends.mkldnn.rnn.fp32_precision,
    "attention.math_reduction": lambda: _cuda.fp16_bf16_reduction_math_sdp_allowed(),
    "attention.fast_path": lambda: _backends.mha.get_fastpath_enabled(),
}


def flags() -> Fingerprint:
    return read_all({**SETTINGS, **_AT_THE_START})


def autocast() -> Fingerprint:
    """As it stands now, which matters inside a forward pass."""
    return {
        f"autocast.{device}": (
            str(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else "off"
        )
        for device in ("cpu", "cuda")
    }


def inductor() -> Fingerprint:
    return read_all({f"inductor.{name}": get for name, get in private.option_getters().items()})
