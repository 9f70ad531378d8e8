"""What a diagnosis is made of: kinds of cause, evidence, and differing settings."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from tracetui.trace.metadata import Setting
from tracetui.trace.records import Record


class CauseKind(str, Enum):
    DATA = "data"
    RNG = "rng"
    INIT = "init"
    STATE = "state"
    CONFIG = "config"
    NONDETERMINISTIC_OP = "nondeterministic-op"
    CORRUPTION = "corruption"
    CONTROL_FLOW = "control-flow"
    COLLECTIVE = "collective"
    UNKNOWN = "unknown"


class Confidence(str, Enum):
    SHOWN = "shown"  # the traces hold the cause itself
    LIKELY = "likely"  # a guess that fits the evidence
    NONE = "none"


class Relevance(str, Enum):
    """What a differing setting means under the guarantee, most serious first."""

    CHANGES_BITS = "changes-bits"
    MAY_CHANGE_BITS = "may-change-bits"
    HARMLESS = "harmless"  # or allowed by the guarantee; shown folded


@dataclass(frozen=True)
class SettingDifference:
    key: str
    a: Setting
    b: Setting
    relevance: Relevance = Relevance.MAY_CHANGE_BITS
    why: str = ""


@dataclass(frozen=True, init=False)
class Evidence:
    """One thing that the traces show: a stable code, and the records and values that show it."""

    code: str
    data: Mapping[str, object]

    def __init__(self, code: str, record: Record | None = None, /, **data: object) -> None:
        object.__setattr__(self, "code", code)
        object.__setattr__(self, "data", {"record": record, **data} if record else data)

    def __hash__(self) -> int:
        """The audit groups equal evidence from thousands of ranks."""
        return hash((self.code, *self.data.values()))


@dataclass(frozen=True)
class Explanation:
    """What a rule concludes. The evidence leads from the symptom to the cause."""

    kind: CauseKind
    confidence: Confidence
    evidence: tuple[Evidence, ...]


def shown(kind: CauseKind, *evidence: Evidence) -> Explanation:
    return Explanation(kind, Confidence.SHOWN, evidence)


def likely(kind: CauseKind, *evidence: Evidence) -> Explanation:
    return Explanation(kind, Confidence.LIKELY, evidence)


def shown_if(is_shown: object, kind: CauseKind, *evidence: Evidence) -> Explanation:
    return shown(kind, *evidence) if is_shown else likely(kind, *evidence)


def unexplained(*evidence: Evidence) -> Explanation:
    return Explanation(CauseKind.UNKNOWN, Confidence.NONE, evidence)


class Candidate(NamedTuple):
    """A rule that applies, by its id."""

    rule: str
    explanation: Explanation
