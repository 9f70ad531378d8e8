"""The result of an audit, as typed findings."""

from dataclasses import dataclass
from enum import Enum

from tracetui.job.guarantees import Requirement
from tracetui.trace.metadata import Guarantee, Setting

from ..hazards import DeterministicMode, Hazard
from ..result import Evidence
from .survey import OpSite


class Severity(str, Enum):
    """Gravest first."""

    RISK = "risk"
    ADVICE = "advice"  # it matters to some scripts only
    UNKNOWN = "unknown"  # the trace does not say
    OK = "ok"


@dataclass(frozen=True)
class AuditFinding:
    severity: Severity
    evidence: Evidence
    name: str = ""  # of the setting, the op or the generator, if it is about one
    ranks: tuple[int, ...] = ()  # empty unless only some ranks show it


@dataclass(frozen=True)
class Audit:
    guarantee: Guarantee
    findings: tuple[AuditFinding, ...]  # gravest first
    lacks_ops: bool  # the guarantee depends on ops that were not recorded
    # The most of any rank.
    steps_read: int
    steps_with_ops: int
    steps_skipped: int


class Mitigation(Enum):
    """Why a run is at little risk without deterministic mode."""

    NO_RACING_OP = "no-racing-op"
    CPU_ONLY = "cpu-only"


@dataclass(frozen=True)
class SettingChecked(Evidence, code="setting-checked"):
    requirement: Requirement
    value: Setting
    since: int | None  # the step, if it was set in mid-run
    mitigation: Mitigation | None = None


@dataclass(frozen=True)
class SettingChanged(Evidence, code="setting-changed"):
    before: Setting
    after: Setting
    step: int


@dataclass(frozen=True)
class GeneratorUnseeded(Evidence, code="generator-unseeded"):
    is_certain: bool


@dataclass(frozen=True)
class GeneratorsToSave(Evidence, code="generators-to-save"):
    generators: tuple[str, ...]


@dataclass(frozen=True)
class OpRaced(Evidence, code="op-raced"):
    site: OpSite
    calls: int
    mismatches: int
    hazard: Hazard | None
    mode: DeterministicMode


@dataclass(frozen=True)
class OpCanRace(Evidence, code="op-can-race"):
    sites: tuple[OpSite, ...]  # of one line of code, which every block of a deep model may run
    calls: int
    hazard: Hazard
    mode: DeterministicMode


class NoOpCanRace(Evidence, code="no-op-can-race"):
    """Every op was recorded, and none is known to race."""


class OpMadeDeterministic(Evidence, code="op-made-deterministic"):
    """The op would race without deterministic mode."""


@dataclass(frozen=True)
class ReplaysAgreed(Evidence, code="replays-agreed"):
    calls: int


@dataclass(frozen=True)
class OpsNotReplayed(Evidence, code="ops-not-replayed"):
    ops: tuple[str, ...]


@dataclass(frozen=True)
class OpsNotAudited(Evidence, code="ops-not-audited"):
    outside: tuple[str, ...]  # the modules whose ops were recorded, if any


@dataclass(frozen=True)
class BlindSpot(Evidence, code="blind-spot"):
    caveat: str  # as the trace holds it


@dataclass(frozen=True)
class RanksNotAudited(Evidence, code="ranks-not-audited"):
    held: int
    world_size: int


@dataclass(frozen=True)
class TraceDamaged(Evidence, code="trace-damaged"):
    damage: str  # as the reader reports it
