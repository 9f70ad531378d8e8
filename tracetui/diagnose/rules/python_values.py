"""A number or a tensor from Python or NumPy differs, and no global generator explains it."""

from enum import Enum

from tracetui.trace.records import Kind, Record, number_in

from ..arguments import Series, differing_numbers, earlier_value, is_an_option, series_of
from ..batches import unknown_source
from ..facts import FROM_PYTHON, Facts
from ..ranking import Directness, Specificity, rule
from ..result import CauseKind, Evidence, Explanation, likely, shown_if
from ..series import LEAST_FOR_A_CURVE, are_proportional, is_round, is_schedule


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
    return shown_if(
        is_exact,
        CauseKind.CONFIG,
        differ,
        Evidence("argument-set-differently", record, change=changes[0]),
    )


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
        return likely(
            CauseKind.CONFIG,
            differ,
            Evidence("argument-set-differently", record, change=changes[0], may_be_drawn=True),
        )
    if not _is_erratic(facts, series):
        return None
    if (item := _last_item_call(facts)) is not None:
        return likely(
            CauseKind.CONFIG,
            differ,
            Evidence("may-follow-a-tensor", record, change=changes[0], read_by=item),
        )
    variation = Variation.TOO_FEW_STEPS if steps < LEAST_FOR_A_CURVE else Variation.IRREGULAR
    # A number from a short list, such as a shift, is often equal by chance.
    was_equal = any(step < facts.step and not is_round(x) for step, x in series[0].items())
    return likely(
        CauseKind.RNG,
        differ,
        Evidence(
            "new-in-each-step", variation=variation, equal_before=facts.step if was_equal else None
        ),
    )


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
    now = [abs(each[facts.step]) for each in series]
    return any(
        [number_in(value.slot, value.digest) for value in both] == now
        for both in facts.diff.hyperparameter_changes()
    )


def _last_item_call(facts: Facts) -> Record | None:
    """An `.item()` before the origin. What Python computes from it is new in each step too."""
    for pair in reversed(facts.before):
        record = pair.record
        if record.name == "aten._local_scalar_dense" and record.phase is facts.record.phase:
            numbers = (number_in(v.slot, v.digest) for v in pair.event.values if v.is_output)
            if any(isinstance(number, float) and not number.is_integer() for number in numbers):
                return record
    return None


def _is_made_in_python(facts: Facts) -> bool:
    return facts.is_computed and facts.record.name == FROM_PYTHON


@rule("python-tensor", Directness.SURROUNDINGS, Specificity.MANY_FAULTS, _is_made_in_python)
def python_tensor(facts: Facts) -> Explanation | None:
    record, made = facts.record, Evidence("tensor-from-python", facts.record)
    if facts.is_forward and facts.hash_seed:
        return likely(CauseKind.DATA, made, Evidence("hash-seed-differs", setting=facts.hash_seed))
    if facts.is_forward and not record.nested:
        return likely(CauseKind.DATA, made, unknown_source(facts))
    if facts.is_resumed and facts.step == facts.restored.first:
        return likely(CauseKind.STATE, made, Evidence("object-not-restored"))
    line = record.name, record.source
    now, following = (
        [
            digests
            for each, digests in facts.sides[0].records(at)
            if (each.name, each.source) == line
        ]
        for at in (facts.step, facts.step + 1)
    )
    if facts.step == facts.original.first and following and following != now:
        return likely(
            CauseKind.RNG, made, Evidence("new-in-each-step", variation=Variation.NEW_TENSOR)
        )
    return None
