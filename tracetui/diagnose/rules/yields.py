"""The steps agree, and the runs end with different modules or save different tensors."""

from collections.abc import Iterator

from tracetui.comparison.step.events import Event
from tracetui.comparison.step.yields import fact
from tracetui.trace.records import Kind, Phase
from tracetui.trace.vocabulary import EXTRA_STATE, SlotName

from ..facts import NEARBY_STEPS, Facts, History
from ..ranking import Directness, Guard, Specificity, rule
from ..result import CauseKind, Evidence, Explanation, likely, shown


def _is_in(kind: Kind) -> Guard:
    return lambda facts: facts.record.kind is kind


@rule("final-state", Directness.ORIGIN, Specificity.ONE_FAULT, _is_in(Kind.FINAL))
def final_state(facts: Facts) -> Explanation:
    record, sides = facts.record, _sides(facts)
    if facts.is_one_sided:
        seen = Evidence("final-tensor-in-one-run", record, side=facts.origin.side)
        return shown(CauseKind.CONTROL_FLOW, seen)
    loads = [
        Evidence("final-state-loaded", record, side=side.name, line=event.record.source)
        for side, event in sides
        if event.record.source
    ]
    if loads:
        if len({each.data["line"] for each in loads}) < len(loads):
            loads = [Evidence("final-state-loaded", record, side="each run", line=record.source)]
        return shown(CauseKind.STATE, *loads, *_moments(facts), Evidence("other-checkpoint"))
    if record.name.startswith(EXTRA_STATE):
        return likely(CauseKind.STATE, Evidence("extra-state-differs", record))
    ours, theirs = (fact(event, SlotName.LAST_READ) for _, event in sides)
    if ours and theirs and not ours.differs_from(theirs):
        seen = Evidence("changed-after-last-read", record)
        return likely(CauseKind.STATE, seen, *_moments(facts))
    built = fact(sides[0][1], SlotName.BUILT_AT)
    seen = Evidence("unfollowed-module-differs", record, line=built and built.slot.text)
    return likely(CauseKind.STATE, seen, *_moments(facts))


@rule("saved-tensor", Directness.ORIGIN, Specificity.ONE_FAULT, _is_in(Kind.SAVE))
def saved_tensor(facts: Facts) -> Explanation:
    saved, moments = Evidence("saved-tensor-differs", facts.record), list(_moments(facts))
    if len(moments) == len(facts.sides):
        return shown(CauseKind.STATE, saved, *moments, Evidence("other-checkpoint"))
    return likely(
        CauseKind.STATE, saved, *moments, Evidence("tensor-outside-modules", facts.record)
    )


def _sides(facts: Facts) -> list[tuple[History, Event]]:
    pair = facts.origin.pair
    both = zip(facts.sides, (pair.a, pair.b), strict=True)
    return [(side, event) for side, event in both if event is not None]


def _moments(facts: Facts) -> Iterator[Evidence]:
    """For each run, the step after which one of its weights or buffers had these very bits."""
    for side, event in _sides(facts):
        value = next((each for each in event.values if each.is_output and each.digest), None)
        latest = range(facts.step, max(facts.step - NEARBY_STEPS, side.first - 1), -1)
        steps = sorted({*latest, *(each for each in side.around(facts.step) if each < facts.step)})
        found = (
            (record, step)
            for step in (steps if value else ())
            for record, digests in side.records(step)
            if value and record.kind is Kind.STATE and digests[:1] == [value.digest]
        )
        for record, step in found:
            after = None if record.phase is Phase.INIT else step
            yield Evidence("bits-of-a-step", record, side=side.name, step=after)
            break
