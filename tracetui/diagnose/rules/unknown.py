"""The rule that always applies, and ranks last: it says what is known, and what would tell more."""

from dataclasses import dataclass

from tracetui.comparison.step.origin import OriginKind
from tracetui.trace.records import Kind

from ..facts import FROM_PYTHON, Facts
from ..hazards import hazards_for
from ..ranking import Directness, Specificity, rule
from ..result import Evidence, Explanation, RecordEvidence, Relevance, unexplained
from .races import op_calls


@dataclass(frozen=True)
class OpsNotRecorded(Evidence, code="ops-not-recorded"):
    is_in_loss: bool  # every module's output is equal, and the loss is not


class OlderInput(RecordEvidence, code="older-input-differs"):
    """An input of the op differs, and no op of this step wrote it."""


class UntracedPythonValues(RecordEvidence, code="python-values-not-recorded"):
    """A tensor made from Python or NumPy values differs, and nothing shows why."""


class ResultDiffers(RecordEvidence, code="result-differs"):
    """The record differs, and nothing shows why."""


@dataclass(frozen=True)
class NotARace(Evidence, code="not-a-race"):
    """The op can race, but not as it was called."""

    is_deterministic: bool  # by deterministic mode, and not by its device, size or threads


@dataclass(frozen=True)
class OtherSettings(Evidence, code="other-settings-differ"):
    keys: tuple[str, ...]


@rule("unknown", Directness.NONE, Specificity.ANY_FAULT)
def unknown(facts: Facts) -> Explanation:
    record = facts.record
    found: list[Evidence]
    if not facts.has_ops:
        found = [OpsNotRecorded(record.kind is Kind.LOSS and facts.diff.covers(""))]
    elif facts.origin_is(OriginKind.INHERITED):
        found = [OlderInput(record)]
    elif record.name == FROM_PYTHON:
        found = [UntracedPythonValues(record)]
    else:
        found = [ResultDiffers(record)]
        if facts.is_computed and hazards_for(record.name):
            found.append(NotARace(all(call.mode for call in op_calls(facts) if call)))
    matter = (each.key for each in facts.settings if each.relevance is not Relevance.HARMLESS)
    if keys := tuple(key for key in matter if key != "command"):
        found.append(OtherSettings(keys))
    return unexplained(*found)
