"""One rank's copies of the run's state, and the weights that DDP kept alike and then let part."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tracetui.store.reading.reader import RankTrace
from tracetui.trace.records import Kind, Placement, Role
from tracetui.trace.vocabulary import SlotName

from ..step.events import Value, events_of, is_end_state, is_starting_state

MOST_STEPS_READ = 1_500  # of two ranks, in search of one at which their weights are averaged
_GRADIENT_KINDS = (Kind.LOCAL_GRADIENT, Kind.REDUCTION)


class TensorName(NamedTuple):
    kind: Kind
    model: str | None
    module: str | None
    tensor: str
    slot: str


def state_of(
    trace: RankTrace, number: int, *, at_start: bool = False
) -> Iterator[tuple[TensorName, Value]]:
    step = trace.get(number)
    wanted = is_starting_state if at_start else is_end_state
    for event in events_of(trace, step, wanted) if step else ():
        record = event.record
        for value in event.values:
            if value.slot.role is Role.TENSOR:
                place = record.kind, record.model, record.module, record.name
                yield TensorName(*place, value.slot.name), value


class Unreduced:
    """The weights that DDP declared copies as the run began, and no longer does at its end.

    The recorder stops that once an update takes a gradient which DDP did not reduce. It does so
    too where weights part on purpose: under local SGD, and on a rank that has joined.
    """

    def __init__(self, ranks: Mapping[int, RankTrace], last_step: int) -> None:
        self._ranks = ranks
        self._declared: dict[tuple[int, TensorName], Placement] = {}
        for rank, trace in ranks.items():
            start = state_of(trace, int(trace.index["step"][0]), at_start=True)
            placed = {
                name: v.slot.placement for name, v in start if name.slot == SlotName.PARAMETER
            }
            for name, value in state_of(trace, last_step) if any(placed.values()) else ():
                if value.slot.placement is None and (placement := placed.get(name)):
                    self._declared[rank, name] = placement
            if not self._declared:
                return  # all ranks run the same loop, and a large job is not read for nothing

    def copies(self, step: int, ranks: Sequence[int] = ()) -> list[dict[int, Value]]:
        """Of each such weight at the end of the step, by rank."""
        sets: dict[tuple[TensorName, Placement], dict[int, Value]] = {}
        for rank in (ranks or self._ranks) if self._declared else ():
            for name, value in state_of(self._ranks[rank], step):
                if placement := self._declared.get((rank, name)):
                    sets.setdefault((name, placement), {})[rank] = value
        return [each for each in sets.values() if len(each) > 1]

    def first_step_apart(self, steps: Sequence[int]) -> int | None:
        """None if the copies agree in the end, are averaged now and then, or part on purpose."""
        if not (apart := differing(self.copies(steps[-1]))):
            return None
        (one, ours), *others = apart[0].items()
        two = one, next(rank for rank, value in others if value.digest != ours.digest)
        start = bisect_left(steps, True, key=lambda step: self._is_undeclared(one, step))
        if not any(_ends_unreduced(self._ranks[rank], steps[start]) for rank in two):
            return None
        found = None
        for step in steps[start : start + MOST_STEPS_READ]:
            if differing(self.copies(step, two)):
                found = step if found is None else found
            elif found is not None and self.copies(step, two):
                return None
        return steps[-1] if found is None else found

    def _is_undeclared(self, rank: int, step: int) -> bool:
        state = state_of(self._ranks[rank], step)
        return any((rank, name) in self._declared and not v.slot.placement for name, v in state)


def differing(sets: list[dict[int, Value]]) -> list[dict[int, Value]]:
    return [each for each in sets if len({value.digest for value in each.values()}) > 1]


def _ends_unreduced(trace: RankTrace, number: int) -> bool:
    """Whether a backward pass of this step added to some gradient, and no reduce followed."""
    step = trace.get(number)
    records = (r for r in step.records if r.kind in _GRADIENT_KINDS) if step else ()
    last = {(record.model, record.module, record.name): record.kind for record in records}
    return Kind.LOCAL_GRADIENT in last.values()
