"""The rule that always applies, and ranks last: it says what is known, and what would tell more."""

from tracetui.comparison.step.origin import OriginKind
from tracetui.trace.records import Kind

from ..facts import FROM_PYTHON, Facts
from ..hazards import hazards_for
from ..ranking import Directness, Specificity, rule
from ..result import Evidence, Explanation, Relevance, unexplained
from .races import op_calls


@rule("unknown", Directness.NONE, Specificity.ANY_FAULT)
def unknown(facts: Facts) -> Explanation:
    record = facts.record
    found: list[Evidence]
    if not facts.has_ops:
        found = [
            Evidence(
                "ops-not-recorded", is_in_loss=record.kind is Kind.LOSS and facts.diff.covers("")
            )
        ]
    elif facts.origin_is(OriginKind.INHERITED):
        found = [Evidence("older-input-differs", record)]
    elif record.name == FROM_PYTHON:
        found = [Evidence("python-values-not-recorded", record)]
    else:
        found = [Evidence("result-differs", record)]
        if facts.is_computed and hazards_for(record.name):
            found.append(
                Evidence(
                    "not-a-race",
                    is_deterministic=all(call.mode for call in op_calls(facts) if call),
                )
            )
    matter = (each.key for each in facts.settings if each.relevance is not Relevance.HARMLESS)
    if keys := tuple(key for key in matter if key != "command"):
        found.append(Evidence("other-settings-differ", keys=keys))
    return unexplained(*found)
