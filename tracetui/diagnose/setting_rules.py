"""What a difference in each key of the fingerprint means. The first rule that fits answers."""

from dataclasses import dataclass
from enum import Enum

from tracetui.trace.metadata import Guarantee

from .result import Relevance

_CHANGES, _MAY, _HARMLESS = Relevance.CHANGES_BITS, Relevance.MAY_CHANGE_BITS, Relevance.HARMLESS


class Device(Enum):
    ANY = "any"
    CPU = "cpu"  # a run on a GPU feels it only in what it computes on the CPU
    GPU = "gpu"  # a run on the CPU does not feel it


@dataclass(frozen=True)
class Rule:
    keys: str  # globs, between spaces
    relevance: Relevance
    why: str
    device: Device = Device.ANY
    shapes_state: bool = False  # it can change what a checkpoint loads to
    allowed_by: Guarantee | None = None


# One run importing these and the other not is itself a difference.
KERNEL_PACKAGES = frozenset(
    f"package.{name}"
    for name in (
        *("flash_attn", "flash_attn_interface", "transformer_engine", "xformers", "apex"),
        *("liger_kernel", "bitsandbytes", "deepspeed", "torchao"),
    )
)

RULES = (
    Rule(
        "env.*_DIR env.*_HOME env.*_FILE env.*DEBUG* env.*_LOG env.*_LOGS* env.*TIMEOUT*"
        " env.*_IFNAME env.NCCL_IB_* env.*_TRACE* env.*_SHOW_* env.*VERBOSE* env.*_ASYNC_ERROR_*",
        _HARMLESS,
        "It sets paths, logging or networking, and no arithmetic.",
    ),
    Rule("torch.num_threads", _CHANGES, "CPU sums are split by the number of threads.", Device.CPU),
    Rule(
        "cpu.instruction_set cpu.architecture env.MKL_CBWR env.MKL_ENABLE_INSTRUCTIONS"
        " env.*_MAX_CPU_ISA",
        _CHANGES,
        "CPU kernels add in an order that follows the width of their vectors.",
        Device.CPU,
    ),
    Rule("version.torch", _CHANGES, "Kernels change between releases.", shapes_state=True),
    Rule("torch.default_dtype", _CHANGES, "It sets the precision.", shapes_state=True),
    Rule("autocast.* torch.float32_matmul_precision", _CHANGES, "It sets the precision."),
    Rule(
        "mkldnn.*precision torch.flush_denormal env.*_DEFAULT_FPMATH_MODE",
        _CHANGES,
        "It sets the precision on the CPU.",
        Device.CPU,
    ),
    Rule(
        "cuda.matmul.* cudnn.*precision cudnn.allow_tf32 env.*TF32*",
        _CHANGES,
        "It sets the precision on the GPU.",
        Device.GPU,
    ),
    Rule("torch.deterministic_algorithms", _CHANGES, "Deterministic kernels add in another order."),
    Rule("mkldnn.enabled", _CHANGES, "It picks the CPU's kernels.", Device.CPU),
    Rule("attention.flash attention.math", _CHANGES, "It picks the kernel for attention."),
    Rule(
        "attention.efficient attention.cudnn cudnn.* cuda.*_library",
        _CHANGES,
        "It picks the GPU's kernels.",
        Device.GPU,
    ),
    Rule(
        "gpu.model gpu.capability gpu.sm_count",
        _CHANGES,
        "Kernels, and how they split their sums, follow the GPU.",
    ),
    Rule(
        "version.cuda version.hip version.cudnn",
        _CHANGES,
        "Kernels change between releases.",
        Device.GPU,
    ),
    Rule("layout.world_size", _CHANGES, "Gradients are summed over other ranks."),
    Rule(
        "layout.backend env.NCCL_ALGO env.NCCL_NVLS_ENABLE",
        _MAY,
        "It sets the order in which collectives add.",
    ),
    Rule("optimizer.*", _MAY, "The optimizer was built with other settings."),
    Rule("model.*", _MAY, "The models are built differently.", shapes_state=True),
    Rule(
        "loader.generator loader#*.generator seed.*",
        _MAY,
        "It matters if training draws from this generator.",
        allowed_by=Guarantee.RESUME,
    ),
    Rule("loader.* loader#*", _MAY, "It can change which samples make up a batch."),
    Rule("code.* git.*", _MAY, "The runs may not have run the same code.", shapes_state=True),
    Rule("inductor.* env.TORCHINDUCTOR_*", _MAY, "It changes the code that Inductor writes."),
    Rule("changed.*", _MAY, "The script changed this setting in mid-run."),
    Rule(
        "version.driver version.nccl gpu.memory torch.deterministic_warn_only"
        " env.CUBLAS* env.CUDNN_* env.NVTE_*",
        _MAY,
        "It can change which GPU kernels run.",
        Device.GPU,
    ),
    Rule("attention.* mkldnn.*", _MAY, "It can change which kernels run."),
    Rule("version.* package.*", _MAY, "It matters if training uses it.", shapes_state=True),
    Rule("cpu.model", _MAY, "Math libraries pick their kernels by the CPU."),
    Rule(
        "env.PYTHONHASHSEED",
        _MAY,
        "It matters if the script walks a set of strings.",
        shapes_state=True,
    ),
    Rule("env.*_NUM_THREADS", _MAY, "Libraries split their sums by the number of threads."),
    Rule("torch.fill_uninitialized_memory", _MAY, "It matters if unwritten memory is read."),
    Rule("command command.*", _MAY, "The arguments may set something else.", shapes_state=True),
    Rule(
        "layout.host gpu.uuid env.CUDA_VISIBLE_DEVICES",
        _HARMLESS,
        "Sound machines of one kind compute the same bits.",
    ),
    Rule(
        "cpu.cores torch.num_interop_threads",
        _HARMLESS,
        "Sums follow torch.num_threads, which is compared apart.",
    ),
    Rule(
        "deterministic_mode overruled.* late.*",
        _HARMLESS,
        "The settings that it led to are compared apart.",
    ),
    Rule("layout.*", _MAY, "It can change the order in which collectives add."),
    Rule("env.*", _MAY, "A library that training uses may read it."),
    Rule("*", _MAY, "Its effect is not known."),
)
