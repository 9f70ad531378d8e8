"""The changes that an experiment of `tracetui hunt` can make to a run, from outside its script."""

from enum import Enum
from typing import Final, NamedTuple

from .metadata import Setting

EXPERIMENT_VARIABLE: Final = "TRACETUI_EXPERIMENT"  # read by boot/_tracetui_hook.py
EXPERIMENT_KEY: Final = "experiment"  # in the fingerprint of a changed run: the changes, in words


class ChangeKind(str, Enum):
    SORT_LISTING = "sort-listing"  # the target is a line
    SEED_GENERATOR = "seed-generator"  # a line
    SEED_GLOBAL = "seed-global"  # "torch", "python" or "numpy"
    COPY_SETTING = "copy-setting"  # a fingerprint key, which B gets with A's value
    SET_VARIABLE = "set-variable"  # a name; with no value, it is unset
    RESTORE_GENERATOR = "restore-generator"  # a global one or a line: B gets A's state at a step
    FOLLOW_GENERATOR = "follow-generator"  # the same, at that step and at each later one
    DETERMINISTIC_OP = "deterministic-op"  # an ATen name
    DETERMINISTIC_ALGORITHMS = "deterministic-algorithms"
    DETERMINISTIC_MODE = "deterministic-mode"  # all that `--deterministic` sets


class Change(NamedTuple):
    kind: ChangeKind
    target: str = ""
    value: Setting = None


# Where in `torch` each setting that can be copied is set: by a call, or else by assignment.
SETTERS: Final = {
    "torch.num_threads": "set_num_threads()",
    "torch.deterministic_algorithms": "use_deterministic_algorithms()",
    "torch.float32_matmul_precision": "set_float32_matmul_precision()",
    "torch.flush_denormal": "set_flush_denormal()",
    "torch.fill_uninitialized_memory": "utils.deterministic.fill_uninitialized_memory",
    "cuda.matmul.fp32_precision": "backends.cuda.matmul.fp32_precision",
    "cuda.matmul.fp16_reduction": "backends.cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.bf16_reduction": "backends.cuda.matmul.allow_bf16_reduced_precision_reduction",
    "cuda.matmul.fp16_accumulation": "backends.cuda.matmul.allow_fp16_accumulation",
    "cudnn.conv.fp32_precision": "backends.cudnn.conv.fp32_precision",
    "cudnn.rnn.fp32_precision": "backends.cudnn.rnn.fp32_precision",
    "cudnn.allow_tf32": "backends.cudnn.allow_tf32",
    "cudnn.enabled": "backends.cudnn.enabled",
    "cudnn.deterministic": "backends.cudnn.deterministic",
    "cudnn.benchmark": "backends.cudnn.benchmark",
    "mkldnn.enabled": "backends.mkldnn.enabled",
    "mkldnn.deterministic": "backends.mkldnn.deterministic",
    "mkldnn.matmul.fp32_precision": "backends.mkldnn.matmul.fp32_precision",
    "mkldnn.conv.fp32_precision": "backends.mkldnn.conv.fp32_precision",
    "mkldnn.rnn.fp32_precision": "backends.mkldnn.rnn.fp32_precision",
    "attention.flash": "backends.cuda.enable_flash_sdp()",
    "attention.efficient": "backends.cuda.enable_mem_efficient_sdp()",
    "attention.math": "backends.cuda.enable_math_sdp()",
    "attention.cudnn": "backends.cuda.enable_cudnn_sdp()",
    "attention.math_reduction": "backends.cuda.allow_fp16_bf16_reduction_math_sdp()",
    "attention.fast_path": "backends.mha.set_fastpath_enabled()",
}
