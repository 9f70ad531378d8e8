"""What each guarantee needs, as rows that a fingerprint can be checked against.

tracetui/report/guarantees.py has the words for each id.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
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

    id: str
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
GPU = Condition("gpu", uses_gpu)
PARALLEL = Condition("parallel", lambda run: uses_gpu(run) or _count(run, "torch.num_threads") > 1)
CPU_ONLY = Condition("cpu-only", lambda run: not uses_gpu(run))
OLD_CUBLAS = Condition("old-cublas", _needs_cublas_workspace)
NCCL = Condition("nccl", _uses_nccl)
WHOLE_NCCL = Condition("whole-nccl", lambda run: _uses_nccl(run) and not _shards(run))
SHARDED_NCCL = Condition("sharded-nccl", lambda run: _uses_nccl(run) and _shards(run))
COMPILED_GPU = Condition(
    "compiled-gpu", lambda run: uses_gpu(run) and run.get("inductor.deterministic") is not None
)
TRANSFORMER_ENGINE = Condition("transformer-engine", _needs_engine_variable)
TRANSFORMERS_FLASH = Condition(
    "transformers-flash", lambda run: _uses_flash_attention(run) and _imports(run, "transformers")
)
OWN_FLASH = Condition(
    "own-flash", lambda run: _uses_flash_attention(run) and not _imports(run, "transformers")
)
WIDE_DDP = Condition("wide-ddp", lambda run: _count(run, "layout.ddp.group_size") > 2)
WORKERS = Condition("workers", lambda run: _count(run, "loader.num_workers") > 0)


@dataclass(frozen=True)
class Requirement:
    id: str
    key: str  # in the fingerprint; "env.NAME" is a variable, and None means that it is unset
    accepted: tuple[Setting, ...] | Callable[[Setting], bool]
    when: Condition = ALWAYS
    value: Setting = None  # what deterministic mode sets; None if it leaves this alone
    guarantees: frozenset[Guarantee] = _TRAINING
    essential: frozenset[Guarantee] = _TRAINING  # under the others it is a precaution

    @property
    def variable(self) -> str | None:
        return self.key.removeprefix("env.") if self.key.startswith("env.") else None

    def accepts(self, value: Setting) -> bool:
        return self.accepted(value) if callable(self.accepted) else value in self.accepted


def _is_number(value: Setting) -> bool:
    return str(value).isdecimal()


# It is an argument of each call, so no fingerprint holds it and no mode can set it.
FLASH_ARGUMENT = Requirement(
    "flash-argument", "flash_attention.deterministic", lambda value: value is True, OWN_FLASH
)

# fmt: off
REQUIREMENTS = (
    Requirement("seed", "seed.torch", is_chosen_seed, essential=_TRAINING - _RESUME),
    Requirement("algorithms", "torch.deterministic_algorithms", (True,), PARALLEL, value=True),
    Requirement("warn-only", "torch.deterministic_warn_only", (False,), GPU),
    Requirement("cudnn-benchmark", "cudnn.benchmark", (False,), GPU, value=False),
    Requirement("inductor", "inductor.deterministic", (True,), COMPILED_GPU),
    Requirement(
        "cublas-workspace", "env.CUBLAS_WORKSPACE_CONFIG", (":4096:8", ":16:8"), OLD_CUBLAS,
        value=":4096:8",
    ),
    Requirement(
        "engine-attention", "env.NVTE_ALLOW_NONDETERMINISTIC_ALGO", ("0",), TRANSFORMER_ENGINE,
        value="0",
    ),
    Requirement(
        "flash-variable", "env.FLASH_ATTENTION_DETERMINISTIC", ("1",), TRANSFORMERS_FLASH, value="1"
    ),
    FLASH_ARGUMENT,
    Requirement(
        "nccl-algorithm", "env.NCCL_ALGO", lambda value: pins_algorithm(value, "allreduce"),
        WHOLE_NCCL, value="Ring", essential=_CLUSTER,
    ),
    Requirement(
        "sharded-nccl-algorithm", "env.NCCL_ALGO",
        lambda value: pins_algorithm(value, "allreduce", "reducescatter"),
        SHARDED_NCCL, value="Ring", essential=_CLUSTER,
    ),
    Requirement("nvls", "env.NCCL_NVLS_ENABLE", ("0",), NCCL, value="0", essential=_CLUSTER),
    Requirement(
        "threads", "env.OMP_NUM_THREADS", _is_number, CPU_ONLY, value="1", guarantees=_CLUSTER
    ),
    Requirement(
        "dynamic-threads", "env.OMP_DYNAMIC", lambda value: str(value).strip().lower() != "true"
    ),
    Requirement(
        "hash-seed", "env.PYTHONHASHSEED", _is_number, value="0",
        guarantees=frozenset(Guarantee) - {Guarantee.EQUIVALENT}, essential=_NONE,
    ),
    Requirement(
        "ddp-buckets", "layout.ddp.find_unused_parameters", (True,), WIDE_DDP, guarantees=_RESUME
    ),
    Requirement("batch-order", "loader.in_order", (True, None), WORKERS),
    Requirement(
        "persistent-workers", "loader.persistent_workers", (False,), WORKERS,
        guarantees=_RESUME, essential=_NONE,
    ),
)
# fmt: on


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
    is_late: bool = False  # it was set after it was read, and `value` says after what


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
        return Check(requirement, run[f"late.{key}"], if_unmet, is_late=True)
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
