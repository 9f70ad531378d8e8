"""Find which step of the golden trace a running step corresponds to."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tracetui.store.reading.reader import RankTrace
from tracetui.trace.errors import DamagedStep
from tracetui.trace.records import STATE_KINDS, Kind, Phase, Record, Role, Step

LAYOUTS_KEPT = 8


class CannotAlign(Exception):
    """The message says why, as the end of a sentence."""


@dataclass(frozen=True)
class _Moment:
    """What a run holds as a step begins, and what it then feeds the model."""

    step: int
    state: frozenset[int]
    inputs: tuple[int, ...]

    def likeness(self, other: "_Moment") -> tuple[int, bool]:
        return len(self.state & other.state), self.inputs == other.inputs


class Alignment:
    def __init__(self, golden: RankTrace, first_step: int | None) -> None:
        self._golden = golden
        self._first_step = first_step
        self._offset: int | None = None
        self._awaited: _Moment | None = None  # the golden run is the resumed one, and starts here

    def golden_step(self, step: Step, state_hash: int) -> int | None:
        """Call with every step in turn. None until the run reaches the golden trace's start."""
        if self._offset is None and self._awaited is None:
            self._offset = self._find_offset(step, state_hash)
        if self._offset is not None:
            return step.number + self._offset
        assert self._awaited is not None
        if self._awaited.state <= _state(step, _places(step.records).closing):
            self._offset = self._awaited.step - step.number - 1
        return None

    def _find_offset(self, step: Step, state_hash: int) -> int | None:
        golden = self._golden
        numbers = golden.index["step"]
        if self._first_step is not None and (self._first_step or golden.header.first_step):
            return 0
        try:
            opening = golden.read(int(numbers[0]))
        except DamagedStep:
            opening = None
        ours = _starting(step)
        perfect = ours.likeness(ours)
        best = theirs = None if opening is None else _starting(opening)
        if theirs is not None and ours.likeness(theirs) == perfect:
            return theirs.step - step.number

        # A faithful resume ends its first step as the golden run did, and the index shows where.
        alike = numbers[golden.index["state"] == state_hash].tolist()
        is_whole = opening is not None and not golden.damage
        for moment in self._moments([*alike, *numbers[1:].tolist(), int(numbers[-1]) + 1]):
            if moment is None:
                is_whole = False
            elif ours.likeness(moment) == perfect:
                return moment.step - step.number
            elif best is None or ours.likeness(moment)[0] > ours.likeness(best)[0]:
                best = moment
        if not is_whole or opening is None or best is None:
            raise CannotAlign("it is damaged where this run may start")
        if best is not theirs:
            return best.step - step.number
        if _has_trained(step) and not _has_trained(opening):
            raise CannotAlign("this run resumes from a state that is not in it; give --first-step")
        if golden.header.first_step:
            return 0
        if _has_trained(opening) and not _has_trained(step):
            self._awaited = best
            return None
        return best.step - step.number

    def _moments(self, numbers: list[int]) -> Iterator[_Moment | None]:
        """None stands for a damaged step."""
        # Steps of one structure share their tuple of records, so a long run is walked once.
        known: dict[int, tuple[Step, _Places]] = {}

        def places(step: Step) -> _Places:
            if id(step.records) not in known:
                if len(known) >= LAYOUTS_KEPT:
                    known.clear()
                known[id(step.records)] = step, _places(step.records)
            return known[id(step.records)][1]

        for number in numbers:
            try:
                before = self._golden.read(number - 1)
            except KeyError:
                continue
            except DamagedStep:
                yield None
                continue
            try:
                step = self._golden.read(number)
                inputs = tuple(step.digests[places(step).inputs].tolist())
            except (KeyError, DamagedStep):
                inputs = ()
            yield _Moment(number, _state(before, places(before).closing), inputs)


def _starting(step: Step) -> _Moment:
    places = _places(step.records)
    inputs = tuple(step.digests[places.inputs].tolist())
    return _Moment(step.number, _state(step, places.starting), inputs)


def _has_trained(first: Step) -> bool:
    return any(
        record.kind is Kind.OPTIMIZER_STATE and record.phase is Phase.INIT and record.outputs
        for record in first.records
    )


class _Places(NamedTuple):
    """Where in a step's digests each of these lies."""

    starting: list[int]
    closing: list[int]
    inputs: list[int]  # of the first call


def _places(records: tuple[Record, ...]) -> _Places:
    places, at, has_call = _Places([], [], []), 0, False
    for record in records:
        if record.kind is Kind.INPUT and not has_call:
            has_call = True
            inputs = enumerate(record.inputs, at)
            places.inputs.extend(i for i, slot in inputs if slot.role is Role.TENSOR)
        at += len(record.inputs)
        if record.kind in STATE_KINDS:
            state = places.starting if record.phase is Phase.INIT else places.closing
            outputs = enumerate(record.outputs, at)
            state.extend(i for i, slot in outputs if not slot.name.startswith("unsaved"))
        at += len(record.outputs)
    return places


def _state(step: Step, places: list[int]) -> frozenset[int]:
    """Without the zeros, which say nothing about where a run stands."""
    return frozenset(step.digests[places].tolist()) - {0}
