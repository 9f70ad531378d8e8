"""Find the step of the original run that a resumed run starts from."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from tracetui.store.reading.reader import RankTrace
from tracetui.trace.digest import recover
from tracetui.trace.metadata import Header
from tracetui.trace.records import STATE_KINDS, Kind, Level, Phase, Record, Role, Step
from tracetui.trace.vocabulary import SlotName

from .step.events import Plans, lacks_state

# A longer trace is not read whole: only the steps at which a checkpoint was likely saved.
MOST_DIGESTS_READ = 2_000_000
MOST_STEPS_READ = 5_000
FEWEST_STEPS_READ = 100

_Name = tuple[str | None, str, str]  # module, tensor, slot
_NamedDigest = tuple[_Name, int]


@dataclass(frozen=True)
class Resume:
    offset: int = 0  # B's step number plus this is A's
    by_batches: bool = False  # no weights matched, so this is a guess


@dataclass(frozen=True)
class Moment:
    """What a run holds as a step begins, and what it then feeds the model."""

    step: int
    learned: frozenset[_NamedDigest]  # weights and optimizer state
    other: frozenset[_NamedDigest]  # buffers and the loss scale
    inputs: tuple[int, ...]
    losses: tuple[int, ...] = ()
    saved: frozenset[int] | None = None  # where --every left the state unread: its checkpoint

    def score(self, other: "Moment") -> tuple[int, bool, int]:
        """How much of this the other has too. Tuples compare so that the weights count most."""
        same_inputs = bool(self.inputs) and other.inputs == self.inputs
        if other.saved is not None:
            if same_inputs and self.losses and other.losses == self.losses:
                return self.perfect_score
            return sum(digest in other.saved for _, digest in self.learned), same_inputs, 0
        return len(other.learned & self.learned), same_inputs, len(other.other & self.other)

    @property
    def perfect_score(self) -> tuple[int, bool, int]:
        return len(self.learned), bool(self.inputs), len(self.other)


def find_resume(a: RankTrace, b: RankTrace) -> Resume:
    is_empty = not (len(a.index) and len(b.index))
    if is_empty or numbered_by_hand(a.header, b) or numbered_by_hand(b.header, a):
        return Resume()
    if a.index["rollups"][0, Level.STEP] == b.index["rollups"][0, Level.STEP]:
        return Resume(int(a.index["step"][0] - b.index["step"][0]))
    for original, resumed, sign in (a, b, 1), (b, a, -1):
        if found := _search(original, resumed):
            return Resume(sign * found.offset, found.by_batches)
    return Resume()


def numbered_by_hand(resumed: Header, other: RankTrace) -> bool:
    """Whether --first-step has given this run the other's step numbers."""
    start = resumed.first_step
    if start is None:
        return False
    return other.header.first_step is not None or 0 < start <= other.index["step"][-1] + 1


def steps_worth_reading(original: RankTrace, resumed: RankTrace, most: int) -> list[int]:
    start, state = int(resumed.index["step"][0]), int(resumed.index["state"][0])
    likely = start, _stop(original) - _stop(resumed) + start
    return candidate_steps(original, resumed.get(start), state, most, likely)


def candidate_steps(
    original: RankTrace,
    first_step: Step | None,
    state_hash: int,
    most: int,
    also: Iterable[int] = (),
) -> list[int]:
    """The steps at which a run with this first step may resume: all of them, or the likeliest."""
    first, stop = int(original.index["step"][0]), _stop(original) + 1
    if stop - first <= most:
        return list(range(first, stop))
    likely = {stop - 1, *also}
    likely.update(range(first, first + most // 4))
    # Where the resumed run's first step ends just as one of the original's did.
    same = np.flatnonzero(original.index["state"] == np.uint64(state_hash))[:8]
    likely.update(original.index["step"][same].tolist())
    if first_step and (updates := _updates_counted(first_step)) is not None:
        likely.add(first + updates)
    intervals = (base * 10**power for power in count() for base in (1, 5))
    interval = next(each for each in intervals if (stop - first) // each <= most // 4)
    likely.update(range(first - first % interval, stop, interval))
    # The step after each, since two equal batches in a row can align the runs too.
    likely |= {step + 1 for step in likely}
    return sorted(step for step in likely if first <= step < stop)


def _updates_counted(step: Step) -> int | None:
    """Adam and optimizers like it keep the count in their state."""
    for (_, _, slot), at, _ in _StatePositions(step.records).starting:
        for dtype in ("float32", "float64") if slot == "step" else ():
            number = recover(int(step.digests[at]), dtype, ())
            if number is not None and 0 < number < 2**53:
                return int(number)
    return None


def most_steps_read(first: Moment) -> int:
    """How many steps of a run that starts so are searched."""
    most = MOST_DIGESTS_READ // (len(first.learned) + len(first.other) + 1)
    return min(max(most, FEWEST_STEPS_READ), MOST_STEPS_READ)


def best_match(
    start: Moment, first: Moment, later: Iterable[Moment], second_inputs: tuple[int, ...] = ()
) -> tuple[Moment, Moment | None]:
    """Of a run's moments, the one most like `start`, and the first with its two first inputs."""
    best, best_score = first, start.score(first)
    previous, by_batches, inputs = first, None, (start.inputs, second_inputs)
    trained = {digest for _, digest in start.learned} - {digest for _, digest in first.learned}
    for moment in later:
        # A checkpoint is matched without names, so frozen weights alone must not decide.
        if moment.saved and trained.isdisjoint(moment.saved):
            moment = replace(moment, saved=frozenset())
        if (score := start.score(moment))[0] and score > best_score:
            best, best_score = moment, score
            if best_score == start.perfect_score:
                break
        follows = moment.step == previous.step + 1 and all(inputs)
        if by_batches is None and follows and (previous.inputs, moment.inputs) == inputs:
            by_batches = previous
        previous = moment
    return best, by_batches


def _search(original: RankTrace, resumed: RankTrace) -> Resume | None:
    ahead = moments(resumed, resumed.index["step"][0] + np.arange(2))
    start, second = next(ahead, None), next(ahead, None)
    first = next(moments(original, original.index["step"][:1]), None)
    if start is None or first is None:
        return None
    if start.score(first) == start.perfect_score:
        return Resume(first.step - start.step)
    most = most_steps_read(first)
    if len(original.index) == len(resumed.index) > 5 * FEWEST_STEPS_READ:
        most = FEWEST_STEPS_READ  # long runs of one length are hardly a run and its continuation
    later = moments(original, steps_worth_reading(original, resumed, most)[1:])
    best, by_batches = best_match(start, first, later, second.inputs if second else ())
    if best is not first:
        return Resume(best.step - start.step)
    if by_batches is None or by_batches is first:
        return None
    # With the seeded weights still in place, only its length tells a failed load from a new run.
    offset = by_batches.step - start.step
    ends_alike = _stop(resumed) + offset == _stop(original)
    return Resume(offset, by_batches=True) if ends_alike or not start.score(first)[0] else None


def _stop(trace: RankTrace) -> int:
    """The step after the last complete one, or the first if none is complete."""
    last = trace.last_step
    return int(trace.index["step"][0]) if last is None else last + 1


class _StatePositions:
    """Where in a layout the state and the model's first inputs are."""

    def __init__(self, records: tuple[Record, ...]) -> None:
        self.starting: list[tuple[_Name, int, bool]] = []  # and whether it is learned
        self.ending: list[tuple[_Name, int, bool]] = []
        self.inputs: list[int] | None = None
        self.losses: list[int] = []
        self.saves: list[tuple[int, int]] = []  # each tensor's, after that of the step it precedes
        at = 0
        for record in records:
            outputs = range(at + len(record.inputs), at + len(record.inputs) + len(record.outputs))
            if record.kind is Kind.LOSS:
                self.losses += outputs
            for place, slot in enumerate(record.inputs, at) if record.kind is Kind.SAVE else ():
                self.saves += [(place, each) for each in outputs if slot.name == SlotName.UPDATES]
            if record.kind is Kind.INPUT and self.inputs is None:
                slots = enumerate(record.inputs, at)
                self.inputs = [place for place, slot in slots if slot.role is Role.TENSOR]
            at += len(record.inputs)
            for place, slot in enumerate(record.outputs, at) if record.kind in STATE_KINDS else ():
                is_tensor_value = slot.name == SlotName.VALUE and bool(slot.shape)
                is_weight = slot.name == SlotName.PARAMETER or is_tensor_value
                found = self.starting if record.phase is Phase.INIT else self.ending
                name = record.module, record.name, slot.name
                found.append((name, place, is_weight or record.kind is Kind.OPTIMIZER_STATE))
            at += len(record.outputs)


_POSITIONS = Plans(_StatePositions)


def start_of(step: Step) -> Moment:
    """How a run begins, from its first step."""
    return _moment(step.number, step, _POSITIONS.of(step).starting, step)


def end_of(step: Step, following: Step | None = None) -> Moment:
    """What a step leaves to the next one."""
    return _moment(step.number + 1, step, _POSITIONS.of(step).ending, following)


def moments(trace: RankTrace, numbers: Iterable[int]) -> Iterator[Moment]:
    """At the start of each of these steps, leaving out what cannot be read."""
    step = None
    for number in map(int, numbers):
        before = step if step and step.number == number - 1 else trace.get(number - 1)
        step = trace.get(number)
        if step and number == trace.index["step"][0]:
            yield start_of(step)
        elif before and before.complete:
            yield end_of(before, step)


def _moment(
    number: int, holder: Step, state: list[tuple[_Name, int, bool]], step: Step | None
) -> Moment:
    digests = holder.digests[[at for _, at, _ in state]].tolist()
    # Zeros say nothing about how far a run has come.
    found = [((name, d), learns and d) for (name, _, learns), d in zip(state, digests, strict=True)]
    learned = frozenset(each for each, is_learned in found if is_learned)
    other = frozenset(each for each, is_learned in found if not is_learned)
    if step is None:
        return Moment(number, learned, other, ())
    places, bits = _POSITIONS.of(step), step.digests
    inputs, losses = (tuple(bits[each].tolist()) for each in (places.inputs or [], places.losses))
    saved = None
    if not state and lacks_state(holder):
        saved = frozenset(int(bits[at]) for before, at in places.saves if bits[before] == number)
    return Moment(number, learned, other, inputs, losses, saved)
