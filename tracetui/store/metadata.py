"""What a trace says about its run, apart from the steps."""

from dataclasses import dataclass
from enum import Enum

from .records import Level

Setting = str | int | float | bool | None
Fingerprint = dict[str, Setting]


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


class CaveatKind(str, Enum):
    UNSEEN = "unseen"  # the inside of something was not recorded, but its results were
    UNREAD = "unread"  # a tensor that decides the verdict could not be read
    PERTURBED = "perturbed"  # recording may have changed the run's bits


@dataclass(frozen=True)
class Caveat:
    kind: CaveatKind
    text: str


class EndKind(str, Enum):
    FINISHED = "finished"
    MAX_STEPS = "max-steps"
    EXCEPTION = "exception"
    RECORDER_FAILED = "recorder-failed"  # training went on unrecorded


@dataclass(frozen=True)
class Ending:
    kind: EndKind
    detail: str = ""
