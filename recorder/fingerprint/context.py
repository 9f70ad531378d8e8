"""Evidence for the cause of a divergence: generators, settings, and the run's fingerprint."""

import array
import random
import sys
from typing import Any

import numpy as np
import torch

from tracetui.trace.metadata import Fingerprint
from tracetui.trace.vocabulary import SlotName, ValueType

from ..buffer.records import OpenSlot, value_slot
from ..interruptions import ignoring_failure
from ..tensors.digest.host import digest_memory
from ..tensors.slots import hashed, read_value
from ..torch_compat import inductor as private
from . import process
from .machine import Getters, cuda_is_up, gpus_in_use, is_capturing_graph, machine, read_all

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


def autocast() -> Fingerprint:
    """The autocast dtypes at this moment, so ask inside a forward pass."""
    return {
        f"autocast.{device}": (
            str(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else "off"
        )
        for device in ("cpu", "cuda")
    }


def inductor() -> Fingerprint:
    return read_all({f"inductor.{name}": get for name, get in private.option_getters().items()})


def fingerprint() -> Fingerprint:
    """What can be read as a run starts. The fingerprint probe adds the rest."""
    found = read_all({**SETTINGS, **_AT_THE_START})
    for read in machine, process.environment, _seeds, process.describe_mode:
        with ignoring_failure():
            found |= read()
    return found


def _seeds() -> Fingerprint:
    numpy = {True: "seeded", False: "unseeded", None: None}[process.numpy_is_seeded()]
    return {"seed.torch": torch.initial_seed(), "seed.numpy": numpy}


def settings() -> list[OpenSlot]:
    return [read_value(key, value) for key, value in read_all(SETTINGS).items()]


def generator_state(name: str, generators: list[torch.Generator]) -> OpenSlot:
    total = 0
    for generator in generators:
        state = generator.get_state()
        total = (total * 3 + digest_memory(state.data_ptr(), 1, (state.numel(),), ())) % 2**64
    return value_slot(name, ValueType.HASH, digest=total)


def default_generators(*, look: bool = False) -> list[torch.Generator]:
    """The default generators of the CPU and the GPUs in use. `look` finds new GPUs, slowly."""
    if (gpus := gpus_in_use(look=look)) and not is_capturing_graph():
        return [torch.default_generator, *(torch.cuda.default_generators[at] for at in gpus)]
    return [torch.default_generator]


def rng_states() -> list[OpenSlot]:
    python_state = array.array("I", random.getstate()[1])
    states = [
        generator_state(SlotName.TORCH_RNG, default_generators(look=True)),
        hashed(SlotName.PYTHON_RNG, python_state.tobytes()),
    ]
    if "numpy.random" in sys.modules:
        state: Any = np.random.get_state(legacy=False)["state"]
        state_bytes = b"".join(np.asarray(part).tobytes() for part in state.values())
        states.append(hashed(SlotName.NUMPY_RNG, state_bytes))
    return states
