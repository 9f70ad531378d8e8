"""The Python number or branch that differs at the origin, and how it goes in other steps."""

import re
from enum import Enum

from tracetui.comparison.step.align import Values
from tracetui.comparison.step.origin import OriginKind
from tracetui.trace.records import Record, Slot

from .facts import FROM_PYTHON, Facts, History, Recorded, fact, name_of, slots_of
from .result import Evidence

# A coin can fall alike a few times, so a branch needs more steps than a number to count as fixed.
STEADY_STEPS, LEAST_FOR_A_NUMBER, LEAST_FOR_A_BRANCH = 8, 2, 4
_OPTIONS = re.compile(
    r"eps|momentum|p|dropout_p|approximate|reduction|ignore_index|dtype|train(ing)?|is_causal"
    r"|align_corners|padding|stride|dilation|dim|keepdim|correction|memory_format|config"
    r"|(mkl|cu)dnn\.enabled"
)


class Slip(str, Enum):
    """How a resumed run's counter is off."""

    STARTED_OVER = "started-over"
    AHEAD = "one-step-ahead"
    BEHIND = "one-step-behind"


def is_an_option(both: Values) -> bool:
    """Whether a model's definition sets this argument, unlike the scalars that a loop computes."""
    return bool(_OPTIONS.fullmatch(name_of(both)))


@fact
def differing_numbers(facts: Facts) -> tuple[Values, ...]:
    """The Python values that the origin got, as arguments or to make a tensor of."""
    if not facts.origin_is(OriginKind.COMPUTED, OriginKind.OBSERVED):
        return ()
    record, arguments = facts.record, facts.arguments
    is_number = record.name == FROM_PYTHON and not any(slot.shape for slot in record.outputs)
    return tuple(facts.origin.pair.differing if is_number and not arguments else arguments)


@fact
def is_steady(facts: Facts) -> bool:
    """Each run keeps its own number, or takes its own branch, step after step: that is no draw."""
    record = facts.call.record
    if not (facts.is_one_sided or facts.arguments):
        return False

    def seen(side: History, step: int) -> object:
        if facts.is_one_sided:
            return len(side.calls(step, record))
        return _digests(side, step, record, name_of(facts.arguments[0]))

    def is_recorded(side: History, step: int) -> bool:
        found = side.read(step)
        return found is not None and found.level >= record.level

    later = range(facts.step + 1, facts.step + 1 + STEADY_STEPS)
    steps = [step for step in later if all(is_recorded(side, step) for side in facts.sides)]
    a, b = (seen(side, facts.step) for side in facts.sides)
    if a == b or len(steps) < (LEAST_FOR_A_BRANCH if facts.is_one_sided else LEAST_FOR_A_NUMBER):
        return False
    return all([seen(side, step) for side in facts.sides] == [a, b] for step in steps)


def earlier_value(facts: Facts, record: Record, both: Values) -> Evidence | None:
    """How a value that differs after a resume went in the original run."""
    original, restored = facts.original, facts.restored
    ours, theirs = facts.value_in(original, both), facts.value_in(restored, both)
    if not facts.is_resumed or ours is None or theirs is None:
        return None
    steps = {
        Slip.STARTED_OVER: original.first + facts.step - restored.first,
        Slip.AHEAD: facts.step + 1,
        Slip.BEHIND: facts.step - 1,
    }

    def at(side: History, step: int) -> set[int]:
        return _digests(side, step, record, ours.slot.name)

    def goes_on(slip: Slip) -> bool:
        return bool(at(original, steps[slip] + 1) & at(restored, facts.step + 1))

    # A value that holds for many steps fits several, and the next step tells them apart.
    for slip in sorted(steps, key=goes_on, reverse=True):
        then = at(original, steps[slip])
        if theirs.digest in then and ours.digest not in then:
            return Evidence("value-over-time", step=steps[slip], slip=slip)
    first = at(original, original.first)
    has_changed = first and ours.digest not in first
    return Evidence("value-over-time", step=original.first, slip=None) if has_changed else None


def _digests(side: History, step: int, like: Record, name: str) -> set[int]:
    return {digest for call in side.calls(step, like) for _, digest in named_slots(call, name)}


def named_slots(call: Recorded, name: str) -> list[tuple[Slot, int]]:
    return [(slot, digest) for slot, digest in slots_of(call) if slot.name == name]
