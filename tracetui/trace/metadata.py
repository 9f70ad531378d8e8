"""What a trace says about its run, apart from the steps."""

from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

from .records import Level, Phase

Setting = str | int | float | bool | None
Fingerprint = dict[str, Setting]


class Guarantee(str, Enum):
    """Which runs are meant to match."""

    RERUN = "rerun"  # the same job twice on the same machines
    RESUME = "resume"  # a run restored from a checkpoint, and the uninterrupted one
    CLUSTER = "cluster"  # the same job on other nodes of the same kind
    RESHARD = "reshard"  # a checkpoint under another world size or sharding: its state alone
    EQUIVALENT = "equivalent"  # another layout or implementation: equal but for rounding


def checked_guarantee(name: str) -> Guarantee:
    try:
        return Guarantee(name)
    except ValueError:
        known = ", ".join(repr(each.value) for each in Guarantee)
        raise ValueError(f"guarantee must be one of {known}, not {name!r}") from None


@dataclass(frozen=True)
class ProcessLaunch:
    """Where a recording stands among those of one command: a further training, or a restart."""

    id: str  # of one start of the command, on one node
    program: str = ""  # the process's arguments, with secrets masked
    born: float = 0.0  # Unix time at which the process was created
    opened: float = 0.0  # and at which it created this file
    is_child: bool = False  # forked, or started by multiprocessing
    rendezvous: str = ""  # tells apart the ranks of two jobs that run at once
    restarts: int = 0  # how often torchrun had restarted its workers
    agent_born: float = 0.0  # when that torchrun began, if known


@dataclass(frozen=True)
class Header:
    run_id: str  # processes with the same id belong to one job
    level: Level
    rank: int = 0
    world_size: int = 1
    first_step: int | None = None  # None: not given, so a resume is found by its weights
    steps: tuple[int, int | None] | None = None  # the half-open window recorded at `level`
    only: tuple[str, ...] = ()
    host: str = ""
    started: float = 0.0  # Unix time
    version: str = ""  # of the recorder
    stats: bool = False
    keep: tuple[str, ...] = ()  # globs of the modules whose tensors are kept
    replay: bool = False
    guarantee: Guarantee | None = None
    sketch: bool = False
    jitter: int | None = None  # the seed, if --jitter changed the run's bits
    launch: ProcessLaunch | None = None  # None in the first release's traces
    every: int | None = None  # with --every N, most steps hold only their batch and loss


class CaveatKind(str, Enum):
    UNSEEN = "unseen"  # the inside of something was not recorded, but its results were
    UNREAD = "unread"  # a tensor that decides the verdict could not be read
    PERTURBED = "perturbed"  # recording may have changed the run's bits


class CaveatCode(str, Enum):
    """The caveats that a comparison or a diagnosis must recognise."""

    COMPILED = "compiled"  # modules or an update ran inside compiled code
    LOADS_CAPPED = "loads-capped"  # a step loaded more tensors than are recorded


@dataclass(frozen=True)
class Caveat:
    kind: CaveatKind
    text: str
    code: CaveatCode | None = None


class EndKind(str, Enum):
    FINISHED = "finished"
    MAX_STEPS = "max-steps"
    DIVERGED = "diverged"  # --stop-on-divergence
    EXCEPTION = "exception"
    SIGNAL = "signal"  # the detail names it
    RECORDER_FAILED = "recorder-failed"  # training went on unrecorded


@dataclass(frozen=True)
class LastPosition:
    """How far the open step had got at the last check. In a hung job, that is where it hangs."""

    step: int
    phase: Phase
    module: str | None = None
    collective: str | None = None  # in flight, or the last one launched in this step
    group: str | None = None
    number: int | None = None  # as in a COLLECTIVE record


@dataclass(frozen=True)
class Ending:
    kind: EndKind
    detail: str = ""


class TensorKey(NamedTuple):
    """The content by which a kept tensor is found, so that it is stored only once."""

    digest: int
    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class UnstableOp:
    """An op, at one place in the code, that gave two results for the same inputs."""

    op: str
    phase: Phase
    model: str | None
    module: str | None
    source: str | None
    calls: int  # replayed here
    mismatches: int
    first_step: int
    tensor: str  # the first output that differed
    results: tuple[TensorKey, TensorKey] | None  # of the run and of the replay, if they were kept
    call: dict[str, Any] | None  # how to run it again; None if its inputs were not kept


@dataclass(frozen=True)
class Replays:
    calls: int  # ops run twice
    unstable: tuple[UnstableOp, ...]
    skipped: tuple[str, ...]  # names of the ops that ran and could not be repeated
