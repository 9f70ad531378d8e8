"""The Python number or branch that differs at the origin, and how it goes in other steps."""

import math
import re
from collections.abc import Iterable
from enum import Enum

from tracetui.comparison.step.align import Values, one_side
from tracetui.comparison.step.origin import OriginKind
from tracetui.trace.digest import recover
from tracetui.trace.records import Record, Role, Slot, number_in

from .facts import FROM_PYTHON, Facts, fact, name_of
from .history import History, call_site
from .result import Evidence

# A coin can fall alike a few times, so a branch needs more steps than a number to count as fixed.
STEADY_STEPS, LEAST_FOR_A_NUMBER, LEAST_FOR_A_BRANCH = 8, 2, 4
SERIES_STEPS = 15  # on each side of the origin
_NUMBER = re.compile(r"(?<![\w.])-?\d+(?:\.\d*)?(?:e[-+]?\d+)?")
_OPTIONS = re.compile(
    r"eps|momentum|p|dropout_p|approximate|reduction|ignore_index|dtype|train(ing)?|is_causal"
    r"|align_corners|padding|stride|dilation|dim|keepdim|correction|memory_format|config"
    r"|(mkl|cu)dnn\.enabled"
)

Series = dict[int, float]  # by step, in order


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
    record = facts.record
    is_number = record.name == FROM_PYTHON and not any(slot.shape for slot in record.outputs)
    return tuple(
        facts.origin.pair.differing if is_number and not facts.arguments else facts.arguments
    )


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


def series_of(facts: Facts, both: Values) -> tuple[Series, Series] | None:
    """The number that the origin's call got in A and in B, in the steps around the origin."""
    a, b = both
    if a is None or b is None:
        return None
    # Of a list, such as a roll's shifts, follow the first item that differs.
    now = zip(_numbers(a.slot, a.digest), _numbers(b.slot, b.digest), strict=False)
    item = next((at for at, (x, y) in enumerate(now) if x != y), None)
    if item is None:
        return None
    before = facts.diff.pairs[: facts.call.position]
    found: tuple[Series, Series] = {}, {}
    for at, (side, value) in enumerate(zip(facts.sides, (a, b), strict=True)):
        like = value.event.record
        # One line can run many times in a step, each time with a number of its own.
        nth = sum(call_site(event.record) == call_site(like) for event in one_side(before, at))
        for step in range(facts.step - SERIES_STEPS, facts.step + SERIES_STEPS + 1):
            for record, digests in side.calls(step, like)[nth : nth + 1]:
                for slot, digest in _named(record, digests, value.slot.name):
                    found[at].update((step, x) for x in _numbers(slot, digest)[item : item + 1])
    return found if all(facts.step in each for each in found) else None


def _numbers(slot: Slot, digest: int) -> list[float]:
    found: Iterable[float | str | None]
    if slot.role is Role.TENSOR:
        found = [recover(digest, slot.dtype, slot.shape)]
    else:
        found = _NUMBER.findall(slot.text) or [number_in(slot, digest)]
    numbers = (float(each) for each in found if each is not None)
    return [number for number in numbers if math.isfinite(number)]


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
    for slip, step in steps.items():
        then = _digests(original, step, record, ours.slot.name)
        if theirs.digest in then and ours.digest not in then:
            return Evidence("value-over-time", step=step, slip=slip)
    first = _digests(original, original.first, record, ours.slot.name)
    return (
        Evidence("value-over-time", step=original.first, slip=None)
        if first and ours.digest not in first
        else None
    )


def _digests(side: History, step: int, like: Record, name: str) -> set[int]:
    return {
        digest
        for record, digests in side.calls(step, like)
        for _, digest in _named(record, digests, name)
    }


def _named(record: Record, digests: list[int], name: str) -> list[tuple[Slot, int]]:
    slots = zip((*record.inputs, *record.outputs), digests, strict=True)
    return [(slot, digest) for slot, digest in slots if slot.name == name]
