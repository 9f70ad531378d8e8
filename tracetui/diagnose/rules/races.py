"""The last suspects: the op itself races, or nothing in the traces explains the origin."""

from tracetui.comparison.replays import ReplayMismatch
from tracetui.comparison.step.events import Event
from tracetui.comparison.step.origin import OriginKind
from tracetui.trace.records import Kind
from tracetui.trace.vocabulary import RecordName

from ..facts import FROM_PYTHON, Facts, History, fact
from ..hazards import OpCall, hazard_of, hazard_of_caught, hazards_for, values_of
from ..ranking import Directness, Specificity, rule
from ..result import CauseKind, Evidence, Explanation, Relevance, likely, shown, unexplained


def explain_replay(found: ReplayMismatch, call: OpCall | None = None) -> Explanation:
    op = found.place.op or ""
    hazard, mode = hazard_of_caught(op, call)
    evidence = Evidence(
        "replay-differed",
        op=op,
        source=found.place.source,
        calls=found.calls,
        mismatches=found.mismatches,
        hazard=hazard,
        mode=mode,
    )
    return shown(CauseKind.NONDETERMINISTIC_OP, evidence)


@rule("replayed-race", Directness.OP, Specificity.ONE_FAULT, lambda f: f.is_computed)
def replayed_race(facts: Facts) -> Explanation | None:
    here = facts.place.op, facts.place.module, facts.place.phase
    for each in facts.replay_mismatches:
        if (each.place.op, each.place.module, each.place.phase) == here:
            return explain_replay(each, op_calls(facts)[each.side == "B"])
    return None


@rule("known-race", Directness.OP, Specificity.FEW_FAULTS, lambda f: f.is_computed)
def known_race(facts: Facts) -> Explanation | None:
    """Only if it can race in both runs. Otherwise a setting differs, and that is the cause."""
    a, b = op_calls(facts)
    if facts.record.kind is not Kind.OP or a is None or b is None:
        return None
    if (hazard := hazard_of(a)) is None or hazard_of(b) is None:
        return None
    threads = a.threads if a.device == "cpu" else None
    seen = Evidence("known-to-race", facts.record, hazard=hazard, mode=a.mode, cpu_threads=threads)
    return likely(CauseKind.NONDETERMINISTIC_OP, seen)


@fact
def op_calls(facts: Facts) -> tuple[OpCall | None, OpCall | None]:
    """The origin in A and in B, with the settings that it ran under."""

    def call(event: Event | None, side: History) -> OpCall | None:
        if event is None:
            return None
        arguments = values_of(event.record, [value.digest for value in event.values])
        return OpCall(event.record, arguments, side.context(facts.step, RecordName.SETTINGS))

    return call(facts.origin.pair.a, facts.sides[0]), call(facts.origin.pair.b, facts.sides[1])


@rule("unknown", Directness.NONE, Specificity.ANY_FAULT)
def unknown(facts: Facts) -> Explanation:
    """It always applies and ranks last: it says what is known, and what would tell more."""
    record = facts.record
    if not facts.has_ops:
        is_in_loss = record.kind is Kind.LOSS and facts.diff.covers("")
        found = [Evidence("ops-not-recorded", is_in_loss=is_in_loss)]
    elif facts.origin_is(OriginKind.INHERITED):
        found = [Evidence("older-input-differs", record)]
    elif record.name == FROM_PYTHON:
        found = [Evidence("python-values-not-recorded", record)]
    else:
        found = [Evidence("result-differs", record)]
        if facts.is_computed and hazards_for(record.name):
            is_on = all(call.mode for call in op_calls(facts) if call)
            found.append(Evidence("not-a-race", is_deterministic=is_on))
    matter = (each.key for each in facts.settings if each.relevance is not Relevance.HARMLESS)
    if keys := tuple(key for key in matter if not key.startswith("command")):
        found.append(Evidence("other-settings-differ", keys=keys))
    return unexplained(*found)
