"""How the number or the branch that differs goes in the other steps."""

import math
import re
from collections.abc import Iterable

from tracetui.comparison.step.align import Values, one_side
from tracetui.comparison.step.origin import OriginKind
from tracetui.trace.digest import recover
from tracetui.trace.records import Record, Role, Slot, number_in

from .case import Case, name_of
from .history import History, place_of

# A coin can fall alike a few times, so a branch needs more steps than a number to count as fixed.
STEADY_STEPS, LEAST_FOR_A_NUMBER, LEAST_FOR_A_BRANCH = 8, 2, 4
SERIES_STEPS = 15  # on each side of the origin
_NUMBER = re.compile(r"(?<![\w.])-?\d+(?:\.\d*)?(?:e[-+]?\d+)?")

Series = dict[int, float]  # by step, in order


def is_steady(case: Case) -> bool:
    """Each run keeps its own number, or takes its own branch, step after step: that is no draw."""
    record, arguments = (case.entry or case.origin.pair).record, case.arguments()
    is_lone = case.origin.birth is OriginKind.ONE_SIDED
    if not (is_lone or arguments):
        return False

    def seen(side: History, step: int) -> object:
        if is_lone:
            return len(side.calls(step, record))
        return _digests(side, step, record, name_of(arguments[0]))

    def is_held(side: History, step: int) -> bool:
        held = side.read(step)
        return held is not None and held.level >= record.level

    later = range(case.step + 1, case.step + 1 + STEADY_STEPS)
    steps = [step for step in later if all(is_held(side, step) for side in case.sides)]
    a, b = (seen(side, case.step) for side in case.sides)
    if a == b or len(steps) < (LEAST_FOR_A_BRANCH if is_lone else LEAST_FOR_A_NUMBER):
        return False
    return all([seen(side, step) for side in case.sides] == [a, b] for step in steps)


def series_of(case: Case, both: Values) -> tuple[Series, Series] | None:
    """The number that the origin's call got in A and in B, in the steps around the origin."""
    a, b = both
    if a is None or b is None:
        return None
    # Of a list, such as a roll's shifts, follow the first item that differs.
    now = zip(_numbers(a.slot, a.digest), _numbers(b.slot, b.digest), strict=False)
    item = next((at for at, (x, y) in enumerate(now) if x != y), None)
    if item is None:
        return None
    before = case.diff.pairs[: (case.entry or case.origin.pair).position]
    found: tuple[Series, Series] = {}, {}
    for at, (side, value) in enumerate(zip(case.sides, (a, b), strict=True)):
        like = value.event.record
        # One line can run many times in a step, each time with a number of its own.
        nth = sum(place_of(event.record) == place_of(like) for event in one_side(before, at))
        for step in range(case.step - SERIES_STEPS, case.step + SERIES_STEPS + 1):
            for record, digests in side.calls(step, like)[nth : nth + 1]:
                for slot, digest in _named(record, digests, value.slot.name):
                    found[at].update((step, x) for x in _numbers(slot, digest)[item : item + 1])
    return found if all(case.step in each for each in found) else None


def _numbers(slot: Slot, digest: int) -> list[float]:
    found: Iterable[float | str | None]
    if slot.role is Role.TENSOR:
        found = [recover(digest, slot.dtype, slot.shape)]
    else:
        found = _NUMBER.findall(slot.text) or [number_in(slot, digest)]
    numbers = (float(each) for each in found if each is not None)
    return [number for number in numbers if math.isfinite(number)]


def past_of(case: Case, record: Record, both: Values) -> tuple[str, bool]:
    """How a value that differs after a resume went before, and whether both runs have had it."""
    original, restored = case.original, case.restored
    ours, theirs = case.of(original, both), case.of(restored, both)
    if ours is None or theirs is None:
        return "", False
    slips = {
        case.step + 1: "as if it had stepped once too often",
        case.step - 1: "as if it had missed a step",
    }
    rewound = original.first + case.step - restored.first
    for step, how in [(rewound, "as if it had started over"), *slips.items()]:
        then = _digests(original, step, record, ours.slot.name)
        if theirs.digest in then and ours.digest not in then:
            had = f"the value that {original.name} had at step {step}"
            return f" {restored.name} has {had}, {how}.", True
    before = _digests(original, original.first, record, ours.slot.name)
    if before and ours.digest not in before:
        return f" In {original.name} it has changed since step {original.first}.", False
    return "", False


def _digests(side: History, step: int, like: Record, name: str) -> set[int]:
    return {
        digest
        for record, digests in side.calls(step, like)
        for _, digest in _named(record, digests, name)
    }


def _named(record: Record, digests: list[int], name: str) -> list[tuple[Slot, int]]:
    slots = zip((*record.inputs, *record.outputs), digests, strict=True)
    return [(slot, digest) for slot, digest in slots if slot.name == name]
