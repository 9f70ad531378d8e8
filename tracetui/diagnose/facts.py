"""What the cause rules know of the origin and the steps around it, worked out when first needed."""

import functools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from tracetui.comparison.rank import RankDiff
from tracetui.comparison.replays import ReplayMismatch
from tracetui.comparison.step.align import Pair, Values
from tracetui.comparison.step.events import Event, Value, events_of
from tracetui.comparison.step.judgement import StepDiff
from tracetui.comparison.step.origin import Origin, OriginKind
from tracetui.comparison.step.place import Place
from tracetui.store.reading.reader import RankTrace
from tracetui.trace.metadata import Guarantee, Setting
from tracetui.trace.records import Kind, Level, Phase, Record, Slot, Step
from tracetui.trace.vocabulary import RecordName, SlotName

from .hazards import values_of
from .result import SettingDifference

FROM_PYTHON = "aten.lift_fresh"  # the op that makes a tensor of Python or NumPy values
_NOT_ARGUMENTS = (SlotName.RNG, SlotName.GENERATOR_SEED, SlotName.DETERMINISTIC_MODE)
# No rule searches more steps than these, however long the run.
NEARBY_STEPS = 30
EARLIEST_STEPS = 200

P = ParamSpec("P")
T = TypeVar("T")
Recorded = tuple[Record, list[int]]  # with its digests


def slots_of(call: Recorded) -> Iterator[tuple[Slot, int]]:
    record, digests = call
    return zip((*record.inputs, *record.outputs), digests, strict=True)


def call_site(record: Record) -> Hashable:
    return record.kind, record.name, record.model, record.module, record.source


class History:
    """One run's steps, in A's numbering. One that is missing or damaged holds nothing."""

    def __init__(self, name: str, trace: RankTrace, offset: int) -> None:
        self.name, self.trace, self.offset = name, trace, offset
        self.first = int(trace.index["step"][0]) + offset
        self._contexts: dict[tuple[int, str], dict[str, Setting]] = {}
        self._calls: dict[tuple[int, Hashable], list[Recorded]] = {}

    def read(self, number: int) -> Step | None:
        return self.trace.get(number - self.offset)

    def events(self, number: int, wanted: Callable[[Record], bool]) -> list[Event]:
        step = self.read(number)
        return [] if step is None else events_of(self.trace, step, wanted)

    def records(self, number: int, kind: Kind | None = None) -> Iterator[Recorded]:
        """A step's records with their digests, which is far cheaper than its events."""
        if (step := self.read(number)) is None:
            return
        at = 0
        for record in step.records:
            start, at = at, at + len(record.inputs) + len(record.outputs)
            if kind is None or record.kind is kind:
                yield record, step.digests[start:at].tolist()

    def calls(self, number: int, like: Record) -> list[Recorded]:
        """What the same line of the same module did in that step."""
        site = call_site(like)
        if (number, site) not in self._calls:
            self._calls[number, site] = [c for c in self.records(number) if call_site(c[0]) == site]
        return self._calls[number, site]

    def context(self, number: int, name: str) -> dict[str, Setting]:
        if (number, name) not in self._contexts:
            held = self.records(number, Kind.CONTEXT)
            found = (values_of(record, digests) for record, digests in held if record.name == name)
            self._contexts[number, name] = next(found, {})
        return self._contexts[number, name]

    def generator(self, number: int, name: str) -> Setting:
        """The state of a global generator as this step began; None if that is not known."""
        return self.context(number, RecordName.RNG).get(name)

    def drew(self, number: int, name: str) -> bool:
        """Whether the generator advanced between this step's start and the next one's."""
        states = self.generator(number, name), self.generator(number + 1, name)
        return None not in states and states[0] != states[1]

    def has_every_op(self, number: int) -> bool:
        step = self.read(number)
        return step is not None and step.level is Level.KERNEL and not self.trace.header.only

    def around(self, number: int) -> list[int]:
        """The steps worth searching: the neighbours, nearest first, and the run's first ones."""
        near = [number + sign * gap for gap in range(1, NEARBY_STEPS) for sign in (-1, 1)]
        steps = dict.fromkeys([*near, *range(self.first, self.first + EARLIEST_STEPS)])
        return [step for step in steps if step != number and step >= self.first]


class Symptom(NamedTuple):
    """The first tensor that both runs have and that differs."""

    record: Record
    a: Value
    b: Value


@dataclass(frozen=True)
class Facts:
    rank: RankDiff
    diff: StepDiff  # of the origin's step
    origin: Origin
    place: Place
    settings: tuple[SettingDifference, ...]
    replay_mismatches: tuple[ReplayMismatch, ...]
    guarantee: Guarantee
    has_other_trainings: bool = False  # which a run that is ended early would spoil
    known: dict[object, Any] = field(default_factory=dict)  # the results of `@fact` functions

    @property
    def record(self) -> Record:
        return self.origin.pair.record

    @property
    def step(self) -> int:
        return self.diff.number

    def origin_is(self, *kinds: OriginKind) -> bool:
        return self.origin.kind in kinds

    @property
    def is_one_sided(self) -> bool:
        return self.origin.kind is OriginKind.ONE_SIDED

    @property
    def is_computed(self) -> bool:
        return self.origin.kind is OriginKind.COMPUTED

    @property
    def is_forward(self) -> bool:
        return self.record.phase in (Phase.DATA, Phase.FORWARD)

    @cached_property
    def is_resumed(self) -> bool:
        return self.rank.is_resumed

    @cached_property
    def sides(self) -> tuple[History, History]:
        return History("A", self.rank.a, 0), History("B", self.rank.b, self.rank.offset)

    @cached_property
    def original(self) -> History:
        return min(self.sides, key=lambda side: side.first)

    @cached_property
    def restored(self) -> History:
        """Of a resumed pair, the run that starts later."""
        return max(reversed(self.sides), key=lambda side: side.first)

    @cached_property
    def has_ops(self) -> bool:
        """Whether both runs recorded the ops around the origin."""
        return self.diff.level is Level.KERNEL and self.diff.covers(self.place.module)

    @cached_property
    def before(self) -> list[Pair]:
        return self.diff.pairs[: self.origin.pair.position]

    @cached_property
    def onward(self) -> list[Pair]:
        """The origin, and the rest of its step."""
        return self.diff.pairs[self.origin.pair.position :]

    @cached_property
    def entry(self) -> Pair | None:
        """The record that holds the origin's arguments."""
        pair = self.origin.pair
        if pair.record.kind is Kind.OUTPUT and self.place.module is not None:
            return self.diff.entry_of(pair)
        return pair if pair.record.kind is Kind.OP and pair.is_shared else None

    @property
    def call(self) -> Pair:
        return self.entry or self.origin.pair

    @cached_property
    def arguments(self) -> list[Values]:
        """The origin's scalars and flags that differ."""
        if (entry := self.entry) is None:
            return []
        added = {added_value(side, name) for side in (entry.a, entry.b) for name in _NOT_ARGUMENTS}
        return [(a, b) for a, b in entry.differing_arguments() if (a or b) not in added]

    @cached_property
    def symptom(self) -> Symptom | None:
        if self.origin_is(OriginKind.OBSERVED) and self.entry is not None:
            for a, b in self.entry.differing_tensors(outputs=False):
                return Symptom(self.entry.record, a, b)
        for pair in self.onward:
            for a, b in pair.differing:
                if a.is_tensor and (a.decides or b.decides):
                    return Symptom(pair.record, a, b)
        return None

    @property
    def is_in_labels(self) -> bool:
        """Whether the symptom is what a loss function takes as its labels."""
        return self.symptom is not None and self.symptom.a.slot.name in ("target", "targets")

    @property
    def hash_seed(self) -> SettingDifference | None:
        return self.setting("env.PYTHONHASHSEED")

    def setting(self, key: str) -> SettingDifference | None:
        """The fingerprint's entry, if the runs differ in it."""
        return next((each for each in self.settings if each.key == key), None)

    def value_in(self, side: History, both: Values) -> Value | None:
        return both[side is self.sides[1]]


def fact(work_out: Callable[Concatenate[Facts, P], T]) -> Callable[Concatenate[Facts, P], T]:
    """Cache a function of the facts, for what several rules ask."""

    @functools.wraps(work_out)
    def cached(facts: Facts, /, *args: P.args, **kwargs: P.kwargs) -> T:
        key = work_out, args, *kwargs.items()
        if key not in facts.known:
            facts.known[key] = work_out(facts, *args, **kwargs)
        found: T = facts.known[key]
        return found

    return cached


def added_value(event: Event | None, name: str) -> Value | None:
    """The recorder's own value of this name, and not an argument that is named alike."""
    return event.added(name) if event else None


def is_training(event: Event | None) -> bool:
    flag = added_value(event, SlotName.TRAINING)
    return flag is not None and bool(flag.digest)


def added_differs(pair: Pair, name: str) -> bool:
    a, b = added_value(pair.a, name), added_value(pair.b, name)
    return a is not None and b is not None and a.differs_from(b)


def was_written(value: Value) -> bool:
    """Whether an op of its own step wrote it."""
    writer = value.writer
    while writer is not None and writer.event.is_view:
        writer = writer.event.values[0].writer
    return writer is not None


def name_of(values: Values) -> str:
    return next(value.slot.name for value in values if value)


def side_of(pair: Pair) -> str:
    """The run that has a one-sided record."""
    return "A" if pair.a else "B"
