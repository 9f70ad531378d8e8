"""Read one rank for its settings, its generators and the ops that can race."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tracetui.comparison.step.events import Plans
from tracetui.store.reading.reader import RankTrace
from tracetui.trace.metadata import Fingerprint
from tracetui.trace.records import Kind, Level, Phase, Record, Role, Step
from tracetui.trace.vocabulary import RecordName, SlotName

from ..hazards import DeterminismLevel, Hazard, OpCall, hazard_of, hazards_for, values_of

MOST_LAYOUTS = 64


class OpSite(NamedTuple):
    op: str
    phase: Phase
    model: str | None
    module: str | None
    source: str | None


class RacingCall(NamedTuple):
    site: OpSite
    hazard: Hazard
    mode: DeterminismLevel


@dataclass
class Survey:
    """What the audit reads of one rank."""

    read: int = 0
    with_ops: int = 0  # of the steps read
    skipped: int = 0
    settings: list[tuple[int, Fingerprint]] = field(default_factory=list)  # from each step on
    drawn_on: set[str] = field(default_factory=set)  # the global generators that advanced
    races: Counter[RacingCall] = field(default_factory=Counter)
    calls: dict[OpSite, OpCall] = field(default_factory=dict)  # the last of each catalogued op
    made_deterministic: set[str] = field(default_factory=set)  # ops that would race otherwise


class _LayoutIndex:
    """Where one layout keeps what the audit reads. Steps of one structure share it."""

    def __init__(self, records: tuple[Record, ...]) -> None:
        self.contexts: dict[str, tuple[Record, slice]] = {}
        self.suspects: list[tuple[Record, slice]] = []
        scalars: list[int] = []
        at = 0
        for record in records:
            inputs = slice(at, at + len(record.inputs))
            if record.kind is Kind.CONTEXT:
                self.contexts.setdefault(record.name, (record, inputs))
            elif record.kind is Kind.OP and hazards_for(record.name):
                self.suspects.append((record, inputs))
                scalars += [n for n, s in enumerate(record.inputs, at) if s.role is Role.VALUE]
            at = inputs.stop + len(record.outputs)
        self.scalars = np.array(scalars, dtype=np.intp)
        self.last_races: tuple[object, Counter[RacingCall]] = None, Counter()

    def bits(self, step: Step, name: str) -> tuple[Record, list[int]] | None:
        record, where = self.contexts.get(name, (None, None))
        return None if record is None else (record, step.digests[where].tolist())


class _SurveyReader:
    def __init__(self, trace: RankTrace) -> None:
        self._trace = trace
        self._plans = Plans(_LayoutIndex, MOST_LAYOUTS)
        self._generators: Fingerprint = {}
        self._bits: object = None
        self.found = Survey()

    def read(self, number: int, previous: int) -> None:
        if (step := self._trace.get(number)) is None:
            return
        found, plan = self.found, self._plans.of(step)
        found.read += 1
        found.with_ops += step.level is Level.KERNEL and step.complete
        if (bits := plan.bits(step, RecordName.SETTINGS)) and bits != self._bits:
            found.settings.append((self._changed_at(previous, number), values_of(*bits)))
            self._bits = bits
        if (states := plan.bits(step, RecordName.RNG)) is not None:
            for name, state in values_of(*states).items():
                if self._generators.setdefault(name, state) != state:
                    found.drawn_on.add(name)
        if plan.suspects:
            key = len(found.settings), step.digests[plan.scalars].tobytes()
            if plan.last_races[0] != key:
                plan.last_races = key, self._races_in(step, plan)
            found.races.update(plan.last_races[1])

    def _changed_at(self, low: int, high: int) -> int:
        """The steps between two that were read may have been passed over."""
        while high - low > 1:
            middle = (low + high) // 2
            step = self._trace.get(middle)
            is_before = step and self._plans.of(step).bits(step, RecordName.SETTINGS) == self._bits
            low, high = (middle, high) if is_before else (low, middle)
        return high

    def _races_in(self, step: Step, plan: _LayoutIndex) -> Counter[RacingCall]:
        found = self.found
        settings = found.settings[-1][1] if found.settings else self._trace.fingerprint
        races: Counter[RacingCall] = Counter()
        for record, inputs in plan.suspects:
            site = OpSite(record.name, record.phase, record.model, record.module, record.source)
            arguments = values_of(record, step.digests[inputs].tolist())
            call = found.calls[site] = OpCall(record, arguments, settings)
            mode_off = {**arguments, SlotName.DETERMINISTIC_MODE: DeterminismLevel.OFF}
            if hazard := hazard_of(call):
                races[RacingCall(site, hazard, call.mode)] += 1
            elif call.mode and hazard_of(OpCall(record, mode_off, settings)):
                found.made_deterministic.add(record.name)
        return races


def survey(trace: RankTrace, most_without_ops: int, most_with_ops: int) -> Survey:
    """Read a rank. Of a long run, that is evenly spaced steps: at most this many."""
    steps, has_ops = trace.index["step"], trace.index["level"] == Level.KERNEL
    chosen: list[int] = []
    for some, most in (steps[~has_ops], most_without_ops), (steps[has_ops], most_with_ops):
        spaced = np.linspace(0, len(some) - 1, min(most, len(some)))
        chosen += some[spaced.round().astype(int)].tolist()
    chosen.sort()
    reader = _SurveyReader(trace)
    for previous, number in zip([*chosen[:1], *chosen], chosen, strict=False):
        reader.read(number, previous)
    reader.found.skipped = len(steps) - len(chosen)
    return reader.found
