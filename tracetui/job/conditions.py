"""Questions about a run that its fingerprint answers."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from tracetui.trace.metadata import Fingerprint, Setting

# torch draws 64 bits for a generator that nobody seeds; people choose smaller numbers.
_LARGEST_CHOSEN_SEED = 2**48


def is_chosen_seed(seed: Setting) -> bool:
    return isinstance(seed, int) and seed <= _LARGEST_CHOSEN_SEED


@dataclass(frozen=True)
class Condition:
    text: str  # completes "applies ..."
    holds: Callable[[Fingerprint], bool]


def _count(run: Fingerprint, key: str) -> int:
    value = run.get(key)
    return value if isinstance(value, int) else 0


def uses_gpu(run: Fingerprint) -> bool:
    return run.get("gpu.model") is not None


def _may_race(run: Fingerprint) -> bool:
    return uses_gpu(run) or _count(run, "torch.num_threads") > 1


def _needs_cublas_workspace(run: Fingerprint) -> bool:
    release = re.match(r"(\d{1,4})\.(\d{1,4})", str(run.get("version.torch")))
    return uses_gpu(run) and release is not None and tuple(map(int, release.groups())) < (2, 10)


def _uses_nccl(run: Fingerprint) -> bool:
    backend = str(run.get("layout.backend"))
    is_nccl = "nccl" in backend or (uses_gpu(run) and backend != "gloo")
    return is_nccl and _count(run, "layout.world_size") > 1


ALWAYS = Condition("always", lambda run: True)
GPU = Condition("on a GPU", uses_gpu)
PARALLEL = Condition("on a GPU or on several threads", _may_race)
CPU_ONLY = Condition("without a GPU", lambda run: not uses_gpu(run))
OLD_CUBLAS = Condition("on a GPU with torch before 2.10", _needs_cublas_workspace)
NCCL = Condition("with NCCL on several ranks", _uses_nccl)
COMPILED_GPU = Condition(
    "with torch.compile on a GPU",
    lambda run: uses_gpu(run) and run.get("inductor.deterministic") is not None,
)
TRANSFORMER_ENGINE = Condition(
    "with Transformer Engine", lambda run: "package.transformer_engine" in run
)
WIDE_DDP = Condition(
    "with DDP on three or more ranks",
    lambda run: _count(run, "layout.ddp.group_size") > 2,
)
WORKERS = Condition("with DataLoader workers", lambda run: _count(run, "loader.num_workers") > 0)
