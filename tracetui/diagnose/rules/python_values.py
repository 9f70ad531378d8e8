"""A number or a tensor from Python or NumPy differs, and no global generator explains it."""

import math
import re
from collections.abc import Iterable, Sequence
from enum import Enum
from itertools import groupby, pairwise
from statistics import median

import numpy as np

from tracetui.comparison.step.align import Values, one_side
from tracetui.trace.digest import recover
from tracetui.trace.records import Kind, Record, Role, Slot, number_in

from ..arguments import differing_numbers, earlier_value, is_an_option, named_slots
from ..facts import FROM_PYTHON, Facts, call_site
from ..ranking import Directness, Specificity, rule
from ..result import CauseKind, Evidence, Explanation, likely, shown_if
from ..sources import are_all_seen, live_generators
from .data import last_suspects

LEAST_FOR_A_CURVE = 4
# Far below a clock's jitter, and far above what a formula loses by cancellation.
_SLACK = 1e-4
SERIES_STEPS = 15  # on each side of the origin
_NUMBER = re.compile(r"(?<![\w.])-?\d+(?:\.\d*)?(?:e[-+]?\d+)?")

Series = dict[int, float]  # by step, in order


class Variation(str, Enum):
    IRREGULAR = "irregular"
    TOO_FEW_STEPS = "too-few-steps"  # to rule out a schedule
    NEW_TENSOR = "new-tensor"  # in each step, and different from the first on


@rule("argument", Directness.ARGUMENT, Specificity.ANY_FAULT, differing_numbers)
def argument(facts: Facts) -> Explanation:
    changes, record = differing_numbers(facts), facts.call.record
    differ = Evidence("arguments-differ", record, changes=changes)
    # A module's arguments need not be what changed its result.
    is_exact = record.kind is Kind.OP and facts.place.inputs_match
    if earlier := earlier_value(facts, record, changes[0]):
        evidence = differ, earlier, Evidence("counter-not-restored")
        return shown_if(is_exact and earlier.data["slip"], CauseKind.STATE, *evidence)
    if facts.is_resumed and not is_an_option(changes[0]):
        return likely(CauseKind.STATE, differ, Evidence("counter-not-restored"))
    seen = Evidence("argument-set-differently", record, change=changes[0])
    return shown_if(is_exact, CauseKind.CONFIG, differ, seen)


@rule("drawn-number", Directness.ARGUMENT, Specificity.MANY_FAULTS, differing_numbers)
def drawn_number(facts: Facts) -> Explanation | None:
    """A Python number that is no constant, schedule or hyperparameter."""
    changes, record = differing_numbers(facts), facts.call.record
    series = series_of(facts, changes[0])
    if series is None or _is_hyperparameter(facts, series):
        return None
    differ, steps = Evidence("arguments-differ", record, changes=changes), min(map(len, series))
    if facts.is_resumed:
        earlier = earlier_value(facts, record, changes[0])
        is_lost = _is_erratic(facts, series) and not (earlier and earlier.data["slip"])
        if is_lost and facts.step == facts.restored.first:
            return likely(CauseKind.STATE, differ, Evidence("object-not-restored"))
        return None
    if steps == 1:
        if any(is_round(each[facts.step]) for each in series):
            return None
        has_objects = bool(live_generators(facts)) or not are_all_seen(facts)
        seen = Evidence(
            "argument-set-differently",
            record,
            change=changes[0],
            may_be_drawn=has_objects,
            may_be_a_clock=not has_objects,
        )
        return likely(CauseKind.CONFIG, differ, seen)
    if not _is_erratic(facts, series):
        return None
    if (item := _last_item_call(facts)) is not None:
        seen = Evidence("may-follow-a-tensor", record, change=changes[0], read_by=item)
        return likely(CauseKind.CONFIG, differ, seen)
    variation = Variation.TOO_FEW_STEPS if steps < LEAST_FOR_A_CURVE else Variation.IRREGULAR
    # A number from a short list, such as a shift, is often equal by chance.
    was_equal = any(step < facts.step and not is_round(x) for step, x in series[0].items())
    equal_before = facts.step if was_equal else None
    seen = Evidence("new-in-each-step", variation=variation, equal_before=equal_before)
    return likely(CauseKind.RNG, differ, seen)


def _is_erratic(facts: Facts, series: tuple[Series, Series]) -> bool:
    ours, theirs = (list(each.values()) for each in series)
    # One run that holds still, or follows the other, has another setting: say, of a range.
    steps = [step for step in series[0] if step >= facts.step and step in series[1]]
    since = [[each[step] for step in steps] for each in series]
    if any(len(each) > 1 and len(set(each)) == 1 for each in since) or are_proportional(*since):
        return False
    if min(len(ours), len(theirs)) < LEAST_FOR_A_CURVE and all(map(is_round, ours + theirs)):
        return False
    return not (is_schedule(ours) and is_schedule(theirs))


def _is_hyperparameter(facts: Facts, series: tuple[Series, Series]) -> bool:
    now, changes = [abs(each[facts.step]) for each in series], facts.diff.hyperparameter_changes()
    return any([number_in(value.slot, value.digest) for value in both] == now for both in changes)


def _last_item_call(facts: Facts) -> Record | None:
    """An `.item()` before the origin. What Python computes from it is new in each step too."""
    for pair in reversed(facts.before):
        record = pair.record
        if record.name == "aten._local_scalar_dense" and record.phase is facts.record.phase:
            numbers = (number_in(v.slot, v.digest) for v in pair.event.values if v.is_output)
            if any(isinstance(number, float) and not number.is_integer() for number in numbers):
                return record
    return None


@rule("python-tensor", Directness.SURROUNDINGS, Specificity.MANY_FAULTS, lambda f: f.is_computed)
def python_tensor(facts: Facts) -> Explanation | None:
    record, made = facts.record, Evidence("tensor-from-python", facts.record)
    if record.name != FROM_PYTHON:
        return None
    if facts.is_forward and facts.hash_seed:
        return likely(CauseKind.DATA, made, Evidence("hash-seed-differs", setting=facts.hash_seed))
    if facts.is_forward and not record.nested:
        return likely(CauseKind.DATA, made, last_suspects(facts))
    if facts.is_resumed and facts.step == facts.restored.first:
        return likely(CauseKind.STATE, made, Evidence("object-not-restored"))
    line, a = (record.name, record.source), facts.sides[0]
    now, following = (
        [digests for each, digests in a.records(at) if (each.name, each.source) == line]
        for at in (facts.step, facts.step + 1)
    )
    if facts.step == facts.original.first and following and following != now:
        seen = Evidence("new-in-each-step", variation=Variation.NEW_TENSOR)
        return likely(CauseKind.RNG, made, seen)
    return None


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
            for call in side.calls(step, like)[nth : nth + 1]:
                for slot, digest in named_slots(call, value.slot.name):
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


def is_schedule(values: Sequence[float]) -> bool:
    """Whether it holds, repeats or bends smoothly. A clock rises too, but by uneven amounts."""
    levels = [value for value, _ in groupby(values)]
    if len(levels) == 1 or (len(levels) < len(values) and not _turns(_rises(levels), 0)):
        return True
    noise, rises = _noise(values), _rises(values)
    bends = _rises(rises)
    straight = [abs(bend) <= noise for bend in bends]
    if straight and (straight[0] or 3 * sum(straight) >= len(straight)):
        return True  # a linear warm-up, or straight lines with corners between them
    if len(values) < LEAST_FOR_A_CURVE:
        return False
    # Noise turns at two points in three, and so do its differences.
    most = (len(values) - 3) // 3
    is_smooth = all(_turns(each, noise) <= most for each in (rises, bends, _rises(bends)))
    return is_smooth or _repeats(values, noise) or are_proportional(values[1:-1], bends)


def are_proportional(ours: Sequence[float], theirs: Sequence[float]) -> bool:
    """Whether one is the other, scaled and shifted, as a cosine's bends are to the cosine."""
    if len(ours) < 3 or min(ours) == max(ours):
        return False
    low, high = ours.index(min(ours)), ours.index(max(ours))
    slope = (theirs[high] - theirs[low]) / (ours[high] - ours[low])
    noise = _noise(theirs)
    fitted = (theirs[low] + slope * (x - ours[low]) for x in ours)
    return all(abs(fit - y) <= noise for fit, y in zip(fitted, theirs, strict=True))


def is_round(value: float) -> bool:
    """Whether it has few digits, as a number that someone chose does."""
    return value == round(value) or math.isclose(value, float(f"{value:.4g}"), rel_tol=1e-7)


def _rises(values: Sequence[float]) -> list[float]:
    return [after - before for before, after in pairwise(values)]


def _turns(rises: Sequence[float], noise: float) -> int:
    signs = [rise > 0 for rise in rises if abs(rise) > noise]
    return sum(before != after for before, after in pairwise(signs))


def _repeats(values: Sequence[float], noise: float) -> bool:
    return any(
        all(abs(x - y) <= noise for x, y in zip(values, values[period:], strict=False))
        for period in range(2, len(values) // 2 + 1)
    )


def _noise(values: Sequence[float]) -> float:
    """What rounding can do to a difference of these."""
    with np.errstate(over="ignore"):
        is_single = all(value == float(np.float32(value)) for value in values)
    ulp = math.ulp(max(map(abs, values))) * (2**29 if is_single else 1)
    return max(8 * ulp, _SLACK * median(map(abs, _rises(values))))
