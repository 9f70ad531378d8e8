"""What the cause rules know about the origin. Each fact is worked out once, when first needed."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from tracetui.comparison.rank import RankDiff
from tracetui.comparison.replays import ReplayMismatch
from tracetui.comparison.step.align import Pair, Values
from tracetui.comparison.step.events import Event, Value
from tracetui.comparison.step.judgement import StepDiff
from tracetui.comparison.step.origin import Origin, OriginKind
from tracetui.comparison.step.place import Place
from tracetui.trace.metadata import Guarantee
from tracetui.trace.records import Kind, Level, Phase, Record
from tracetui.trace.vocabulary import SlotName

from .history import History
from .result import SettingDifference

T = TypeVar("T")

FROM_PYTHON = "aten.lift_fresh"  # the op that makes a tensor of Python or NumPy values
_NOT_ARGUMENTS = (SlotName.RNG, SlotName.GENERATOR_SEED, SlotName.DETERMINISTIC_MODE)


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


def fact(work_out: Callable[[Facts], T]) -> Callable[[Facts], T]:
    """Cache a function of the facts, for what several rules of one module ask."""

    @functools.wraps(work_out)
    def cached(facts: Facts) -> T:
        if work_out not in facts.known:
            facts.known[work_out] = work_out(facts)
        found: T = facts.known[work_out]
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
