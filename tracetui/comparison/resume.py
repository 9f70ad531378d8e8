"""Find the step of the original run that a resumed run starts from."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import count

import numpy as np

from tracetui.store.reading.reader import RankTrace
from tracetui.trace.digest import recover
from tracetui.trace.errors import DamagedStep
from tracetui.trace.records import STATE_KINDS, Kind, Level, Phase, Record, Role, Step

from .plans import Plans

# A longer trace is not read whole: only the steps at which a checkpoint was likely saved.
MOST_DIGESTS_READ = 2_000_000
MOST_STEPS_READ = 5_000
FEWEST_STEPS_READ = 100

Name = tuple[str | None, str, str]  # module, tensor, slot
Fact = tuple[Name, int]


@dataclass(frozen=True)
class Resume:
    offset: int = 0  # B's step number plus this is A's
    by_batches: bool = False  # no weights matched, so this is a guess


@dataclass(frozen=True)
class _Moment:
    """What a run holds as a step begins, and what it then feeds the model."""

    step: int
    learned: frozenset[Fact]  # weights and optimizer state
    other: frozenset[Fact]  # buffers and the loss scale
    inputs: tuple[int, ...]


def find_resume(a: RankTrace, b: RankTrace) -> Resume:
    if not (len(a.index) and len(b.index)) or _numbered_by_hand(a, b) or _numbered_by_hand(b, a):
        return Resume()
    if a.index["rollups"][0, Level.STEP] == b.index["rollups"][0, Level.STEP]:
        return Resume(int(a.index["step"][0] - b.index["step"][0]))
    for original, resumed, sign in (a, b, 1), (b, a, -1):
        found = _search(original, resumed)
        if found is not None:
            return Resume(sign * found.offset, found.by_batches)
    return Resume()


def _numbered_by_hand(resumed: RankTrace, other: RankTrace) -> bool:
    start = resumed.header.first_step
    if start is None:
        return False
    return other.header.first_step is not None or 0 < start <= other.index["step"][-1] + 1


def steps_worth_reading(original: RankTrace, resumed: RankTrace, most: int) -> list[int]:
    """The steps that `resumed` may start at, in order: all of them, or the likeliest."""
    first, stop = int(original.index["step"][0]), _stop(original) + 1
    if stop - first <= most:
        return list(range(first, stop))
    start = int(resumed.index["step"][0])
    likely = {start, stop - 1, stop - 1 - _stop(resumed) + start}
    likely.update(range(first, first + most // 4))
    # Where the resumed run's first step ends just as one of the original's did.
    same = np.flatnonzero(original.index["state"] == resumed.index["state"][0])[:8]
    likely.update(original.index["step"][same].tolist())
    likely.update(first + updates for updates in _updates_counted(resumed))
    intervals = (base * 10**power for power in count() for base in (1, 5))
    interval = next(each for each in intervals if (stop - first) // each <= most // 4)
    likely.update(range(first - first % interval, stop, interval))
    # The step after each, since two equal batches in a row can align the runs too.
    return sorted(
        {step + ahead for step in likely for ahead in (0, 1) if first <= step + ahead < stop}
    )


def _updates_counted(trace: RankTrace) -> Iterator[int]:
    """Adam and its kin keep the count in their state."""
    with suppress(DamagedStep):
        step = trace.read(int(trace.index["step"][0]))
        for (_, _, slot), at, _ in _Plan(step.records).starting:
            for dtype in ("float32", "float64") if slot == "step" else ():
                number = recover(int(step.digests[at]), dtype, ())
                if number is not None and 0 < number < 2**53:
                    yield int(number)
                    return


def _search(original: RankTrace, resumed: RankTrace) -> Resume | None:
    ahead = _moments(resumed, resumed.index["step"][0] + np.arange(2))
    start, second = next(ahead, None), next(ahead, None)
    first = next(_moments(original, original.index["step"][:1]), None)
    if start is None or first is None:
        return None

    def score(moment: _Moment) -> tuple[int, bool, int]:
        same_inputs = bool(start.inputs) and moment.inputs == start.inputs
        return len(moment.learned & start.learned), same_inputs, len(moment.other & start.other)

    perfect = (len(start.learned), bool(start.inputs), len(start.other))
    best, best_score = first, score(first)
    if best_score == perfect:
        return Resume(first.step - start.step)
    most = MOST_DIGESTS_READ // (len(first.learned) + len(first.other) + 1)
    if len(original.index) == len(resumed.index) and _is_long(original):
        most = 0  # two runs of one length are hardly an original and its continuation
    most = min(max(most, FEWEST_STEPS_READ), MOST_STEPS_READ)
    previous, by_batches = first, None
    for moment in _moments(original, steps_worth_reading(original, resumed, most)[1:]):
        if (found := score(moment))[0] and found > best_score:
            best, best_score = moment, found
            if best_score == perfect:
                break
        inputs = (start.inputs, second.inputs if second else ())
        follows = moment.step == previous.step + 1 and all(inputs)
        if by_batches is None and follows and (previous.inputs, moment.inputs) == inputs:
            by_batches = previous
        previous = moment
    if best is not first:
        return Resume(best.step - start.step)
    if by_batches is None or by_batches is first:
        return None
    # With the seeded weights still in place, only its length tells a failed load from a new run.
    offset = by_batches.step - start.step
    ends_alike = _stop(resumed) + offset == _stop(original)
    return Resume(offset, by_batches=True) if ends_alike or not best_score[0] else None


def _is_long(trace: RankTrace) -> bool:
    return len(trace.index) > 5 * FEWEST_STEPS_READ


def _stop(trace: RankTrace) -> int:
    """The step after the last complete one, or the first if none is complete."""
    last = trace.last_step
    return int(trace.index["step"][0]) if last is None else last + 1


class _Plan:
    """Where in a layout the state and the model's first inputs are."""

    def __init__(self, records: tuple[Record, ...]) -> None:
        self.starting: list[tuple[Name, int, bool]] = []  # and whether it is learned
        self.ending: list[tuple[Name, int, bool]] = []
        self.inputs: list[int] | None = None
        at = 0
        for record in records:
            if record.kind is Kind.INPUT and self.inputs is None:
                slots = enumerate(record.inputs, at)
                self.inputs = [place for place, slot in slots if slot.role is Role.TENSOR]
            at += len(record.inputs)
            for place, slot in enumerate(record.outputs, at) if record.kind in STATE_KINDS else ():
                is_weight = slot.name == "parameter" or (slot.name == "value" and bool(slot.shape))
                found = self.starting if record.phase is Phase.INIT else self.ending
                name = record.module, record.name, slot.name
                found.append((name, place, is_weight or record.kind is Kind.OPTIMIZER_STATE))
            at += len(record.outputs)


def _moments(trace: RankTrace, numbers: Iterable[int]) -> Iterator[_Moment]:
    plans = Plans(_Plan)

    def read(number: int) -> tuple[Step, _Plan] | None:
        step = trace.get(number)
        return None if step is None else (step, plans.of(step))

    latest = None
    for number in map(int, numbers):
        is_first = number == trace.index["step"][0]
        before = latest if latest and latest[0].number == number - 1 else read(number - 1)
        latest = read(number)
        holder = latest if is_first else before
        if holder is None or not (is_first or holder[0].complete):
            continue
        state = holder[1].starting if is_first else holder[1].ending
        digests = holder[0].digests[[at for _, at, _ in state]].tolist()
        facts = [
            ((name, d), learned and d) for (name, _, learned), d in zip(state, digests, strict=True)
        ]
        yield _Moment(
            number,
            frozenset(fact for fact, learned in facts if learned),
            frozenset(fact for fact, learned in facts if not learned),
            tuple(latest[0].digests[latest[1].inputs or []].tolist()) if latest else (),
        )
