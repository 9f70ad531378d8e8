"""The starting state that differs, by its parts, and the evidence about each part."""

from collections import defaultdict
from enum import Enum, auto

from tracetui.comparison.step.align import Pair
from tracetui.comparison.step.events import Value
from tracetui.trace.metadata import Guarantee
from tracetui.trace.records import Kind, Phase, Record
from tracetui.trace.vocabulary import (
    is_scaler_state,
    state_type,
    tied_to,
)

from .facts import Facts, History, fact, side_of
from .loads import loads
from .result import (
    CauseKind,
    Evidence,
    Explanation,
    shown_if,
)


class StatePart(Enum):
    OPTIMIZER = auto()
    SCALER = auto()
    TIES = auto()
    BUFFERS = auto()
    WEIGHTS = auto()
    UNOWNED = auto()  # trained tensors that no module holds


def follows_unread(facts: Facts) -> bool:
    """Whether both runs have earlier steps, which --steps left out or which could not be read."""
    is_first = facts.rank.both_ran_before and facts.step == int(facts.rank.common[0])
    return facts.place.phase is Phase.INIT and is_first


def is_restored(facts: Facts) -> bool:
    if facts.place.phase is not Phase.INIT or follows_unread(facts):
        return False
    return (
        facts.is_resumed
        or facts.guarantee is Guarantee.RESHARD
        or all(side.trace.header.first_step for side in facts.sides)
    )


@fact
def differing_parts(facts: Facts) -> dict[StatePart, list[Pair]]:
    """The starting state that differs."""
    parts = defaultdict(list)
    differing = [pair for pair in facts.diff.counted if pair.record.phase is Phase.INIT]
    for pair in sorted(differing or [facts.origin.pair], key=lambda pair: pair.position):
        parts[_part_of(pair)].append(pair)
    return dict(parts)


def _part_of(pair: Pair) -> StatePart:
    record, slots = pair.record, [value.slot for both in pair.values for value in both if value]
    if record.kind is Kind.OPTIMIZER_STATE:
        return StatePart.OPTIMIZER
    if is_scaler_state(record):
        return StatePart.SCALER
    if record.module is None:
        return StatePart.UNOWNED
    if any(tied_to(slot) is not None for slot in slots):
        return StatePart.TIES
    is_buffer = any(kind.is_buffer for slot in slots if (kind := state_type(record, slot)))
    return StatePart.BUFFERS if is_buffer else StatePart.WEIGHTS


def records_of(pairs: list[Pair]) -> tuple[Record, ...]:
    return tuple(pair.record for pair in pairs)


def tensor_key(record: Record) -> tuple[str | None, str | None, str]:
    return record.model, record.module, record.name


def scaler_evidence(pairs: list[Pair], *, was_loaded: bool, has_fix: bool = False) -> Evidence:
    values = tuple(pair.values[0] for pair in pairs)
    return Evidence(
        "scaler-differs",
        records=records_of(pairs),
        values=values,
        was_loaded=was_loaded,
        is_fixed_below=has_fix,
    )


def tie_evidence(pair: Pair, *, was_loaded: bool) -> Evidence:
    tie = next(v for both in pair.values for v in both if v and tied_to(v.slot) is not None)
    side, to = "A" if tie.event is pair.a else "B", tied_to(tie.slot)
    return Evidence("tied-in-one-run", pair.record, side=side, tied_to=to, was_loaded=was_loaded)


def optimizer_evidence(facts: Facts, pairs: list[Pair], *, has_fix: bool = False) -> Evidence:
    records = records_of(pairs)
    if not has_state(facts, facts.restored, pairs):
        return Evidence(
            "optimizer-state-empty",
            records=records,
            side=facts.restored.name,
            is_fixed_below=has_fix,
        )
    if are_swapped(pairs):
        return Evidence("optimizer-state-swapped", records=records)
    differing = [both for pair in pairs for both in pair.differing]
    values = [*(value for pair in pairs for value in pair.unshared), *(a for a, _ in differing)]
    slots = tuple(dict.fromkeys(value.slot.name for value in values))
    counts = next((both for both in differing if both[0].slot.name == "step"), None)
    return Evidence(
        "optimizer-state-differs",
        records=records,
        slots=slots,
        step_counts=counts,
        is_fixed_below=has_fix,
    )


def state_in_one_run(
    facts: Facts, side: History, pairs: list[Pair], *, may_resume: bool
) -> Explanation:
    line = optimizer_load(facts, side)
    seen = Evidence(
        "optimizer-state-in-one-run",
        records=records_of(pairs),
        side=side.name,
        line=line,
        may_resume=may_resume and line is not None,
    )
    return shown_if(line, CauseKind.STATE, seen)


def has_state(facts: Facts, side: History, pairs: list[Pair]) -> bool:
    return any(facts.value_in(side, both) for pair in pairs for both in pair.values)


def optimizer_load(facts: Facts, side: History) -> str | None:
    given = loads(facts, side).given
    return next((e.line for e in given if e.key.startswith("state.") and e.held is None), None)


def are_swapped(pairs: list[Pair]) -> bool:
    differing = [both for pair in pairs for both in pair.differing]
    ours, theirs = (sorted(both[at].digest for both in differing) for at in (0, 1))
    return bool(differing) and ours == theirs


def types_differ(a: Value, b: Value) -> bool:
    return (a.slot.dtype, a.slot.shape) != (b.slot.dtype, b.slot.shape)


def source_of_value(facts: Facts, pair: Pair) -> list[Evidence]:
    """Where else the restored run's value for this tensor was seen, if anywhere."""
    original, restored = facts.original, facts.restored
    if not pair.is_shared:
        return [Evidence("tensor-in-one-run", pair.record, side=side_of(pair))]
    value = facts.value_in(restored, pair.differing[0]) if pair.differing else None
    if value is None:
        return []
    a, b = pair.differing[0]
    if types_differ(a, b):
        return [Evidence("tensor-types-differ", pair.record, a=a, b=b)]
    for step in [original.first, *original.around(facts.step)[:8]] if facts.is_resumed else ():
        for record, digests in original.records(step):
            is_it = record.kind is Kind.STATE and tensor_key(record) == tensor_key(pair.record)
            if is_it and digests[:1] == [value.digest]:
                after = None if record.phase is Phase.INIT else step
                return [Evidence("values-of-another-step", pair.record, step=after)]
    for other in facts.diff.pairs if value.digest else ():
        is_starting = (other.record.kind, other.record.phase) == (Kind.STATE, Phase.INIT)
        if is_starting and other is not pair and other.values:
            held = facts.value_in(restored, other.values[0])
            if held is not None and not held.differs_from(value):
                model = None if other.record.model == pair.record.model else other.record.model
                return [Evidence("tensor-is-a-copy", pair.record, other=other.record, model=model)]
    return []
