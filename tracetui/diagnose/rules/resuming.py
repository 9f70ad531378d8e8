"""A resumed run starts from state that was not saved, not loaded, cast or overwritten."""

from collections.abc import Iterator

from tracetui.comparison.step.align import Pair
from tracetui.comparison.step.judgement import full_name
from tracetui.trace.records import Kind, Role
from tracetui.trace.vocabulary import (
    PLAIN_TENSORS,
    StateType,
    state_type,
)

from ..checkpoint import StatePair, fate
from ..facts import Facts, fact
from ..loads import are_equal, written_at
from ..ranking import Directness, Specificity, rule
from ..result import (
    CauseKind,
    Evidence,
    Explanation,
    shown_if,
)
from ..starting_state import (
    StatePart,
    are_swapped,
    differing_parts,
    has_state,
    is_restored,
    optimizer_evidence,
    records_of,
    scaler_evidence,
    source_of_value,
    state_in_one_run,
    tensor_key,
    tie_evidence,
)

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_NARROW = ("bfloat16", "float16")
MOST_FOLLOWED = 300  # tensors of one part, through the checkpoint
MOST_GROUPS = 4


# Evidence that is a root cause, and not only what differs.
_ROOT_CAUSES = frozenset(
    {
        "optimizer-state-empty",
        "optimizer-state-swapped",
        "state-cast",
        "state-file-not-read",
        "state-key-differs",
        "state-never-saved",
        "state-not-loaded",
        "tensor-in-one-run",
        "tensor-is-a-copy",
        "tensor-types-differ",
        "tied-in-one-run",
        "unsaved-buffers-differ",
        "values-of-another-step",
    }
)


@rule("restored-state", Directness.ORIGIN, Specificity.FEW_FAULTS, is_restored)
def restored_state(facts: Facts) -> Explanation:
    parts = differing_parts(facts)
    moments = parts.get(StatePart.OPTIMIZER, [])
    if len(parts) == 1 and moments and not has_state(facts, facts.original, moments):
        may_resume = not facts.is_resumed
        return state_in_one_run(facts, facts.restored, moments, may_resume=may_resume)
    groups = [
        list(_not_restored(facts, part, pairs, end))
        for part, each in parts.items()
        for end, pairs in _by_fate(facts, part, each)
    ][:MOST_GROUPS]
    is_shown = all(any(map(_is_root_cause, group)) for group in groups)
    return shown_if(is_shown, CauseKind.STATE, *(each for group in groups for each in group))


def _is_root_cause(evidence: Evidence) -> bool:
    data = evidence.data
    is_placed = evidence.code == "state-overwritten" and (data["line"] or data["is_gone"])
    return evidence.code in _ROOT_CAUSES or bool(is_placed)


def _by_fate(
    facts: Facts, part: StatePart, pairs: list[Pair]
) -> list[tuple[Evidence | None, list[Pair]]]:
    """The tensors that one thing happened to, with the evidence of the first of them."""
    if part is StatePart.TIES or are_swapped(pairs):
        return [(None, pairs)]
    groups: dict[object, tuple[Evidence | None, list[Pair]]] = {}
    for pair in pairs[:MOST_FOLLOWED]:
        piece = _piece(facts, part, pair)
        end = None if piece is None else fate(facts, piece)
        alike = end and (end.code, end.data.get("line"))
        groups.setdefault(alike, (end, []))[1].append(pair)
    return [(None, pairs)] if list(groups) == [None] else list(groups.values())


def _piece(facts: Facts, part: StatePart, pair: Pair) -> StatePair | None:
    """Of an optimizer's state the largest tensor, whose bits say more than a count's."""
    values = (
        (facts.value_in(facts.original, both), facts.value_in(facts.restored, both))
        for both in pair.values
    )
    lost = [(ours, theirs) for ours, theirs in values if ours and not are_equal(ours, theirs)]
    lost = [(ours, theirs) for ours, theirs in lost if ours.slot.role is not Role.UNREAD]
    if not lost or not pair.is_shared:
        return None
    wanted, found = max(lost, key=lambda both: len(both[0].slot.shape))
    if part is StatePart.OPTIMIZER:
        return StatePair(wanted.slot.name, wanted, found, "optimizer")
    holders = {StatePart.SCALER: "scaler", StatePart.UNOWNED: None}
    is_trained = not _trained(facts) or any(key[0] == pair.record.model for key in _trained(facts))
    holder = holders.get(part, "model" if is_trained else "ema")
    return StatePair(full_name(pair.record), wanted, found, holder)


@fact
def _trained(facts: Facts) -> set[tuple[str | None, str | None, str]]:
    return {
        tensor_key(pair.record) for pair in facts.diff.pairs if pair.record.kind is Kind.GRADIENT
    }


def _not_restored(
    facts: Facts, part: StatePart, pairs: list[Pair], end: Evidence | None
) -> Iterator[Evidence]:
    """What differs and what became of it. A fix for the latter replaces the general one."""
    is_unsaved = end is None or end.code == "state-never-saved"
    has_fix = end is not None and not is_unsaved and end.data.get("under", True) is not None
    yield from _what_differs(facts, part, pairs, has_fix)
    if end is not None:
        yield end


def _what_differs(
    facts: Facts, part: StatePart, pairs: list[Pair], has_fix: bool
) -> Iterator[Evidence]:
    records, first = records_of(pairs), pairs[0].record
    if part is StatePart.OPTIMIZER:
        yield optimizer_evidence(facts, pairs, has_fix=has_fix)
    elif part is StatePart.SCALER:
        yield scaler_evidence(pairs, was_loaded=True, has_fix=has_fix)
    elif part is StatePart.TIES:
        yield tie_evidence(pairs[0], was_loaded=True)
    elif part is StatePart.UNOWNED:
        yield _unowned(facts, pairs, has_fix)
        yield from source_of_value(facts, pairs[0])
    elif part is StatePart.WEIGHTS:
        updated = _trained(facts)
        has_masters = any(module is None for _, module, _ in updated)
        are_updated = (
            not updated or has_masters or any(tensor_key(each) in updated for each in records)
        )
        yield Evidence(
            "weights-differ", records=records, are_updated=are_updated, is_fixed_below=has_fix
        )
        yield from source_of_value(facts, pairs[0])
        if not are_updated:
            yield Evidence("weights-not-updated", is_fixed_below=has_fix)
    elif any(state_type(first, slot) is StateType.UNSAVED_BUFFER for slot in first.outputs):
        yield Evidence("unsaved-buffers-differ", records=records)
    else:
        yield Evidence(
            "buffers-differ",
            records=records,
            are_statistics=first.name in _STATISTICS,
            is_fixed_below=has_fix,
        )
        yield from source_of_value(facts, pairs[0])


def _unowned(facts: Facts, pairs: list[Pair], has_fix: bool) -> Evidence:
    """They are master weights if a model has each of their shapes in a narrower dtype."""
    weights = (pair.record for pair in facts.diff.pairs if pair.record.kind is Kind.STATE)
    slots = (slot for each in weights if each.module is not None for slot in each.outputs)
    narrow = {slot.shape: slot.dtype for slot in slots if slot.dtype in _NARROW}
    own = [slot for pair in pairs for slot in pair.record.outputs]
    are_masters = own and all(each.shape in narrow and each.dtype not in _NARROW for each in own)
    found = facts.value_in(facts.restored, pairs[0].values[0]) if pairs[0].values else None
    return Evidence(
        "unowned-weights-differ",
        records=records_of(pairs),
        in_optimizer=pairs[0].record.model != PLAIN_TENSORS,
        model_dtype=narrow[own[0].shape] if are_masters else None,
        line=written_at(facts, found) if facts.is_resumed else None,
        is_fixed_below=has_fix,
    )
