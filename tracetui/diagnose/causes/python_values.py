"""A number or a tensor from Python or NumPy differs, and no global generator explains it."""

from tracetui.comparison.step.origin import OriginKind
from tracetui.report.summary import Cause
from tracetui.trace.records import Record, number_in

from ..result import CauseKind, Confidence
from .arguments import changes_words, differing_numbers, same_value
from .case import Case, name_of
from .data import any_source, hash_seed
from .history import History
from .over_time import Series, past_of, series_of
from .series import LEAST_FOR_A_CURVE, are_in_step, is_schedule, looks_typed

_SUSPECTS = "a generator object or a clock"
_SEEDING = "rng = np.random.default_rng(0)  # or random.Random(0)"
_SAME_OR_SEEDED = "Give both runs the same constants, and every generator object a seed."


def from_python(case: Case) -> Cause | None:
    record = case.record
    if record.name != "aten.lift_fresh" or case.origin.birth is not OriginKind.COMPUTED:
        return None
    lead = f"A tensor made from Python or NumPy values at {record.source} differs."
    story = hash_seed(case)
    if case.is_forward and (story is not None or not record.nested):
        story = story or any_source(case)
        evidence = f"{lead} {story.evidence}"
        return Cause(CauseKind.DATA, Confidence.LIKELY, evidence, story.fix, story.snippet)
    if case.resumed and case.step == case.restored.first:
        return _not_restored(lead)
    a = case.sides[0]
    now, following = _made(case, a, case.step), _made(case, a, case.step + 1)
    if case.step == case.original.first and following and following != now:
        return _unseeded(f"{lead} It does so from the first step on, and is new in each step")
    return None


def drawn_number(case: Case) -> Cause | None:
    """A Python number that is no constant, schedule or hyperparameter."""
    changes = differing_numbers(case)
    series = series_of(case, changes[0]) if changes else None
    if series is None or _is_hyperparameter(case, series):
        return None
    record, both = (case.entry or case.origin.pair).record, changes[0]
    lead = changes_words(record, changes)
    if case.resumed:
        is_lost = _is_erratic(case, series) and not past_of(case, record, both)[1]
        return _not_restored(lead) if is_lost and case.step == case.restored.first else None
    if min(map(len, series)) == 1:
        if any(looks_typed(each[case.step]) for each in series):
            return None
        doubt = "No other step holds this call, so it may be a constant, or come from"
        fix = f"{_SAME_OR_SEEDED} To tell which, record several steps at this level."
        evidence = f"{lead} {doubt} {_SUSPECTS}."
        return Cause(CauseKind.CONFIG, Confidence.LIKELY, evidence, fix, same_value(record, both))
    if not _is_erratic(case, series):
        return None
    if (taken := _taken_from_a_tensor(case)) is not None:
        evidence = (
            f"{lead} It changes from step to step. It may be computed, with a constant that "
            f"differs, from the number that was read at {taken.source}, or come from {_SUSPECTS}."
        )
        snippet = f"# {record.source}: compute {name_of(both)} alike in both runs\n{_SEEDING}"
        return Cause(CauseKind.CONFIG, Confidence.LIKELY, evidence, _SAME_OR_SEEDED, snippet)
    if min(map(len, series)) < LEAST_FOR_A_CURVE:
        lead += " It is new in each step (too few are recorded to rule out a schedule)"
    else:
        lead += " It changes irregularly from step to step"
    # A number from a short list, such as a shift, is often equal by chance.
    if any(step < case.step and not looks_typed(x) for step, x in series[0].items()):
        evidence = (
            f"{lead}, and was equal before step {case.step}. Suspect a generator object that one "
            "run drew more from. Those are not recorded."
        )
        fix = "Give each use a generator of its own."
        return Cause(CauseKind.RNG, Confidence.LIKELY, evidence, fix, _SEEDING)
    return _unseeded(lead)


def _is_erratic(case: Case, series: tuple[Series, Series]) -> bool:
    ours, theirs = (list(each.values()) for each in series)
    # One run that holds still, or follows the other, has another setting: say, of a range.
    steps = [step for step in series[0] if step >= case.step and step in series[1]]
    since = [[each[step] for step in steps] for each in series]
    if any(len(each) > 1 and len(set(each)) == 1 for each in since) or are_in_step(*since):
        return False
    if min(len(ours), len(theirs)) < LEAST_FOR_A_CURVE and all(map(looks_typed, ours + theirs)):
        return False
    return not (is_schedule(ours) and is_schedule(theirs))


def _is_hyperparameter(case: Case, series: tuple[Series, Series]) -> bool:
    now = [abs(each[case.step]) for each in series]
    return any(
        [number_in(value.slot, value.digest) for value in both] == now
        for both in case.diff.hyperparameter_changes()
    )


def _taken_from_a_tensor(case: Case) -> Record | None:
    """An `.item()` before the origin. What Python computes from it is new in each step too."""
    for pair in reversed(case.before):
        record = pair.record
        if record.name == "aten._local_scalar_dense" and record.phase is case.record.phase:
            numbers = (number_in(v.slot, v.digest) for v in pair.event.values if v.is_output)
            if any(isinstance(number, float) and not number.is_integer() for number in numbers):
                return record
    return None


def _unseeded(lead: str) -> Cause:
    evidence = f"{lead}, so suspect {_SUSPECTS}. Those are not recorded."
    fix = "Give every generator object a seed, and compute nothing from the time."
    return Cause(CauseKind.RNG, Confidence.LIKELY, evidence, fix, _SEEDING)


def _not_restored(lead: str) -> Cause:
    return Cause(
        CauseKind.STATE,
        Confidence.LIKELY,
        f"{lead} It differs from the resume on, so suspect an object that was not restored.",
        "Save whatever these values come from, such as a list or a NumPy generator.",
        'checkpoint["numpy"] = rng.bit_generator.state  # when saving\n'
        'rng.bit_generator.state = checkpoint["numpy"]  # on resume',
    )


def _made(case: Case, side: History, step: int) -> list[list[int]]:
    place = case.record.name, case.record.source
    return [digests for r, digests in side.records(step) if (r.name, r.source) == place]
