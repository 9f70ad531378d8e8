"""Compare the state that two runs start from, however each spread it over its ranks."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tracetui.job.traces import Trace
from tracetui.trace.errors import DamagedStep
from tracetui.trace.records import Kind, Level, Phase, Placement, Record, Role, Slot
from tracetui.trace.vocabulary import SlotName, StateType

from .result import RemarkCode
from .resume import steps_worth_reading
from .step.events import Event, Value, as_starting_state, events_of, is_starting_state, lacks_state
from .step.judgement import StepDiff, full_name

MOST_READS = 4_000  # of one rank's step each, in search of the step that a checkpoint holds

_State = dict[tuple[Kind, str | None, str | None, str], dict[str, "_Shards"]]  # by record, slot
_Whole = tuple[Slot, int]
_Box = tuple[Placement, tuple[int, ...]]  # a shard or a flat piece, and its shape


@dataclass
class _Shards:
    """One tensor, as the ranks hold it."""

    plain: dict[_Whole, None] = field(default_factory=dict)
    boxes: dict[tuple[Slot, str], dict[_Box, set[int]]] = field(default_factory=dict)

    def add(self, value: Value) -> None:
        slot, placement = value.slot, value.slot.placement
        bare = Slot(slot.name, slot.role, slot.dtype, slot.shape, text=slot.text)
        if placement is None:
            # Each rank keeps running statistics of its own, and a checkpoint holds the first's.
            if not (self.plain and slot.name == SlotName.BUFFER):
                self.plain[bare, value.digest] = None
            return
        boxes = self.boxes.setdefault((bare._replace(shape=placement.whole), placement.group), {})
        boxes.setdefault((placement, slot.shape), set()).add(value.digest)

    def whole_tensors(self) -> set[_Whole]:
        """The shards added up: several if copies disagree, or if pipeline stages use one name."""
        found = set(self.plain)
        for (slot, _), boxes in self.boxes.items():
            total = sum(min(digests) for digests in boxes.values())
            others = {each - min(digests) for digests in boxes.values() for each in digests}
            found |= {(slot, (total + other) % 2**64) for other in others}
        return found

    @property
    def is_readable(self) -> bool:
        covered = (
            sum(math.prod(shape) for _, shape in boxes) == math.prod(slot.shape)
            for (slot, _), boxes in self.boxes.items()
        )
        roles = (slot.role for slot, _ in self.whole_tensors())
        return all(covered) and Role.UNREAD not in roles

    @property
    def may_be_cut_by_hand(self) -> bool:
        """Whether ranks, or groups of replicas, hold different tensors under this one name."""
        of_groups = len(self.boxes) > 1 and len(self.whole_tensors()) > 1
        return len(self.plain) > 1 or of_groups


class WholeState:
    """Every rank's state as a step begins."""

    def __init__(self, trace: Trace, step: int) -> None:
        self.trace, self.step = trace, step
        self.tensors: _State = {}
        self.unread: list[int] = []
        for rank, each in trace.ranks.items():
            try:
                if len(each.index) and step == each.index["step"][0]:
                    events = events_of(each, each.read(step), is_starting_state)
                elif lacks_state(before := each.read(step - 1)):
                    raise KeyError(step - 1)
                else:
                    events = as_starting_state(each, before)
            except (KeyError, DamagedStep):
                self.unread.append(rank)
                continue
            for event in events:
                self._add(event)

    def _add(self, event: Event) -> None:
        record = event.record
        values = [v for v in event.values if v.state_type is not StateType.UNSAVED_BUFFER]
        if record.kind is Kind.OPTIMIZER_STATE:  # no checkpoint holds these copies either
            values = [v for v in values if v.slot.name != SlotName.GATHERED_WEIGHT]
        if values or not event.values:
            key = record.kind, record.model, record.module, record.name
            slots = self.tensors.setdefault(key, defaultdict(_Shards))
            for value in values:
                slots[value.slot.name].add(value)

    def learned(self) -> set[tuple[str | None, str, int]]:
        return {
            (module, name, digest)
            for (_, _, module, name), slots in self.tensors.items()
            for shards in slots.values()
            for slot, digest in shards.whole_tensors()
            if digest and slot.shape and slot.name != SlotName.BUFFER
        }


def first_step(trace: Trace) -> int:
    return min((int(t.index["step"][0]) for t in trace.ranks.values() if len(t.index)), default=0)


def _candidates(original: Trace, resumed: Trace) -> list[int]:
    ours, theirs = original.first_rank, resumed.first_rank
    most = max(MOST_READS // len(original.ranks), 4)
    steps = steps_worth_reading(ours, theirs, most) if len(ours.index) and len(theirs.index) else []
    return [step for step in reversed(steps) if step > ours.index["step"][0]]


def _matching_states(a: Trace, b: Trace) -> tuple[WholeState, WholeState]:
    """Both starts; or one's start, and the step of the other that it was saved at."""
    best = starts = WholeState(a, first_step(a)), WholeState(b, first_step(b))
    score = len(starts[0].learned() & starts[1].learned())
    for original, start, is_a in (a, starts[1], True), (b, starts[0], False):
        wanted = start.learned()
        for step in _candidates(original, start.trace) if score < len(wanted) else ():
            state = WholeState(original, step)
            shared = len(state.learned() & wanted)
            if shared > score or (step == start.step > first_step(original) and not score):
                best, score = (state, start) if is_a else (start, state), shared
            if score == len(wanted):
                return best
    return best


class Resharding:
    """The whole starting state of A against that of B, as one step that holds nothing else."""

    def __init__(self, a: Trace, b: Trace, ignore: Sequence[str]) -> None:
        self.a, self.b = _matching_states(a, b)
        # The tensors that could not be compared, by the reason and by the run that alone has them.
        self.unproven: dict[tuple[RemarkCode, str | None], list[str]] = defaultdict(list)
        self.compared = 0
        sides: tuple[list[Event], list[Event]] = [], []
        ours, theirs = self.a.tensors, _renamed(self.b.tensors, self.a.tensors)
        self._drop_lone_masters(ours, theirs)
        self._drop_lone_masters(theirs, ours)
        for key in {**ours, **theirs}:
            kind, model, module, name = key
            record = Record(kind, Phase.INIT, Level.STEP, name, model, module)
            if key in ours and key in theirs:
                whole_tensors = list(self._pair(record, ours[key], theirs[key]))
                for at, trace in enumerate((a, b)):
                    sides[at].append(_event(record, trace, [each[at] for each in whole_tensors]))
            elif kind is Kind.STATE and module is not None:
                side = "A" if key in ours else "B"
                self.unproven[RemarkCode.TENSOR_UNPAIRED, side].append(full_name(record))
            elif kind is Kind.STATE or any((ours.get(key) or theirs.get(key) or {}).values()):
                self.unproven[RemarkCode.OPTIMIZER_STATE_UNPAIRED, None].append(full_name(record))
        self.diff = StepDiff(self.a.step, Level.STEP, *sides, whole=False, ignore=ignore)

    def _drop_lone_masters(self, ours: _State, theirs: _State) -> None:
        """A master weight that the other run lacks is no difference: it may keep none.

        If it is a copy of the weight, as in float32, comparing the weight covers it.
        """
        for key, slots in ours.items():
            kind, model, module, name = key
            is_lone = SlotName.MASTER_WEIGHT in slots.keys() - theirs.get(key, {}).keys()
            if kind is not Kind.OPTIMIZER_STATE or not is_lone:
                continue
            master = slots.pop(SlotName.MASTER_WEIGHT)
            weight = ours.get((Kind.STATE, model, module, name), {}).get(SlotName.PARAMETER)
            if weight is None or not master.is_readable or _bits(master) != _bits(weight):
                record = Record(kind, Phase.INIT, Level.STEP, name, model, module)
                self.unproven[RemarkCode.OPTIMIZER_STATE_UNPAIRED, None].append(full_name(record))

    def _pair(
        self, record: Record, ours: dict[str, _Shards], theirs: dict[str, _Shards]
    ) -> Iterator[tuple[_Whole | None, _Whole | None]]:
        for name in {**ours, **theirs}:
            both = ours.get(name, _Shards()), theirs.get(name, _Shards())
            a, b = (each.whole_tensors() for each in both)
            shapes = [{slot.shape for slot, _ in each} for each in (a, b)]
            by_hand = any(each.may_be_cut_by_hand for each in both)
            other_size = self.a.trace.world_size != self.b.trace.world_size
            # Another number of pipeline stages or expert groups uses one name for other tensors.
            regrouped = len(a) != len(b) and any(len(each.boxes) > 1 for each in both)
            is_recut = other_size or regrouped or shapes[0] != shapes[1]
            if not all(each.is_readable for each in both):
                self.unproven[RemarkCode.SHARD_MISSING, None].append(full_name(record))
            elif a and b and a != b and by_hand and is_recut:
                self.unproven[RemarkCode.SHARDING_UNKNOWN, None].append(full_name(record))
            else:
                self.compared += 1
                yield _unmatched(a, b), _unmatched(b, a)


def _bits(shards: _Shards) -> set[tuple[str, tuple[int, ...], int]]:
    return {(slot.dtype, slot.shape, digest) for slot, digest in shards.whole_tensors()}


def _unmatched(ours: set[_Whole], theirs: set[_Whole]) -> _Whole | None:
    """One that the other side lacks, if there is one."""
    return min(ours - theirs or ours, key=lambda whole: whole[1], default=None)


def _renamed(theirs: _State, ours: _State) -> _State:
    """B's tensors under A's model names, which another kind of sharding may have changed."""
    mine, other = (dict.fromkeys(key[1] for key in keys) for keys in (ours, theirs))
    unpaired = [name for name in other if name not in mine], [n for n in mine if n not in other]
    names = dict(zip(*unpaired, strict=False))
    return {(k[0], names.get(k[1], k[1]), k[2], k[3]): slots for k, slots in theirs.items()}


def _event(record: Record, trace: Trace, whole_tensors: list[_Whole | None]) -> Event:
    held = [each for each in whole_tensors if each is not None]
    record = record._replace(outputs=tuple(slot for slot, _ in held))
    event = Event(record, trace.first_rank)
    event.values = [Value(slot, digest, True, event) for slot, digest in held]
    return event
