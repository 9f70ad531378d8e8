"""Checks that the ranks of one run agree: in their replicas of a weight, and their collectives."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tracetui.job.traces import Trace
from tracetui.store.reading.reader import RankTrace
from tracetui.trace.metadata import EndKind
from tracetui.trace.records import Kind, Phase, Record
from tracetui.trace.selections import Window
from tracetui.trace.vocabulary import POINT_TO_POINT, CollectiveName, SlotName

from ..result import LaunchedCollective, Remark, RemarkCode
from ..shared_steps import NO_STATE, held_by, leaves_state_unread
from ..step.collectives import CollectiveId, collective_id, members, payload
from ..step.events import Value, broke_off, events_of
from ..step.place import Place
from .copies import TensorName, Unreduced, differing, state_of

MOST_READS = 3_000  # of one rank's step each. A mismatch lasts, so sampling and bisecting find it
LEAST_STEPS = 2
# A warm-up starts at a learning rate of 0, and a GradScaler skips updates.
MOST_STEPS_WITHOUT_UPDATE = 32
LAST_STEPS_READ = 3
MOST_RANKS_READ_IF_FINISHED = 64
# Other collectives, sends and receives apart, may take tensors of different sizes on each rank.
_SAME_SIZE = {CollectiveName.ALL_REDUCE, CollectiveName.BROADCAST, CollectiveName.REDUCE}


@dataclass(frozen=True)
class ReplicaMismatch:
    """The first step at which ranks hold different copies of one tensor."""

    step: int
    at_start: bool
    copies: dict[int, Value]  # of the first tensor that differs, by rank
    tensors: int  # how many do
    is_declared: bool  # by DDP or a DTensor, and not only inferred
    may_be_swapped: bool = False  # some of the ranks went on to an eval pass, and not all
    is_unreduced: bool = False  # the update took gradients that DDP had not reduced

    @property
    def minority(self) -> tuple[int, ...]:
        """The ranks outside a majority. Empty where there is none, as with two copies."""
        ((usual, votes),) = Counter(v.digest for v in self.copies.values()).most_common(1)
        minority = tuple(rank for rank, value in self.copies.items() if value.digest != usual)
        return minority if 2 * votes > len(self.copies) else ()

    @property
    def example(self) -> tuple[int, int]:
        """Two ranks whose copies differ: the first is of the minority, if there is one."""
        minority, copies = self.minority, self.copies
        ours = minority[0] if minority else next(iter(copies))
        others = (r for r in copies if r not in minority and copies[r].differs_from(copies[ours]))
        return ours, next(others)

    @cached_property
    def record(self) -> Record:
        return self.copies[self.example[0]].event.record

    @property
    def place(self) -> Place:
        record, slot = self.record, self.copies[self.example[0]].slot
        tensor = record.name if record.kind is Kind.STATE else f"{record.name} {slot.name}"
        phase = Phase.INIT if self.at_start else Phase.OPTIMIZER
        rank = next(iter(self.minority), None)
        return Place(self.step, rank, phase, record.model, record.module, tensor)


class ReplicaCheck:
    """`checked` of the `steps` that all ranks hold were found to agree, up to any `mismatch`."""

    def __init__(self, trace: Trace, window: Window | None) -> None:
        self._ranks = trace.ranks
        self._inferred: dict[tuple[int, TensorName], int] = {}
        self._inferred_at = 0
        self.mismatch: ReplicaMismatch | None = None
        self.has_replicas = False
        self.copies: list[dict[int, Value]] = []  # of each tensor, as they were last compared
        self.steps = self.checked = 0
        if len(self._ranks) > 1:
            self._check(window)

    def _check(self, window: Window | None) -> None:
        held = [held_by(each, window) for each in self._ranks.values()]
        steps = held[0].complete_steps
        for each in held[1:]:
            if not np.array_equal(steps, each.complete_steps):
                steps = np.intersect1d(steps, each.complete_steps, assume_unique=True)
        for trace, each in zip(self._ranks.values(), held, strict=True):
            if leaves_state_unread(trace):
                steps = np.intersect1d(steps, each.steps[each.rows["state"] != NO_STATE])
        self.steps = len(steps)
        if not self.steps:
            return
        states = (each.rows["state"][np.searchsorted(each.steps, steps)] for each in held)
        usual, unequal = next(states), np.zeros(len(steps), np.bool_)
        for state in states:
            unequal |= state != usual
        self._infer(steps[:MOST_STEPS_WITHOUT_UPDATE].tolist())
        self.mismatch = self._at(int(steps[0]), at_start=True)
        if self.mismatch is None and not unequal.any():
            # Equal hashes do not say that there is a replica to agree on.
            self.mismatch = self._at(int(steps[-1]))
        self.checked = self.steps - int(np.count_nonzero(unequal))
        if self.mismatch is None and unequal.any():
            self._search(steps[unequal].tolist())
        if self.mismatch is None:
            self._check_unreduced(steps.tolist())

    def _check_unreduced(self, steps: list[int]) -> None:
        unreduced = Unreduced(self._ranks, steps[-1])
        if (step := unreduced.first_step_apart(steps)) is not None:
            self.has_replicas, self.copies = True, unreduced.copies(step)
            found = differing(self.copies)
            self.mismatch = ReplicaMismatch(step, False, found[0], len(found), True, False, True)

    def _search(self, suspects: list[int]) -> None:
        reads = min(len(suspects), max(MOST_READS // len(self._ranks), LEAST_STEPS))
        last_equal = -1
        for at in np.linspace(0, len(suspects) - 1, reads).round().astype(int).tolist():
            self.mismatch = self._at(suspects[at])
            while self.mismatch is not None and at - last_equal > 1:
                middle = (last_equal + at) // 2
                if (earlier := self._at(suspects[middle])) is None:
                    last_equal = middle
                else:
                    at, self.mismatch = middle, earlier
            if self.mismatch is not None:
                return
            last_equal, self.checked = at, self.checked + 1

    def _infer(self, steps: list[int]) -> None:
        """A hand-written loop declares nothing. Weights that one update set alike are copies."""
        first = next(iter(self._ranks.values()))
        step = next((each for each in steps if _updated_weights(first, each) != {}), steps[0])
        for rank, trace in self._ranks.items():
            for name, digest in (_updated_weights(trace, step) or {}).items():
                self._inferred[rank, name] = digest
        self._inferred_at = step

    def _at(self, step: int, *, at_start: bool = False) -> ReplicaMismatch | None:
        """One rank may load other weights for an eval pass. If it puts them back, all is well."""
        found = self._mismatch_at(step, at_start=at_start)
        if found is None or at_start:
            return found
        traces = [self._ranks[rank] for rank in found.copies]
        if len({_starts_with_eval(each, step + 1) for each in traces}) == 1:
            return found
        goes_on = all((each.last_step or 0) > step for each in traces)
        if goes_on and self._mismatch_at(step + 1, at_start=False) is None:
            return None
        return replace(found, may_be_swapped=True)

    def _mismatch_at(self, step: int, *, at_start: bool) -> ReplicaMismatch | None:
        sets: dict[tuple[TensorName, object], dict[int, Value]] = defaultdict(dict)
        for rank, trace in self._ranks.items():
            for name, value in state_of(trace, step, at_start=at_start):
                if value.slot.placement is not None:
                    sets[name, (value.slot.placement, value.slot.shape)][rank] = value
                elif not at_start and step >= self._inferred_at and (rank, name) in self._inferred:
                    sets[name, self._inferred[rank, name]][rank] = value
        copies = [each for each in sets.values() if len(each) > 1]
        found = differing(copies)
        if found or not at_start:  # an equal start says nothing of the training
            self.has_replicas, self.copies = self.has_replicas or bool(copies), copies
        if not found:
            return None
        is_declared = next(iter(found[0].values())).slot.placement is not None
        return ReplicaMismatch(step, at_start, found[0], len(found), is_declared)


def _starts_with_eval(trace: RankTrace, number: int) -> bool:
    step = trace.get(number)
    calls = events_of(trace, step, lambda record: record.kind is Kind.INPUT) if step else []
    flag = calls[0].added(SlotName.GRAD_ENABLED) if calls else None
    return flag is not None and not flag.digest


def _updated_weights(trace: RankTrace, step: int) -> dict[TensorName, int] | None:
    """The undeclared weights that this step changed. None if there is no such weight to watch."""
    state = state_of(trace, step, at_start=False)
    ends = [(n, v) for n, v in state if n.slot == SlotName.PARAMETER and v.slot.placement is None]
    if not ends:
        return None
    before = dict(state_of(trace, step, at_start=True))
    before = before or dict(state_of(trace, step - 1, at_start=False))
    return {n: v.digest for n, v in ends if n in before and v.digest not in (0, before[n].digest)}


def collective_mismatch(side: str, trace: Trace, also: Iterable[int] = ()) -> list[Remark]:
    """A mismatch ends or hangs a job at once, so its last steps are searched, and `also` these."""
    ranks = trace.ranks
    ended_well = not any(map(broke_off, ranks.values()))
    if len(ranks) < 2 or (ended_well and len(ranks) > MOST_RANKS_READ_IF_FINISHED):
        return []
    end = min((each.last_step or 0) for each in ranks.values())
    steps = sorted({*also, *range(end - LAST_STEPS_READ + 2, end + 3)})
    calls: dict[CollectiveId, dict[int, LaunchedCollective]] = defaultdict(dict)
    first_steps: dict[CollectiveId, int] = {}
    launched: dict[tuple[int, str, int | None], int] = defaultdict(int)
    for rank, each in ranks.items():
        for step, collective, call in _calls(each, steps):
            calls[collective].setdefault(rank, call)
            first_steps[collective] = min(step, first_steps.get(collective, step))
            key = rank, collective.group, collective.sender
            launched[key] = max(launched[key], (collective.number or 0) + 1)

    for collective, step in sorted(first_steps.items(), key=lambda item: item[1]):
        (group, number, sender), by_rank = collective, calls[collective]
        absent = tuple(
            rank
            for rank in members(group)
            if rank in ranks and rank not in by_rank and step >= end and not ended_well
            if launched[rank, group, sender] <= (number or 0) and _finished(ranks[rank])
        )
        if absent or _disagree(by_rank.values()):
            alike: dict[LaunchedCollective, list[int]] = defaultdict(list)
            for rank, call in by_rank.items():
                alike[call].append(rank)
            grouped = tuple(replace(call, ranks=tuple(who)) for call, who in alike.items())
            found = Remark(RemarkCode.COLLECTIVE_MISMATCH, side, absent, step, detail=group)
            return [replace(found, count=number, calls=grouped)]
    return []


def _finished(trace: RankTrace) -> bool:
    """Of any other rank, a missing collective only says that it died first."""
    return not trace.damage and trace.ending is not None and trace.ending.kind is EndKind.FINISHED


def _calls(
    trace: RankTrace, steps: list[int]
) -> Iterator[tuple[int, CollectiveId, LaunchedCollective]]:
    for number in steps:
        step = trace.get(number)
        if step and any(record.kind is Kind.COLLECTIVE for record in step.records):
            for event in events_of(trace, step, lambda r: r.kind is Kind.COLLECTIVE):
                record = event.record
                slots = payload(record) if record.name in _SAME_SIZE | POINT_TO_POINT else ()
                sizes = tuple((slot.dtype, slot.shape) for slot in slots)
                call = LaunchedCollective(record.name, sizes, record.source)
                yield number, collective_id(event), call
    last = trace.last_position
    if last is None or last.collective in POINT_TO_POINT:  # their direction is not noted
        return
    if last.collective and last.group and last.number is not None:
        collective = CollectiveId(last.group, last.number, None)
        yield last.step, collective, LaunchedCollective(last.collective, (), None)


def _disagree(calls: Collection[LaunchedCollective]) -> bool:
    names = {CollectiveName.SEND if c.name == CollectiveName.RECV else c.name for c in calls}
    return len(names) > 1 or len({call.tensors for call in calls} - {()}) > 1
