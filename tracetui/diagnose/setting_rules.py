"""What a difference in each key of the fingerprint means. The first rule that fits answers."""

from typing import Literal, NamedTuple

from tracetui.trace.metadata import Guarantee

from .result import Relevance

_CHANGES, _MAY, _HARMLESS = Relevance.CHANGES_BITS, Relevance.MAY_CHANGE_BITS, Relevance.HARMLESS


class SettingRule(NamedTuple):
    keys: str  # globs, between spaces
    relevance: Relevance
    why: str
    # A "gpu" setting cannot affect a run on the CPU. A "cpu" one affects a run on a GPU in part.
    device: Literal["cpu", "gpu"] | None = None
    affects_loading: bool = False  # it can change what a checkpoint loads to
    allowed_by: Guarantee | None = None


# One run importing these and the other not is itself a difference.
KERNEL_PACKAGES = frozenset(
    f"package.{name}"
    for name in (
        *("flash_attn", "flash_attn_interface", "transformer_engine", "xformers", "apex"),
        *("liger_kernel", "bitsandbytes", "deepspeed", "torchao"),
    )
)

_RELEASES = "Kernels change between releases."
RULES = (
    SettingRule(
        "env.*_DIR env.*_HOME env.*_FILE env.*DEBUG* env.*_LOG env.*_LOGS* env.*TIMEOUT*"
        " env.*_IFNAME env.NCCL_IB_* env.*_TRACE* env.*_SHOW_* env.*VERBOSE* env.*_ASYNC_ERROR_*",
        _HARMLESS,
        "It sets paths, logging or networking, and no arithmetic.",
    ),
    SettingRule(
        "torch.num_threads", _CHANGES, "CPU sums are split by the number of threads.", "cpu"
    ),
    SettingRule(
        "cpu.instruction_set cpu.architecture env.MKL_CBWR env.MKL_ENABLE_INSTRUCTIONS"
        " env.*_MAX_CPU_ISA",
        _CHANGES,
        "CPU kernels add in an order that follows the width of their vectors.",
        "cpu",
    ),
    SettingRule("version.torch", _CHANGES, _RELEASES, affects_loading=True),
    SettingRule("torch.default_dtype", _CHANGES, "It sets the precision.", affects_loading=True),
    SettingRule("autocast.* torch.float32_matmul_precision", _CHANGES, "It sets the precision."),
    SettingRule(
        "mkldnn.*precision torch.flush_denormal env.*_DEFAULT_FPMATH_MODE",
        _CHANGES,
        "It sets the precision on the CPU.",
        "cpu",
    ),
    SettingRule(
        "cuda.matmul.* cudnn.*precision cudnn.allow_tf32 env.*TF32*",
        _CHANGES,
        "It sets the precision on the GPU.",
        "gpu",
    ),
    SettingRule(
        "torch.deterministic_algorithms", _CHANGES, "Deterministic kernels add in another order."
    ),
    SettingRule("mkldnn.enabled", _CHANGES, "It picks the CPU's kernels.", "cpu"),
    SettingRule("attention.flash attention.math", _CHANGES, "It picks the kernel for attention."),
    SettingRule(
        "attention.efficient attention.cudnn cudnn.* cuda.*_library",
        _CHANGES,
        "It picks the GPU's kernels.",
        "gpu",
    ),
    SettingRule(
        "gpu.model gpu.capability gpu.sm_count",
        _CHANGES,
        "Kernels, and how they split their sums, follow the GPU.",
    ),
    SettingRule("version.cuda version.hip version.cudnn", _CHANGES, _RELEASES, "gpu"),
    SettingRule("layout.world_size", _CHANGES, "Gradients are summed over other ranks."),
    SettingRule(
        "layout.backend env.NCCL_ALGO env.NCCL_NVLS_ENABLE",
        _MAY,
        "It sets the order in which collectives add.",
    ),
    SettingRule("optimizer.*", _MAY, "The optimizer was built with other settings."),
    SettingRule("model.*", _MAY, "The models are built differently.", affects_loading=True),
    SettingRule(
        "loader.generator loader#*.generator seed.*",
        _MAY,
        "It matters if training draws from this generator.",
        allowed_by=Guarantee.RESUME,
    ),
    SettingRule("loader.* loader#*", _MAY, "It can change which samples make up a batch."),
    SettingRule(
        "code.* git.*", _MAY, "The runs may not have run the same code.", affects_loading=True
    ),
    SettingRule(
        "inductor.* env.TORCHINDUCTOR_*", _MAY, "It changes the code that Inductor writes."
    ),
    SettingRule("changed.*", _MAY, "The script changed this setting in mid-run."),
    SettingRule(
        "version.driver version.nccl gpu.memory torch.deterministic_warn_only"
        " env.CUBLAS* env.CUDNN_* env.NVTE_*",
        _MAY,
        "It can change which GPU kernels run.",
        "gpu",
    ),
    SettingRule("attention.* mkldnn.*", _MAY, "It can change which kernels run."),
    SettingRule(
        "version.* package.*", _MAY, "It matters if training uses it.", affects_loading=True
    ),
    SettingRule("cpu.model", _MAY, "Math libraries pick their kernels by the CPU."),
    SettingRule(
        "env.PYTHONHASHSEED",
        _MAY,
        "It matters if the script walks a set of strings.",
        affects_loading=True,
    ),
    SettingRule("env.*_NUM_THREADS", _MAY, "Libraries split their sums by the number of threads."),
    SettingRule("torch.fill_uninitialized_memory", _MAY, "It matters if unwritten memory is read."),
    SettingRule(
        "command command.*", _MAY, "The arguments may set something else.", affects_loading=True
    ),
    SettingRule(
        "layout.host gpu.uuid env.CUDA_VISIBLE_DEVICES",
        _HARMLESS,
        "Sound machines of one kind compute the same bits.",
    ),
    SettingRule(
        "cpu.cores torch.num_interop_threads",
        _HARMLESS,
        "Sums follow torch.num_threads, which is compared apart.",
    ),
    SettingRule(
        "deterministic_mode overruled.* late.*",
        _HARMLESS,
        "The settings that it led to are compared apart.",
    ),
    SettingRule("layout.*", _MAY, "It can change the order in which collectives add."),
    SettingRule("env.*", _MAY, "A library that training uses may read it."),
    SettingRule("*", _MAY, "Its effect is not known."),
)
