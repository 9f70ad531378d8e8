"""The settings in which two runs differ, and what each can do to the bits."""

import re
import shlex
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

from tracetui.job.guarantees import is_chosen_seed, uses_gpu
from tracetui.store.reading.reader import RankTrace
from tracetui.trace import sources
from tracetui.trace.metadata import Fingerprint, Guarantee, Setting
from tracetui.trace.vocabulary import without_ordinal

from .result import Relevance, SettingDifference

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
        " env.CUBLAS* env.CUDNN_* env.NVTE_* env.FLASH_ATTENTION_*",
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
    SettingRule("source.*", _HARMLESS, "The sources of the data are compared apart."),
    SettingRule("folds", _HARMLESS, "The steps at which each training began are compared apart."),
    SettingRule("layout.*", _MAY, "It can change the order in which collectives add."),
    SettingRule("env.*", _MAY, "A library that training uses may read it."),
    SettingRule("*", _MAY, "Its effect is not known."),
)


_OUTPUT_FLAG = re.compile(
    r"(-o|-*(out|output|log|logging|save)([_.-]?(dir|path|file))?"
    r"|-*(run|job|exp|experiment|rdzv|master)[_.-](name|id|port|addr|endpoint))"
)
_RESUME_FLAG = re.compile(r"-*resume[\w-]*")


def setting_differences(
    a: RankTrace, b: RankTrace, guarantee: Guarantee
) -> tuple[SettingDifference, ...]:
    ours, theirs = a.fingerprint, _with_loaders_matched(b.fingerprint, a.fingerprint)
    keys = dict.fromkeys([*ours, *theirs]) if ours and theirs else {}
    found = []
    for key in keys:
        if not key.startswith(sources.PREFIX) and _differs(key, ours, theirs):
            rule = next(rule for rule in RULES if _fits(rule, key))
            relevance, why = _relevance(key, rule, ours, theirs, guarantee)
            difference = SettingDifference(key, ours.get(key), theirs.get(key), relevance, why)
            found.append((list(Relevance).index(relevance), RULES.index(rule), difference))
    return tuple(each for *_, each in sorted(found, key=lambda row: row[:2]))


def _with_loaders_matched(theirs: Fingerprint, ours: Fingerprint) -> Fingerprint:
    """Loaders are numbered as they are first used, and a resumed run may skip a sanity check."""
    mine, other = _loaders(ours), _loaders(theirs)
    pairings = [
        (-len(settings.items() & our_settings.items()), name != our_name, name, our_name)
        for name, settings in other.items()
        for our_name, our_settings in mine.items()
    ]
    names: dict[str, str] = {}
    for *_, name, our_name in sorted(pairings):
        if name not in names and our_name not in names.values():
            names[name] = our_name
    spare = [name for name in other if name not in names.values()]
    names |= zip([name for name in other if name not in names], spare, strict=False)
    parts = ((*key.partition("."), value) for key, value in theirs.items())
    return {f"{names.get(name, name)}{dot}{rest}": value for name, dot, rest, value in parts}


def _loaders(fingerprint: Fingerprint) -> dict[str, Fingerprint]:
    found: dict[str, Fingerprint] = {}
    for key, value in fingerprint.items():
        name, _, setting = key.partition(".")
        if without_ordinal(name) == "loader":
            found.setdefault(name, {})[setting] = value
    return found


def _fits(rule: SettingRule, key: str) -> bool:
    return any(fnmatchcase(key, glob) for glob in rule.keys.split())


def _differs(key: str, ours: Fingerprint, theirs: Fingerprint) -> bool:
    # What only one run imported has no version or hash to compare.
    is_import = key.startswith(("package.", "code.")) and key not in KERNEL_PACKAGES
    if is_import and (key not in ours or key not in theirs):
        return False
    a, b = ours.get(key), theirs.get(key)
    return a != b and (a == a or b == b)  # NaN


def _relevance(
    key: str, rule: SettingRule, ours: Fingerprint, theirs: Fingerprint, guarantee: Guarantee
) -> tuple[Relevance, str]:
    a, b = ours.get(key), theirs.get(key)
    on_gpu = uses_gpu(ours), uses_gpu(theirs)
    if rule.relevance is Relevance.HARMLESS:
        return rule.relevance, rule.why
    if guarantee is Guarantee.RESHARD and not rule.affects_loading:
        return Relevance.HARMLESS, "Only the starting state is promised."
    if guarantee is rule.allowed_by:
        return Relevance.HARMLESS, "The checkpoint is meant to replace it."
    if rule.device == "gpu" and not any(on_gpu):
        return Relevance.HARMLESS, "Neither run used a GPU."
    if key.startswith("command") and _inputs(a, guarantee) == _inputs(b, guarantee):
        return Relevance.HARMLESS, "The arguments that differ seem to name only files or the job."
    if key == "seed.torch" and not (is_chosen_seed(a) or is_chosen_seed(b)):
        return rule.relevance, f"Neither run seems to seed torch. {rule.why}"
    if rule.relevance is Relevance.CHANGES_BITS:
        if rule.device == "cpu" and all(on_gpu):
            return Relevance.MAY_CHANGE_BITS, f"{rule.why} These runs train on a GPU."
        if not key.startswith("env.") and (key not in ours or key not in theirs):
            return Relevance.MAY_CHANGE_BITS, f"Only one trace holds it. {rule.why}"
        if guarantee is Guarantee.RESHARD:
            return Relevance.MAY_CHANGE_BITS, "It can change how a checkpoint is loaded."
    return rule.relevance, rule.why


def _inputs(command: Setting, guarantee: Guarantee) -> list[str]:
    """A command's words, without those that only say where its files go."""
    try:
        words = shlex.split(str(command))
    except ValueError:
        return [str(command)]
    kept, is_value = [], False
    for word in words:
        name, equals, _ = word.partition("=")
        resumes = guarantee is Guarantee.RESUME and _RESUME_FLAG.fullmatch(name)
        if (equals or word.startswith("-")) and (resumes or _OUTPUT_FLAG.fullmatch(name)):
            is_value = not equals
            continue
        if not is_value or word.startswith("-"):
            kept.append(word)
        is_value = False
    return kept
