"""The result of an audit."""

from dataclasses import dataclass
from enum import Enum

from tracetui.trace.metadata import Guarantee


class Mark(str, Enum):
    """Gravest first."""

    RISK = "risk"
    ADVICE = "advice"  # it matters to some scripts only
    UNKNOWN = "unknown"  # the trace does not say
    OK = "ok"


@dataclass(frozen=True)
class Item:
    mark: Mark
    subject: str  # a setting's key, or an op
    text: str  # follows the subject in a sentence
    fix: str = ""
    snippet: str = ""


@dataclass(frozen=True)
class Audit:
    guarantee: Guarantee
    headline: str
    items: tuple[Item, ...]
    covered: str  # what was read, in a sentence
    closer: str  # the command that records every op, unless this trace holds them

    @property
    def risks(self) -> tuple[Item, ...]:
        return tuple(item for item in self.items if item.mark is Mark.RISK)

    @property
    def at_risk(self) -> bool:
        return bool(self.risks)
