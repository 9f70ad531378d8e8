"""Check within one run that the ranks' copies of each weight agree."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tracetui.job.traces import Trace
from tracetui.store.reading.reader import RankTrace
from tracetui.trace.records import STATE_KINDS, Kind, Phase, Role
from tracetui.trace.window import Window

from ..shared_steps import held_by
from ..step.events import Value, events_of

MOST_READS = 3_000  # a step of a rank each; disagreement lasts, so a sample and a bisection find it
LEAST_STEPS = 2
MOST_IDLE_STEPS = 32  # a warm-up starts at a learning rate of 0, and a GradScaler skips updates


class Name(NamedTuple):
    kind: Kind
    model: str | None
    module: str | None
    tensor: str
    slot: str


@dataclass(frozen=True)
class Disagreement:
    step: int
    at_start: bool
    copies: dict[int, Value]  # of the first tensor that disagrees, by rank
    tensors: int  # how many do
    is_declared: bool  # by DDP or a DTensor, and not only inferred
    may_be_swapped: bool = False  # some of the ranks went on to an eval pass, and not all

    @property
    def odd_ranks(self) -> tuple[int, ...]:
        """Those outside a majority. Empty where there is none, as with two copies."""
        ((usual, votes),) = Counter(v.digest for v in self.copies.values()).most_common(1)
        odd = tuple(rank for rank, value in self.copies.items() if value.digest != usual)
        return odd if 2 * votes > len(self.copies) else ()


class ReplicaCheck:
    def __init__(self, trace: Trace, window: Window | None) -> None:
        self._ranks = trace.ranks
        self._inferred: dict[tuple[int, Name], int] = {}
        self._inferred_at = 0
        self.disagreement: Disagreement | None = None
        self.has_replicas = False
        self.steps = self.checked = 0
        if len(self._ranks) > 1:
            self._check(window)

    def _check(self, window: Window | None) -> None:
        held = [held_by(each, window) for each in self._ranks.values()]
        steps = held[0].complete_steps
        for each in held[1:]:
            if not np.array_equal(steps, each.complete_steps):
                steps = np.intersect1d(steps, each.complete_steps, assume_unique=True)
        self.steps = len(steps)
        if not self.steps:
            return
        states = (each.rows["state"][np.searchsorted(each.steps, steps)] for each in held)
        usual, unequal = next(states), np.zeros(len(steps), np.bool_)
        for state in states:
            unequal |= state != usual
        self._infer(steps[:MOST_IDLE_STEPS].tolist())
        self.disagreement = self._at(int(steps[0]), at_start=True)
        if self.disagreement is None and not unequal.any():
            self.disagreement = self._at(
                int(steps[-1])
            )  # to learn that there is something to agree on
        self.checked = self.steps - int(np.count_nonzero(unequal))
        if self.disagreement is None and unequal.any():
            self._search(steps[unequal].tolist())

    def _search(self, suspects: list[int]) -> None:
        reads = min(len(suspects), max(MOST_READS // len(self._ranks), LEAST_STEPS))
        sound = -1
        for at in np.linspace(0, len(suspects) - 1, reads).round().astype(int).tolist():
            self.disagreement = self._at(suspects[at])
            while self.disagreement is not None and at - sound > 1:
                middle = (sound + at) // 2
                if (earlier := self._at(suspects[middle])) is None:
                    sound = middle
                else:
                    at, self.disagreement = middle, earlier
            if self.disagreement is not None:
                return
            sound, self.checked = at, self.checked + 1

    def _infer(self, steps: list[int]) -> None:
        """A hand-written loop declares nothing. Weights that one update moved alike are copies."""
        first = next(iter(self._ranks.values()))
        step = next((each for each in steps if _moved(first, each) != {}), steps[0])
        for rank, trace in self._ranks.items():
            for name, digest in (_moved(trace, step) or {}).items():
                self._inferred[rank, name] = digest
        self._inferred_at = step

    def _at(self, step: int, *, at_start: bool = False) -> Disagreement | None:
        """One rank may load other weights for an eval pass. If it puts them back, all is well."""
        split = self._split_at(step, at_start=at_start)
        if split is None or at_start:
            return split
        traces = [self._ranks[rank] for rank in split.copies]
        if len({_starts_with_eval(each, step + 1) for each in traces}) == 1:
            return split
        goes_on = all((each.last_step or 0) > step for each in traces)
        if goes_on and self._split_at(step + 1, at_start=False) is None:
            return None
        return replace(split, may_be_swapped=True)

    def _split_at(self, step: int, *, at_start: bool) -> Disagreement | None:
        sets: dict[tuple[Name, object], dict[int, Value]] = defaultdict(dict)
        for rank, trace in self._ranks.items():
            for name, value in _state(trace, step, at_start=at_start):
                if value.slot.placement is not None:
                    sets[name, (value.slot.placement, value.slot.shape)][rank] = value
                elif not at_start and step >= self._inferred_at and (rank, name) in self._inferred:
                    sets[name, self._inferred[rank, name]][rank] = value
        self.has_replicas = self.has_replicas or any(len(each) > 1 for each in sets.values())
        split = [each for each in sets.values() if len({v.digest for v in each.values()}) > 1]
        if not split:
            return None
        is_declared = next(iter(split[0].values())).slot.placement is not None
        return Disagreement(step, at_start, split[0], len(split), is_declared)


def _starts_with_eval(trace: RankTrace, number: int) -> bool:
    step = trace.get(number)
    calls = events_of(trace, step, lambda record: record.kind is Kind.INPUT) if step else []
    values = calls[0].values if calls else []
    return any(value.slot.name == "grad enabled" and not value.digest for value in values)


def _moved(trace: RankTrace, step: int) -> dict[Name, int] | None:
    """The undeclared weights that this step changed. None if there is no such weight to watch."""
    ends = [
        (name, value)
        for name, value in _state(trace, step, at_start=False)
        if name.slot == "parameter" and value.slot.placement is None
    ]
    if not ends:
        return None
    before = dict(_state(trace, step, at_start=True))
    before = before or dict(_state(trace, step - 1, at_start=False))
    return {
        name: value.digest
        for name, value in ends
        if name in before and value.digest not in (0, before[name].digest)
    }


def _state(trace: RankTrace, number: int, *, at_start: bool) -> Iterator[tuple[Name, Value]]:
    if (step := trace.get(number)) is None:
        return
    wanted = events_of(
        trace, step, lambda r: r.kind in STATE_KINDS and (r.phase is Phase.INIT) == at_start
    )
    for event in wanted:
        record = event.record
        for value in event.values:
            if value.slot.role is Role.TENSOR:
                place = record.kind, record.model, record.module, record.name
                yield Name(*place, value.slot.name), value
