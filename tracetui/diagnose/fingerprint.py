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

from .result import Circumstance, Relevance, SettingDifference

_CHANGES, _MAY, _HARMLESS = Relevance.CHANGES_BITS, Relevance.MAY_CHANGE_BITS, Relevance.HARMLESS


class SettingRule(NamedTuple):
    keys: str  # globs, between spaces
    relevance: Relevance
    effect: str  # a code, with its sentence in tracetui/report/settings.py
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

RULES = (
    SettingRule(
        "env.*_DIR env.*_HOME env.*_FILE env.*DEBUG* env.*_LOG env.*_LOGS* env.*TIMEOUT*"
        " env.*_IFNAME env.NCCL_IB_* env.*_TRACE* env.*_SHOW_* env.*VERBOSE* env.*_ASYNC_ERROR_*",
        _HARMLESS,
        "no-arithmetic",
    ),
    SettingRule("torch.num_threads", _CHANGES, "threads", "cpu"),
    SettingRule(
        "cpu.instruction_set cpu.architecture env.MKL_CBWR env.MKL_ENABLE_INSTRUCTIONS"
        " env.*_MAX_CPU_ISA",
        _CHANGES,
        "vector-width",
        "cpu",
    ),
    SettingRule("version.torch", _CHANGES, "release", affects_loading=True),
    SettingRule("torch.default_dtype", _CHANGES, "precision", affects_loading=True),
    SettingRule("autocast.* torch.float32_matmul_precision", _CHANGES, "precision"),
    SettingRule(
        "mkldnn.*precision torch.flush_denormal env.*_DEFAULT_FPMATH_MODE",
        _CHANGES,
        "cpu-precision",
        "cpu",
    ),
    SettingRule(
        "cuda.matmul.* cudnn.*precision cudnn.allow_tf32 env.*TF32*",
        _CHANGES,
        "gpu-precision",
        "gpu",
    ),
    SettingRule("torch.deterministic_algorithms", _CHANGES, "deterministic-kernels"),
    SettingRule("mkldnn.enabled", _CHANGES, "cpu-kernels", "cpu"),
    SettingRule("attention.flash attention.math", _CHANGES, "attention-kernel"),
    SettingRule(
        "attention.efficient attention.cudnn cudnn.* cuda.*_library", _CHANGES, "gpu-kernels", "gpu"
    ),
    SettingRule("gpu.model gpu.capability gpu.sm_count", _CHANGES, "gpu-model"),
    SettingRule("version.cuda version.hip version.cudnn", _CHANGES, "release", "gpu"),
    SettingRule("layout.world_size", _CHANGES, "world-size"),
    SettingRule("layout.backend env.NCCL_ALGO env.NCCL_NVLS_ENABLE", _MAY, "collective-order"),
    SettingRule("optimizer.*", _MAY, "optimizer"),
    SettingRule("model.*", _MAY, "model", affects_loading=True),
    SettingRule(
        "loader.generator loader#*.generator seed.*", _MAY, "generator", allowed_by=Guarantee.RESUME
    ),
    SettingRule("loader.* loader#*", _MAY, "batches"),
    SettingRule("code.* git.*", _MAY, "code", affects_loading=True),
    SettingRule("inductor.* env.TORCHINDUCTOR_*", _MAY, "inductor"),
    SettingRule("changed.*", _MAY, "mid-run"),
    SettingRule(
        "version.driver version.nccl gpu.memory torch.deterministic_warn_only"
        " env.CUBLAS* env.CUDNN_* env.NVTE_* env.FLASH_ATTENTION_*",
        _MAY,
        "maybe-gpu-kernels",
        "gpu",
    ),
    SettingRule("attention.* mkldnn.*", _MAY, "maybe-kernels"),
    SettingRule("version.* package.*", _MAY, "package", affects_loading=True),
    SettingRule("cpu.model", _MAY, "cpu-model"),
    SettingRule("env.PYTHONHASHSEED", _MAY, "hash-seed", affects_loading=True),
    SettingRule("env.*_NUM_THREADS", _MAY, "library-threads"),
    SettingRule("torch.fill_uninitialized_memory", _MAY, "unwritten-memory"),
    SettingRule("command command.*", _MAY, "arguments", affects_loading=True),
    SettingRule("layout.host gpu.uuid env.CUDA_VISIBLE_DEVICES", _HARMLESS, "machine"),
    SettingRule("cpu.cores torch.num_interop_threads", _HARMLESS, "cores"),
    SettingRule("deterministic_mode overruled.* late.*", _HARMLESS, "mode"),
    SettingRule("source.*", _HARMLESS, "sources"),
    SettingRule("folds", _HARMLESS, "folds"),
    SettingRule("layout.*", _MAY, "layout"),
    SettingRule("env.*", _MAY, "variable"),
    SettingRule("*", _MAY, "unknown"),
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
            relevance, circumstance = _relevance(key, rule, ours, theirs, guarantee)
            values = ours.get(key), theirs.get(key)
            difference = SettingDifference(key, *values, relevance, rule.effect, circumstance)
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
) -> tuple[Relevance, Circumstance | None]:
    a, b = ours.get(key), theirs.get(key)
    on_gpu = uses_gpu(ours), uses_gpu(theirs)
    if rule.relevance is Relevance.HARMLESS:
        return rule.relevance, None
    if guarantee is Guarantee.RESHARD and not rule.affects_loading:
        return Relevance.HARMLESS, Circumstance.ONLY_START_PROMISED
    if guarantee is rule.allowed_by:
        return Relevance.HARMLESS, Circumstance.REPLACED_BY_CHECKPOINT
    if rule.device == "gpu" and not any(on_gpu):
        return Relevance.HARMLESS, Circumstance.NO_GPU
    if key.startswith("command") and _inputs(a, guarantee) == _inputs(b, guarantee):
        return Relevance.HARMLESS, Circumstance.ONLY_NAMES_DIFFER
    if key == "seed.torch" and not (is_chosen_seed(a) or is_chosen_seed(b)):
        return rule.relevance, Circumstance.UNSEEDED
    if rule.relevance is Relevance.CHANGES_BITS:
        if rule.device == "cpu" and all(on_gpu):
            return Relevance.MAY_CHANGE_BITS, Circumstance.ON_GPU
        if not key.startswith("env.") and (key not in ours or key not in theirs):
            return Relevance.MAY_CHANGE_BITS, Circumstance.IN_ONE_TRACE
        if guarantee is Guarantee.RESHARD:
            return Relevance.MAY_CHANGE_BITS, Circumstance.AFFECTS_LOADING
    return rule.relevance, None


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
