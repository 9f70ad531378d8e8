"""How this process was started: its command line, variables, seeds and deterministic mode.

`import recorder` loads this, so it does not import torch.
"""

import contextlib
import json
import os
import re
import sys
from dataclasses import dataclass, field
from typing import Any

from tracetui.job.secrets import mask_command, mask_setting
from tracetui.trace.metadata import Fingerprint, Guarantee

COMMAND_VARIABLE = "TRACETUI_COMMAND"

_ALLOWED_VARIABLES = re.compile(
    r"(CUBLAS|CUBLASLT|CUDNN|NCCL|NVTE|TRITON|OMP|MKL|KMP|ONEDNN|DNNL|GLOO|PYTORCH|MIOPEN|ROCBLAS"
    r"|HIPBLASLT|FLASH_ATTENTION)_\w+|TORCH(?!ELASTIC_)\w+"
    r"|PYTHONHASHSEED|ATEN_CPU_CAPABILITY|OPENBLAS_(NUM_THREADS|CORETYPE)|NVIDIA_TF32_OVERRIDE"
    r"|CUDA_(DEVICE_MAX_CONNECTIONS|LAUNCH_BLOCKING|VISIBLE_DEVICES)|PL_GLOBAL_SEED"
)


@dataclass
class DeterminismState:
    """What `recorder.deterministic()` or `--deterministic` has set in this process."""

    guarantee: Guarantee | None = None
    seeded_python: bool = False  # which its state does not show
    late: dict[str, str] = field(default_factory=dict)  # by variable, what had already happened
    unreached: set[str] = field(default_factory=set)  # the keys that it has said it cannot set


mode = DeterminismState()


def describe_mode() -> Fingerprint:
    return {
        "deterministic_mode": mode.guarantee and mode.guarantee.value,
        "seed.python": "seeded" if mode.seeded_python else None,
        **{f"late.env.{name}": reason for name, reason in mode.late.items()},
    }


def command() -> Fingerprint:
    own = mask_command(sys.orig_argv)
    with contextlib.suppress(KeyError, ValueError):
        given = json.loads(os.environ[COMMAND_VARIABLE])
        if given and isinstance(given, list) and all(isinstance(each, str) for each in given):
            outer = mask_command(given)
            # A launcher or a shell script may hide the arguments that reach the trainer.
            is_own = given[1:] == sys.orig_argv[1:]
            return {"command": outer} if is_own else {"command": outer, "command.process": own}
    return {"command": own}


def environment() -> Fingerprint:
    variables = os.environ.copy()
    variables.pop("PYTHONHASHSEED", None)
    if (seed := _hash_seed()) is not None:
        variables["PYTHONHASHSEED"] = seed
    return {
        f"env.{name}": mask_setting(name, value)
        for name, value in sorted(variables.items())
        if _ALLOWED_VARIABLES.fullmatch(name)
    }


def _hash_seed() -> str | None:
    """The PYTHONHASHSEED that Python started with. Many scripts set it later, to no effect."""
    if not sys.flags.hash_randomization:
        return "0"
    seed = None if sys.flags.ignore_environment else os.environ.get("PYTHONHASHSEED")
    if seed is not None:
        with contextlib.suppress(OSError), open("/proc/self/environ", "rb") as file:
            block = file.read()
            if b"PATH=" in block:  # setproctitle overwrites the block
                found = re.search(rb"(?:^|\0)PYTHONHASHSEED=([^\0]+)", block)
                seed = os.fsdecode(found[1]) if found else None
    return None if seed == "0" else seed


def numpy_is_seeded() -> bool | None:
    # `np.random.seed` drops the sequence that was drawn from the system.
    random: Any = sys.modules.get("numpy.random")
    try:
        return random is not None and random.get_bit_generator().seed_seq is None
    except AttributeError:  # before NumPy 1.25
        return None
