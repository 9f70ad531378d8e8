"""A resume lost a module's plain number or tensor, which no `state_dict()` holds."""

from typing import NamedTuple

from tracetui.comparison.step.events import Value
from tracetui.trace.records import Kind, Phase, Record, Role
from tracetui.trace.vocabulary import RecordName

from .. import generators
from ..checkpoint import StatePair, fate
from ..facts import Facts, History, fact
from ..loads import are_equal, number_of
from ..ranking import Directness, Specificity, rule
from ..result import CauseKind, Evidence, Explanation, likely, shown

MOST_NAMED = 3


class _Lost(NamedTuple):
    model: str | None
    name: str
    wanted: Value
    found: Value | None
    is_initial: bool  # the resumed run began with the value that the other began with

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[0]


def _is_attributes(record: Record) -> bool:
    return record.kind is Kind.CONTEXT and record.name == RecordName.ATTRIBUTES


def _attributes(side: History, step: int) -> dict[tuple[str | None, str], Value]:
    """Only a run's first step holds the numbers that have not changed."""
    events = (each for at in (side.first, step) for each in side.events(at, _is_attributes))
    return {(each.record.model, value.slot.name): value for each in events for value in each.values}


@fact
def _lost(facts: Facts, step: int) -> list[_Lost]:
    """What changed as the original run went on, and differs in this step."""
    original, restored = facts.original, facts.restored
    if restored.trace.header.launch is None:  # of the first release, which recorded none
        return []
    initial, began = _attributes(original, original.first), _attributes(restored, restored.first)
    theirs = _attributes(restored, step)
    models = {record.model for record, _ in restored.records(restored.first)}
    found = []
    for key, wanted in _attributes(original, step).items():
        known = (each for each in (wanted, theirs.get(key)) if each is not None)
        if key[0] not in models or any(each.slot.role is Role.UNREAD for each in known):
            continue
        if not (are_equal(wanted, theirs.get(key)) or are_equal(wanted, initial.get(key))):
            is_initial = are_equal(began.get(key), initial.get(key))
            found.append(_Lost(*key, wanted, theirs.get(key), is_initial))
    return found


def _lost_on_resume(facts: Facts) -> list[_Lost]:
    at_start = {each[:2] for each in _lost(facts, facts.restored.first)}
    return [each for each in _lost(facts, facts.step) if each[:2] in at_start]


def _follows_a_resume(facts: Facts) -> bool:
    return facts.is_resumed and facts.place.phase is not Phase.INIT


@rule("attribute-read", Directness.STATE, Specificity.ONE_FAULT, _follows_a_resume)
def attribute_read(facts: Facts) -> Explanation | None:
    """The origin was given that very tensor or number, in each run."""
    given = list(facts.arguments)
    if facts.symptom is not None and not facts.symptom.a.is_output:
        given.append((facts.symptom.a, facts.symptom.b))
    for lost in _lost_on_resume(facts):
        for both in given:
            ours, theirs = (facts.value_in(side, both) for side in (facts.original, facts.restored))
            is_it = are_equal(ours, lost.wanted) and are_equal(theirs, lost.found)
            # Two counters may have the same values.
            if is_it and (number_of(lost.wanted) is None or _is_near(facts, lost)):
                record = facts.symptom.record if facts.symptom and not facts.arguments else None
                use = Evidence("attribute-is-read", record or facts.call.record)
                return shown(CauseKind.STATE, *_evidence(facts, [lost], use))
    return None


@rule("attribute", Directness.ARGUMENT, Specificity.MANY_FAULTS, _follows_a_resume)
def attribute(facts: Facts) -> Explanation | None:
    """It may also be a count or a cache that nothing reads, so other evidence goes first."""
    if facts.record.kind is Kind.BATCH or facts.place.phase is Phase.DATA or facts.is_in_labels:
        return None
    torch = generators.TORCH
    is_drawn = generators.differs(facts, torch, facts.step) and generators.drawn_on(facts, torch)
    if not facts.diff.covers(facts.place.module) and (is_drawn or generators.in_use(facts)):
        return None
    near = [each for each in _lost_on_resume(facts) if _is_near(facts, each)]
    near.sort(key=lambda each: (each.module != facts.place.module, not each.is_initial))
    if not near:
        return None
    return likely(CauseKind.STATE, *_evidence(facts, near[:MOST_NAMED]))


def _is_near(facts: Facts, lost: _Lost) -> bool:
    """Whether the origin lies in the module that has it, as far as the level tells."""
    place = facts.place
    if facts.record.kind is Kind.GRADIENT and not facts.diff.covers(place.module):
        return lost.model == place.model
    if place.phase is Phase.OPTIMIZER:
        # An average's own count, and never that of a model whose gradients were equal.
        trained = (pair.record.model for pair in facts.before if pair.record.kind is Kind.GRADIENT)
        return lost.model not in set(trained)
    if place.model is None:
        results = (pair.record for pair in facts.before if pair.record.kind is Kind.OUTPUT)
        return lost.model not in {each.model for each in results if not each.nested}
    if lost.model != place.model or place.module is None:
        return lost.model == place.model
    is_inside = not lost.module or f"{place.module}.".startswith(f"{lost.module}.")
    # A hook on a module's result runs before the gradient enters that module.
    is_child = place.phase is Phase.BACKWARD and lost.module.rpartition(".")[0] == place.module
    return is_inside or is_child or not facts.diff.covers(lost.module)


def _evidence(facts: Facts, lost: list[_Lost], *use: Evidence) -> list[Evidence]:
    found = []
    for each in lost:
        is_number = number_of(each.wanted) is not None
        found += [
            Evidence(
                "attribute-differs",
                model=each.model,
                attribute=each.name,
                a=each.wanted if is_number else None,
                b=each.found if is_number else None,
                is_initial=each.is_initial,
            ),
            *use,
        ]
    first = lost[0]
    if len(lost) == 1 and facts.step == facts.restored.first:
        end = fate(facts, StatePair(first.name.rpartition(".")[2], first.wanted, first.found))
        found += [end] if end and end.code in ("state-never-saved", "state-not-loaded") else []
    return [*found, Evidence("attributes-not-restored", names=tuple(each.name for each in lost))]
