"""The runs start from different state: built otherwise, or not restored whole."""

from collections import defaultdict
from collections.abc import Iterator
from enum import Enum, auto

from tracetui.comparison.step.align import Pair
from tracetui.comparison.step.events import Value
from tracetui.trace.metadata import Guarantee
from tracetui.trace.records import Kind, Phase, Record
from tracetui.trace.vocabulary import StateType, is_scaler_state, state_type, tied_to

from .. import generators
from ..facts import Facts, fact, side_of
from ..ranking import Directness, Specificity, rule
from ..result import CauseKind, Evidence, Explanation, shown, unexplained

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class _StatePart(Enum):
    OPTIMIZER = auto()
    SCALER = auto()
    TIES = auto()
    BUFFERS = auto()
    WEIGHTS = auto()


def _follows_unread(facts: Facts) -> bool:
    """Whether both runs have earlier steps, which --steps left out or which could not be read."""
    is_first = facts.rank.both_ran_before and facts.step == int(facts.rank.common[0])
    return facts.place.phase is Phase.INIT and is_first


def _is_restored(facts: Facts) -> bool:
    if facts.place.phase is not Phase.INIT or _follows_unread(facts):
        return False
    return (
        facts.is_resumed
        or facts.guarantee is Guarantee.RESHARD
        or all(side.trace.header.first_step for side in facts.sides)
        or set(_parts(facts)) == {_StatePart.OPTIMIZER}  # which a fresh run does not have
    )


def _is_built_anew(facts: Facts) -> bool:
    return facts.place.phase is Phase.INIT and not (_follows_unread(facts) or _is_restored(facts))


@rule("initial-state", Directness.ORIGIN, Specificity.FEW_FAULTS, _is_built_anew)
def initial_state(facts: Facts) -> Explanation:
    parts = _parts(facts)
    pairs = [pair for each in parts.values() for pair in each]
    if set(parts) == {_StatePart.SCALER}:
        return shown(CauseKind.CONFIG, _scaler(pairs, was_loaded=False))
    if set(parts) == {_StatePart.TIES}:
        return shown(CauseKind.INIT, _tie(pairs[0], was_loaded=False))
    for pair in parts.get(_StatePart.WEIGHTS, []) + parts.get(_StatePart.BUFFERS, []):
        if not pair.differing or _types_differ(*pair.differing[0]):
            dtypes = [value.slot.dtype for both in pair.differing[:1] for value in both]
            dtype = dtypes[0] if len(set(dtypes)) > 1 else None
            kind = CauseKind.INIT if dtype is None else CauseKind.CONFIG
            seen = Evidence("models-differ", dtype=dtype)
            return shown(kind, seen, *_source_of_value(facts, pair))
    if _are_swapped(pairs):
        return shown(CauseKind.INIT, Evidence("initial-weights-swapped", records=_records(pairs)))
    is_drawn = generators.differs(facts, generators.TORCH, facts.step)
    why = generators.before_training(facts, generators.TORCH).evidence if is_drawn else ()
    seen = Evidence("initial-weights-differ", records=_records(pairs), generator_differs=is_drawn)
    return shown(CauseKind.INIT, seen, *why)


@rule("restored-state", Directness.ORIGIN, Specificity.FEW_FAULTS, _is_restored)
def restored_state(facts: Facts) -> Explanation:
    parts = list(_parts(facts).items())[:3]
    return shown(CauseKind.STATE, *(each for part in parts for each in _not_restored(facts, *part)))


@rule("earlier-steps", Directness.ORIGIN, Specificity.FEW_FAULTS, _follows_unread)
def earlier_steps(facts: Facts) -> Explanation:
    return unexplained(Evidence("differed-before-the-window", step=facts.step))


@fact
def _parts(facts: Facts) -> dict[_StatePart, list[Pair]]:
    """The starting state that differs."""
    parts = defaultdict(list)
    differing = [pair for pair in facts.diff.counted if pair.record.phase is Phase.INIT]
    for pair in sorted(differing or [facts.origin.pair], key=lambda pair: pair.position):
        parts[_part_of(pair)].append(pair)
    return dict(parts)


def _part_of(pair: Pair) -> _StatePart:
    record, slots = pair.record, [value.slot for both in pair.values for value in both if value]
    if record.kind is Kind.OPTIMIZER_STATE:
        return _StatePart.OPTIMIZER
    if is_scaler_state(record):
        return _StatePart.SCALER
    if any(tied_to(slot) is not None for slot in slots):
        return _StatePart.TIES
    is_buffer = any(kind.is_buffer for slot in slots if (kind := state_type(record, slot)))
    return _StatePart.BUFFERS if is_buffer else _StatePart.WEIGHTS


def _not_restored(facts: Facts, part: _StatePart, pairs: list[Pair]) -> Iterator[Evidence]:
    records, first = _records(pairs), pairs[0].record
    if part is _StatePart.OPTIMIZER:
        yield _optimizer(facts, pairs)
    elif part is _StatePart.SCALER:
        yield _scaler(pairs, was_loaded=True)
    elif part is _StatePart.TIES:
        yield _tie(pairs[0], was_loaded=True)
    elif part is _StatePart.WEIGHTS:
        updated = {_key(p.record) for p in facts.diff.pairs if p.record.kind is Kind.GRADIENT}
        are_updated = not updated or any(_key(record) in updated for record in records)
        yield Evidence("weights-differ", records=records, are_updated=are_updated)
        yield from _source_of_value(facts, pairs[0])
        if not are_updated:
            yield Evidence("weights-not-updated")
    elif any(state_type(first, slot) is StateType.UNSAVED_BUFFER for slot in first.outputs):
        yield Evidence("unsaved-buffers-differ", records=records)
    else:
        yield Evidence("buffers-differ", records=records, are_statistics=first.name in _STATISTICS)
        yield from _source_of_value(facts, pairs[0])


def _records(pairs: list[Pair]) -> tuple[Record, ...]:
    return tuple(pair.record for pair in pairs)


def _key(record: Record) -> tuple[str | None, str | None, str]:
    return record.model, record.module, record.name


def _scaler(pairs: list[Pair], *, was_loaded: bool) -> Evidence:
    values = tuple(pair.values[0] for pair in pairs)
    return Evidence("scaler-differs", records=_records(pairs), values=values, was_loaded=was_loaded)


def _tie(pair: Pair, *, was_loaded: bool) -> Evidence:
    tie = next(v for both in pair.values for v in both if v and tied_to(v.slot) is not None)
    side, to = "A" if tie.event is pair.a else "B", tied_to(tie.slot)
    return Evidence("tied-in-one-run", pair.record, side=side, tied_to=to, was_loaded=was_loaded)


def _optimizer(facts: Facts, pairs: list[Pair]) -> Evidence:
    records = _records(pairs)
    for side in facts.restored, facts.original:
        if not any(facts.value_in(side, both) for pair in pairs for both in pair.values):
            return Evidence("optimizer-state-empty", records=records, side=side.name)
    if _are_swapped(pairs):
        return Evidence("optimizer-state-swapped", records=records)
    differing = [both for pair in pairs for both in pair.differing]
    values = [*(value for pair in pairs for value in pair.unshared), *(a for a, _ in differing)]
    slots = tuple(dict.fromkeys(value.slot.name for value in values))
    counts = next((both for both in differing if both[0].slot.name == "step"), None)
    return Evidence("optimizer-state-differs", records=records, slots=slots, step_counts=counts)


def _are_swapped(pairs: list[Pair]) -> bool:
    differing = [both for pair in pairs for both in pair.differing]
    ours, theirs = (sorted(both[at].digest for both in differing) for at in (0, 1))
    return bool(differing) and ours == theirs


def _types_differ(a: Value, b: Value) -> bool:
    return (a.slot.dtype, a.slot.shape) != (b.slot.dtype, b.slot.shape)


def _source_of_value(facts: Facts, pair: Pair) -> list[Evidence]:
    """Where else the restored run's value for this tensor was seen, if anywhere."""
    original, restored = facts.original, facts.restored
    if not pair.is_shared:
        return [Evidence("tensor-in-one-run", pair.record, side=side_of(pair))]
    value = facts.value_in(restored, pair.differing[0]) if pair.differing else None
    if value is None:
        return []
    a, b = pair.differing[0]
    if _types_differ(a, b):
        return [Evidence("tensor-types-differ", pair.record, a=a, b=b)]
    for step in [original.first, *original.around(facts.step)[:8]] if facts.is_resumed else ():
        for record, digests in original.records(step):
            is_it = record.kind is Kind.STATE and _key(record) == _key(pair.record)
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
