"""What the rules are given, and the questions that several of them ask."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tracetui.comparison.rank import RankDiff
from tracetui.comparison.step.align import Pair, Values
from tracetui.comparison.step.events import Value
from tracetui.comparison.step.judgement import StepDiff
from tracetui.comparison.step.origin import Origin, OriginKind
from tracetui.report.summary import Finding, SettingDifference, Unstable
from tracetui.report.verdict.accounts import subject
from tracetui.trace.metadata import Guarantee
from tracetui.trace.records import Kind, Level, Phase, Record

from ..hazards.call import MODE_SLOT
from .history import History

STATE_SLOT = "rng"
SEED_SLOT = "generator seed"  # only where an op was given a generator
_NOT_ARGUMENTS = (STATE_SLOT, SEED_SLOT, MODE_SLOT)


class Symptom(NamedTuple):
    """The first tensor that both runs have and that differs."""

    record: Record
    a: Value
    b: Value


@dataclass(frozen=True)
class Case:
    rank: RankDiff
    diff: StepDiff
    origin: Origin
    finding: Finding
    resumed: bool
    both_ran_before: bool  # steps that --steps left out, or that could not be read
    fingerprint: tuple[SettingDifference, ...]
    unstable: tuple[Unstable, ...]
    guarantee: Guarantee

    @property
    def record(self) -> Record:
        return self.origin.pair.record

    @property
    def step(self) -> int:
        return self.diff.number

    @cached_property
    def sides(self) -> tuple[History, History]:
        return History("A", self.rank.a, 0), History("B", self.rank.b, self.rank.offset)

    @property
    def original(self) -> History:
        return min(self.sides, key=lambda side: side.first)

    @property
    def restored(self) -> History:
        """Of a resumed pair, the run that starts later."""
        return max(reversed(self.sides), key=lambda side: side.first)

    @property
    def sees_ops(self) -> bool:
        return self.diff.level is Level.KERNEL and self.diff.covers(self.finding.module)

    @property
    def entry(self) -> Pair | None:
        """The record that holds the origin's arguments."""
        pair = self.origin.pair
        if pair.record.kind is Kind.OUTPUT and self.finding.module is not None:
            return self.diff.entry_of(pair)
        return pair if pair.record.kind is Kind.OP and pair.is_shared else None

    @property
    def before(self) -> list[Pair]:
        return self.diff.pairs[: self.origin.pair.position]

    @cached_property
    def symptom(self) -> Symptom | None:
        if self.origin.birth is OriginKind.OBSERVED and (entry := self.entry) is not None:
            for a, b in entry.differing_tensors(outputs=False):
                return Symptom(entry.record, a, b)
        for pair in self.diff.pairs[self.origin.pair.position :]:
            for a, b in pair.differing:
                if a.is_tensor and (a.decides or b.decides):
                    return Symptom(pair.record, a, b)
        return None

    def arguments(self) -> list[Values]:
        """The origin's scalars and flags that differ."""
        found = self.entry.differing_arguments() if self.entry else []
        return [both for both in found if name_of(both) not in _NOT_ARGUMENTS]

    def setting(self, key: str) -> SettingDifference | None:
        return next((each for each in self.fingerprint if each.key == key), None)

    def of(self, side: History, both: tuple[Value | None, Value | None]) -> Value | None:
        return both[side is self.sides[1]]

    @property
    def is_forward(self) -> bool:
        return self.record.phase in (Phase.DATA, Phase.FORWARD)


def was_written(value: Value) -> bool:
    """By an op of its own step."""
    writer = value.writer
    while writer is not None and writer.event.is_view:
        writer = writer.event.values[0].writer
    return writer is not None


def name_of(values: Values) -> str:
    return next(value.slot.name for value in values if value)


def placed(record: Record) -> str:
    """The record and its line, as a sentence names them."""
    return f"{subject(record)} at {record.source}" if record.source else subject(record)


def listed(names: list[str], most: int = 3) -> str:
    names = list(dict.fromkeys(names))
    if len(names) > most:
        names = [*names[:most], f"{len(names) - most:,} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def both_ways(setting: SettingDifference) -> str:
    a, b = ("not set" if value is None else value for value in (setting.a, setting.b))
    return f"{setting.key.removeprefix('env.')} is {a} in A and {b} in B"
