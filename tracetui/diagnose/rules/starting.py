"""Two runs that both start afresh start from different state."""

from tracetui.comparison.step.align import Pair
from tracetui.trace.records import Phase
from tracetui.trace.vocabulary import SlotName

from .. import generators, sources
from ..facts import Facts, History
from ..loads import are_equal, loads
from ..ranking import Directness, Specificity, rule
from ..result import (
    CauseKind,
    Confidence,
    Evidence,
    Explanation,
    likely,
    shown,
    shown_if,
    unexplained,
)
from ..starting_state import (
    StatePart,
    are_swapped,
    differing_parts,
    follows_unread,
    has_state,
    is_restored,
    optimizer_evidence,
    optimizer_load,
    records_of,
    scaler_evidence,
    source_of_value,
    state_in_one_run,
    tie_evidence,
    types_differ,
)


def _is_built_anew(facts: Facts) -> bool:
    return facts.place.phase is Phase.INIT and not (follows_unread(facts) or is_restored(facts))


@rule("initial-state", Directness.ORIGIN, Specificity.FEW_FAULTS, _is_built_anew)
def initial_state(facts: Facts) -> Explanation:
    parts = differing_parts(facts)
    pairs = [pair for each in parts.values() for pair in each]
    if set(parts) == {StatePart.SCALER}:
        return shown(CauseKind.CONFIG, scaler_evidence(pairs, was_loaded=False))
    if set(parts) == {StatePart.OPTIMIZER}:
        return _optimizers_start_apart(facts, pairs)
    if set(parts) == {StatePart.TIES}:
        return shown(CauseKind.INIT, tie_evidence(pairs[0], was_loaded=False))
    built = StatePart.WEIGHTS, StatePart.UNOWNED, StatePart.BUFFERS
    for pair in (pair for part in built for pair in parts.get(part, [])):
        if not pair.differing or types_differ(*pair.differing[0]):
            dtypes = [value.slot.dtype for both in pair.differing[:1] for value in both]
            dtype = dtypes[0] if len(set(dtypes)) > 1 else None
            kind = CauseKind.INIT if dtype is None else CauseKind.CONFIG
            seen = Evidence("models-differ", dtype=dtype)
            return shown(kind, seen, *source_of_value(facts, pair))
    if are_swapped(pairs):
        return shown(CauseKind.INIT, Evidence("initial-weights-swapped", records=records_of(pairs)))
    if loaded := [each for side in facts.sides if (each := _loaded(facts, side, pairs[0]))]:
        return shown(CauseKind.INIT, *loaded, Evidence("load-alike"))
    is_drawn = generators.differs(facts, generators.TORCH, facts.step)
    seen = Evidence(
        "initial-weights-differ",
        records=records_of(pairs),
        generator_differs=is_drawn,
        suspects=() if is_drawn else _suspects(facts),
    )
    if not is_drawn:
        return likely(CauseKind.INIT, seen)
    why = generators.before_training(facts, generators.TORCH)
    return shown_if(why.confidence is Confidence.SHOWN, CauseKind.INIT, seen, *why.evidence)


def _suspects(facts: Facts) -> tuple[str, ...]:
    """What these runs have that can fill a weight, other than torch's generator."""
    may_be_unseen = not sources.are_all_seen(facts)
    is_drawn = any(
        sources.was_drawn_in_setup(side, name) and generators.differs(facts, name, side.first)
        for side in facts.sides
        for name in (SlotName.NUMPY_RNG, SlotName.PYTHON_RNG)
    )
    possible = {
        "global-generator": is_drawn,
        "unfilled": True,
        "generator-object": may_be_unseen or sources.live_generators(facts),
        "file-order": sources.reordered(facts),
        "set-order": facts.hash_seed or not sources.has_hash_seed(facts),
        "weight-source": True,
    }
    return tuple(name for name, is_possible in possible.items() if is_possible)


def _loaded(facts: Facts, side: History, pair: Pair) -> Evidence | None:
    """The tensor came from a file, so no generator is to blame."""
    value = facts.value_in(side, pair.differing[0]) if pair.differing else None
    for entry in loads(facts, side).read if value and value.digest else ():
        if value and value.slot.shape and are_equal(entry.value, value):
            return Evidence("weights-from-a-file", pair.record, side=side.name, line=entry.line)
    return None


def _optimizers_start_apart(facts: Facts, pairs: list[Pair]) -> Explanation:
    """Neither run is known to resume the other, so the one with no state may be the right one."""
    full = [side for side in facts.sides if has_state(facts, side, pairs)]
    lines = [optimizer_load(facts, side) for side in full]
    if len(full) == 1:
        other = next(side for side in facts.sides if side is not full[0])
        return state_in_one_run(facts, full[0], pairs, may_resume=any(loads(facts, other)))
    if any(lines):
        seen = optimizer_evidence(facts, pairs)
        return shown_if(are_swapped(pairs), CauseKind.STATE, seen)
    slots = tuple(dict.fromkeys(a.slot.name for pair in pairs for a, _ in pair.differing))
    seen = Evidence("optimizers-start-apart", records=records_of(pairs), slots=slots or ("state",))
    return likely(CauseKind.CONFIG, seen)


@rule("earlier-steps", Directness.ORIGIN, Specificity.FEW_FAULTS, follows_unread)
def earlier_steps(facts: Facts) -> Explanation:
    return unexplained(Evidence("differed-before-the-window", step=facts.step))
