"""What each guarantee promises and needs, as rows that a fingerprint can be checked against."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Enum

from tracetui.trace.metadata import Fingerprint, Guarantee, Setting

from .nccl import pins_algorithm

_TRAINING = frozenset({Guarantee.RERUN, Guarantee.RESUME, Guarantee.CLUSTER})
_RESUME = frozenset({Guarantee.RESUME})
_CLUSTER = frozenset({Guarantee.CLUSTER})
_NONE: frozenset[Guarantee] = frozenset()
# torch draws 64 bits for a generator that nobody seeds; people choose smaller numbers.
_LARGEST_CHOSEN_SEED = 2**48


def is_chosen_seed(seed: Setting) -> bool:
    return isinstance(seed, int) and seed <= _LARGEST_CHOSEN_SEED


@dataclass(frozen=True)
class Condition:
    """A question about a run that its fingerprint answers."""

    text: str  # completes "applies ..."
    holds: Callable[[Fingerprint], bool]


def _count(run: Fingerprint, key: str) -> int:
    value = run.get(key)
    return value if isinstance(value, int) else 0


def uses_gpu(run: Fingerprint) -> bool:
    return run.get("gpu.model") is not None


def _needs_cublas_workspace(run: Fingerprint) -> bool:
    release = re.match(r"(\d{1,4})\.(\d{1,4})", str(run.get("version.torch")))
    return uses_gpu(run) and release is not None and tuple(map(int, release.groups())) < (2, 10)


def _uses_nccl(run: Fingerprint) -> bool:
    backend = str(run.get("layout.backend"))
    is_nccl = "nccl" in backend or (uses_gpu(run) and backend != "gloo")
    return is_nccl and _count(run, "layout.world_size") > 1


def _shards(run: Fingerprint) -> bool:
    sharded = "layout.mesh", "layout.fsdp.", "layout.deepspeed.", "layout.megatron."
    return any(key.startswith(sharded) for key in run)


def _imports(run: Fingerprint, *packages: str) -> bool:
    return any(f"package.{each}" in run for each in packages)


def _needs_engine_variable(run: Fingerprint) -> bool:
    """Its attention heeds torch's switch too, and reads both when it is built."""
    is_late = "late.env.NVTE_ALLOW_NONDETERMINISTIC_ALGO" in run
    is_covered = run.get("torch.deterministic_algorithms") and not is_late
    return _imports(run, "transformer_engine") and not is_covered


def _uses_flash_attention(run: Fingerprint) -> bool:
    """Transformer Engine imports it too, and has a switch of its own for it."""
    is_imported = _imports(run, "flash_attn", "flash_attn_interface", "flash_attn_3")
    return is_imported and not _imports(run, "transformer_engine")


ALWAYS = Condition("always", lambda run: True)
GPU = Condition("on a GPU", uses_gpu)
PARALLEL = Condition(
    "on a GPU or on several threads",
    lambda run: uses_gpu(run) or _count(run, "torch.num_threads") > 1,
)
CPU_ONLY = Condition("without a GPU", lambda run: not uses_gpu(run))
OLD_CUBLAS = Condition("on a GPU with torch before 2.10", _needs_cublas_workspace)
NCCL = Condition("with NCCL on several ranks", _uses_nccl)
WHOLE_NCCL = Condition(
    "with NCCL on several ranks, unsharded", lambda run: _uses_nccl(run) and not _shards(run)
)
SHARDED_NCCL = Condition(
    "with NCCL and a sharded model", lambda run: _uses_nccl(run) and _shards(run)
)
COMPILED_GPU = Condition(
    "with torch.compile on a GPU",
    lambda run: uses_gpu(run) and run.get("inductor.deterministic") is not None,
)
TRANSFORMER_ENGINE = Condition(
    "with Transformer Engine, unless torch's switch was on as it was built", _needs_engine_variable
)
TRANSFORMERS_FLASH = Condition(
    "with FlashAttention and Transformers",
    lambda run: _uses_flash_attention(run) and _imports(run, "transformers"),
)
OWN_FLASH = Condition(
    "with FlashAttention alone",
    lambda run: _uses_flash_attention(run) and not _imports(run, "transformers"),
)
WIDE_DDP = Condition(
    "with DDP on three or more ranks", lambda run: _count(run, "layout.ddp.group_size") > 2
)
WORKERS = Condition("with DataLoader workers", lambda run: _count(run, "loader.num_workers") > 0)


@dataclass(frozen=True)
class Promise:
    claim: str
    needs: tuple[str, ...]  # what is up to the script: no setting shows it


_SAME_JOB = "the same code, data, settings and library versions"
PROMISES = {
    Guarantee.RERUN: Promise(
        "The same job gives the same bits twice on the same machines.",
        (_SAME_JOB, "a seed for every generator that training draws from"),
    ),
    Guarantee.RESUME: Promise(
        "A run restored from a checkpoint equals the uninterrupted one.",
        (
            _SAME_JOB,
            "a checkpoint of the model, optimizer, scheduler, scaler and any EMA",
            "every generator, from recorder.rng_state(), and the sampler's place",
        ),
    ),
    Guarantee.CLUSTER: Promise(
        "The same job gives the same bits on other nodes of the same kind.",
        (_SAME_JOB, "the same GPU model, instruction set, world size and ranks per node"),
    ),
    Guarantee.RESHARD: Promise(
        "A checkpoint loads to the same bits under another world size or sharding.",
        ("the same model, loaded whole and without a cast",),
    ),
    Guarantee.EQUIVALENT: Promise(
        "Another layout or implementation differs by rounding alone.",
        (
            "the same starting weights and the same samples in each step, with dropout off",
            "traces recorded with --sketch, and one more with --jitter",
        ),
    ),
}


@dataclass(frozen=True)
class Requirement:
    key: str  # in the fingerprint; "env.NAME" is a variable, and None means that it is unset
    wanted: str  # the accepted values, in words
    accepts: Callable[[Setting], bool]
    why: str
    fix: str  # one line to paste: shell for a variable, and otherwise Python
    when: Condition = ALWAYS
    value: Setting = None  # what deterministic mode sets; None if it leaves this alone
    guarantees: frozenset[Guarantee] = _TRAINING
    essential: frozenset[Guarantee] = _TRAINING  # under the others it is a precaution

    @property
    def variable(self) -> str | None:
        return self.key.removeprefix("env.") if self.key.startswith("env.") else None


def _is(*accepted: Setting) -> tuple[str, Callable[[Setting], bool]]:
    words = " or ".join("unset" if each is None else str(each) for each in accepted)
    return words, lambda value: value in accepted


_A_NUMBER = "a number", lambda value: str(value).isdecimal()
_STRICT = "torch.use_deterministic_algorithms(True)"
_NCCL_ALGORITHM = Requirement(
    "env.NCCL_ALGO",
    "one algorithm for all-reduce, and not NVLS",
    lambda value: pins_algorithm(value, "allreduce"),
    "NCCL picks an algorithm by topology and message size, and each adds in its own order.",
    "export NCCL_ALGO=Ring",
    WHOLE_NCCL,
    value="Ring",
    essential=_CLUSTER,
)
# It is an argument of each call, so no fingerprint holds it and no mode can set it.
FLASH_ARGUMENT = Requirement(
    "flash_attention.deterministic",
    "True in every call",
    lambda value: value is True,
    "FlashAttention's backward pass adds with atomics, and ignores torch's switch.",
    "flash_attn_func(q, k, v, deterministic=True)",
    OWN_FLASH,
)

REQUIREMENTS = (
    Requirement(
        "seed.torch",
        "a seed of your own",
        is_chosen_seed,
        "Unless it is seeded, torch draws a new 64-bit seed in every process.",
        "torch.manual_seed(0)",
        essential=_TRAINING - _RESUME,
    ),
    Requirement(
        "torch.deterministic_algorithms",
        *_is(True),
        "Some ops add from several threads in no fixed order.",
        _STRICT,
        PARALLEL,
        value=True,
    ),
    Requirement(
        "torch.deterministic_warn_only",
        *_is(False),
        "With warn_only, fused attention and ops with no deterministic kernel still race.",
        _STRICT,
        GPU,
    ),
    Requirement(
        "cudnn.benchmark",
        *_is(False),
        "cuDNN picks each convolution's algorithm by timing it.",
        "torch.backends.cudnn.benchmark = False",
        GPU,
        value=False,
    ),
    Requirement(
        "inductor.deterministic",
        *_is(True),
        "Inductor picks paddings, templates and reduction sizes by timing them.",
        "torch._inductor.config.deterministic = True",
        COMPILED_GPU,
    ),
    Requirement(
        "env.CUBLAS_WORKSPACE_CONFIG",
        *_is(":4096:8", ":16:8"),
        "Streams that share a cuBLAS workspace may get different algorithms.",
        "export CUBLAS_WORKSPACE_CONFIG=:4096:8",
        OLD_CUBLAS,
        value=":4096:8",
    ),
    Requirement(
        "env.NVTE_ALLOW_NONDETERMINISTIC_ALGO",
        *_is("0"),
        "Transformer Engine's attention uses atomics in its backward pass.",
        "export NVTE_ALLOW_NONDETERMINISTIC_ALGO=0",
        TRANSFORMER_ENGINE,
        value="0",
    ),
    Requirement(
        "env.FLASH_ATTENTION_DETERMINISTIC",
        *_is("1"),
        FLASH_ARGUMENT.why,
        "export FLASH_ATTENTION_DETERMINISTIC=1",
        TRANSFORMERS_FLASH,
        value="1",
    ),
    FLASH_ARGUMENT,
    _NCCL_ALGORITHM,
    replace(
        _NCCL_ALGORITHM,
        wanted="one algorithm each for all-reduce and reduce-scatter, and not NVLS",
        accepts=lambda value: pins_algorithm(value, "allreduce", "reducescatter"),
        when=SHARDED_NCCL,
    ),
    Requirement(
        "env.NCCL_NVLS_ENABLE",
        *_is("0"),
        "With NVLS the switch does the adding, in an order of its own.",
        "export NCCL_NVLS_ENABLE=0",
        NCCL,
        value="0",
        essential=_CLUSTER,
    ),
    Requirement(
        "env.OMP_NUM_THREADS",
        *_A_NUMBER,
        "CPU sums follow the thread count, which by default follows the node's cores.",
        "export OMP_NUM_THREADS=1",
        CPU_ONLY,
        value="1",
        guarantees=_CLUSTER,
    ),
    Requirement(
        "env.OMP_DYNAMIC",
        "unset or false",
        lambda value: str(value).strip().lower() != "true",
        "OpenMP then picks the thread count by the machine's load, and CPU sums follow it.",
        "unset OMP_DYNAMIC",
    ),
    Requirement(
        "env.PYTHONHASHSEED",
        *_A_NUMBER,
        "The order of a set of strings changes with every process.",
        "export PYTHONHASHSEED=0",
        value="0",
        guarantees=frozenset(Guarantee) - {Guarantee.EQUIVALENT},
        essential=_NONE,
    ),
    Requirement(
        "layout.ddp.find_unused_parameters",
        *_is(True),
        "DDP re-sorts its buckets after one step, so a resumed run's first sums differ.",
        "model = DistributedDataParallel(model, find_unused_parameters=True)",
        WIDE_DDP,
        guarantees=_RESUME,
    ),
    Requirement(
        "loader.in_order",
        *_is(True, None),
        "Batches then come in the order in which the workers finish them.",
        "loader = DataLoader(dataset, in_order=True)",
        WORKERS,
    ),
    Requirement(
        "loader.persistent_workers",
        *_is(False),
        "Workers that outlive an epoch keep generators that no checkpoint holds.",
        "loader = DataLoader(dataset, persistent_workers=False)",
        WORKERS,
        guarantees=_RESUME,
        essential=_NONE,
    ),
)


class CheckStatus(str, Enum):
    BROKEN = "broken"  # the guarantee is at risk
    ADVISED = "advised"  # a precaution is not taken; it matters to some scripts only
    UNKNOWN = "unknown"  # the fingerprint does not say
    MET = "met"


@dataclass(frozen=True)
class Check:
    requirement: Requirement
    value: Setting
    status: CheckStatus


def requirements(guarantee: Guarantee) -> tuple[Requirement, ...]:
    return tuple(each for each in REQUIREMENTS if guarantee in each.guarantees)


def check(run: Fingerprint, guarantee: Guarantee) -> tuple[Check, ...]:
    """Every requirement that applies to this run, in the table's order."""
    found = (
        [_check(each, view, guarantee) for view in _by_loader(run) if each.when.holds(view)]
        for each in requirements(guarantee)
    )
    order = list(CheckStatus)
    return tuple(min(some, key=lambda c: order.index(c.status)) for some in found if some)


def _by_loader(run: Fingerprint) -> Iterator[Fingerprint]:
    """The run, and then the run with each later loader in the first one's place."""
    yield run
    names = {key.partition(".")[0] for key in run if re.match(r"loader#[2-9]\.", key)}
    for name in sorted(names):
        own = (key for key in run if key.startswith(f"{name}."))
        yield run | {f"loader{key.removeprefix(name)}": run[key] for key in own}


def _check(requirement: Requirement, run: Fingerprint, guarantee: Guarantee) -> Check:
    key = requirement.key
    if_unmet = CheckStatus.BROKEN if guarantee in requirement.essential else CheckStatus.ADVISED
    if f"changed.{key}" in run:
        return Check(requirement, run[f"changed.{key}"], if_unmet)
    if f"late.{key}" in run:
        return Check(requirement, f"set too late, as {run[f'late.{key}']}", if_unmet)
    if not run or (requirement.variable is None and key not in run):
        return Check(requirement, None, CheckStatus.UNKNOWN)
    value = run.get(key)
    return Check(requirement, value, CheckStatus.MET if requirement.accepts(value) else if_unmet)


def missing_environment(guarantee: Guarantee, environment: Mapping[str, str]) -> dict[str, str]:
    """The variables that deterministic mode adds. One that the user has set is left alone."""
    return {
        each.variable: str(each.value)
        for each in requirements(guarantee)
        if each.variable and each.value is not None and not environment.get(each.variable)
    }
