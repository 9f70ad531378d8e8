"""What a diagnosis is made of: kinds of cause, evidence, and differing settings."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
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


class Circumstance(Enum):
    """What about these two runs changes or qualifies a setting's usual relevance."""

    ONLY_START_PROMISED = auto()
    REPLACED_BY_CHECKPOINT = auto()
    NO_GPU = auto()
    ONLY_NAMES_DIFFER = auto()
    UNSEEDED = auto()
    ON_GPU = auto()
    IN_ONE_TRACE = auto()
    AFFECTS_LOADING = auto()


@dataclass(frozen=True)
class SettingDifference:
    key: str
    a: Setting
    b: Setting
    relevance: Relevance = Relevance.MAY_CHANGE_BITS
    effect: str = ""  # of its rule in fingerprint.py, if it was judged by one
    circumstance: Circumstance | None = None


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


# Evidence that stops short of the root cause. It is a code, or a code and a value that is set.
GUESSES: frozenset[str | tuple[str, str]] = frozenset(
    {
        *("data-source-unknown", "generator-in-use", "generator-drawn-in-setup"),
        *("unseeded-generator", "generator-object-seeds-differ", "generator-object-not-restored"),
        *("listing-order-differs", "workers-persist", "hash-seed-differs", "outputs-equal"),
        *("argument-is-steady", "preprocessing-branch", "batch-of-another-step"),
        *("data-of-another-step", "epoch-order-lost", "schedule-one-step-off"),
        *("generator-advanced", "generator-set", "generator-advanced-in-setup"),
        *("may-follow-a-tensor", "new-in-each-step", "object-not-restored", "extra-eval-pass"),
        *("collective-differs", "result-differs", "other-settings-differ", "eval-on-some-ranks"),
        *("extra-state-differs", "recomputation-source-unknown"),
        ("initial-weights-differ", "suspects"),
        ("generator-not-restored", "may_have_drawn"),
        ("argument-set-differently", "may_be_drawn"),
        ("argument-set-differently", "may_be_a_clock"),
        ("code-paths-differ", "may_be_lost_state"),
        ("ops-not-recorded", "is_in_loss"),
    }
)


def is_guess(evidence: Evidence) -> bool:
    keys = {evidence.code, *((evidence.code, name) for name, x in evidence.data.items() if x)}
    return bool(keys & GUESSES)


def shown(kind: CauseKind, *evidence: Evidence) -> Explanation:
    """It is only `likely` if any of the evidence is a guess."""
    confidence = Confidence.LIKELY if any(map(is_guess, evidence)) else Confidence.SHOWN
    return Explanation(kind, confidence, evidence)


def likely(kind: CauseKind, *evidence: Evidence) -> Explanation:
    return Explanation(kind, Confidence.LIKELY, evidence)


def shown_if(is_shown: object, kind: CauseKind, *evidence: Evidence) -> Explanation:
    return shown(kind, *evidence) if is_shown else likely(kind, *evidence)


def led_to(symptom: Evidence, why: Explanation) -> Explanation:
    return shown_if(why.confidence is Confidence.SHOWN, why.kind, symptom, *why.evidence)


def unexplained(*evidence: Evidence) -> Explanation:
    return Explanation(CauseKind.UNKNOWN, Confidence.NONE, evidence)


class Candidate(NamedTuple):
    """A rule that applies, by its id."""

    rule: str
    explanation: Explanation
