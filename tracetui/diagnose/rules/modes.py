"""A module ran in training mode in one run alone."""

from tracetui.comparison.step.align import Pair
from tracetui.comparison.step.origin import OriginKind
from tracetui.trace.records import Kind, Level, Phase
from tracetui.trace.vocabulary import SlotName, state_type

from ..facts import Facts, added_differs, is_training, side_of
from ..ranking import Directness, Specificity, rule
from ..result import CauseKind, Evidence, Explanation, likely, shown_if

_MODE_DEPENDENT = ("Dropout", "BatchNorm")


def _may_follow_the_mode(facts: Facts) -> bool:
    if facts.is_computed:
        return facts.record.phase is Phase.FORWARD and bool(facts.arguments)
    is_seen = facts.origin_is(OriginKind.ONE_SIDED, OriginKind.OBSERVED)
    return facts.record.phase is Phase.FORWARD and is_seen


@rule("train-or-eval", Directness.STATE, Specificity.ONE_FAULT, _may_follow_the_mode)
def train_or_eval(facts: Facts) -> Explanation | None:
    call = _enclosing_call(facts)
    if call is None or not added_differs(call, SlotName.TRAINING):
        return None
    outer = next((p for p in facts.diff.pairs[call.position :: -1] if not p.record.nested), call)
    is_eval = outer.record.kind is Kind.INPUT and not (is_training(outer.a) or is_training(outer.b))
    matters = facts.record.kind is Kind.OP or any(n in call.record.name for n in _MODE_DEPENDENT)
    modes = Evidence(
        "modes-differ",
        call.record,
        a_is_training=is_training(call.a),
        eval_pass=outer.record if is_eval else None,
    )
    return shown_if(matters, CauseKind.CONFIG, modes)


def _enclosing_call(facts: Facts) -> Pair | None:
    """The call of the origin's module; without modules, the last outermost call."""
    calls = (pair for pair in reversed(facts.before) if pair.record.kind is Kind.INPUT)
    is_any = facts.diff.level is Level.STEP
    return next((pair for pair in calls if is_any or _is_of_origin(facts, pair)), None)


def _is_of_origin(facts: Facts, pair: Pair) -> bool:
    return (pair.record.model, pair.record.module) == (facts.place.model, facts.place.module)


@rule("extra-pass", Directness.STATE, Specificity.FEW_FAULTS, lambda f: not f.is_computed)
def extra_pass(facts: Facts) -> Explanation | None:
    """One run alone ran a module in training mode, which updated its buffers."""
    module = facts.place.module
    pairs = (pair for pair in facts.diff.pairs if pair.record.module == module)
    changed = [(pair.record, a.slot) for pair in pairs for a, _ in pair.differing]
    are_statistics = any("running_" in each.name for both in changed for each in both)
    has_buffers = any(kind.is_buffer for both in changed if (kind := state_type(*both)))
    if not (are_statistics or has_buffers):
        return None

    def updated_by(outer: Pair, call: Pair) -> Explanation:
        inner = None if is_training(outer.event) else call.record
        found = Evidence(
            "extra-pass",
            outer.record,
            side=side_of(outer),
            are_statistics=are_statistics,
            training_module=inner,
        )
        return shown_if(are_statistics, CauseKind.CONTROL_FLOW, found)

    calls = _one_sided_calls(facts)
    own = [(outer, call) for outer, call in calls if _is_of_origin(facts, call)]
    for outer, call in own:
        if is_training(call.event) and call.record.phase is Phase.BACKWARD:
            again = Evidence(
                "extra-recomputation",
                call.record,
                side=side_of(call),
                are_statistics=are_statistics,
            )
            return shown_if(are_statistics, CauseKind.CONTROL_FLOW, again)
        if is_training(call.event) and not outer.is_shared:
            return updated_by(outer, call)
    # Only a module's own flag says its mode. Without its calls, the outermost ones stand in.
    if own or (are_statistics and facts.diff.covers(module)):
        return None
    outermost = [outer for outer, call in calls if outer is call]
    for outer in outermost:
        if is_training(outer.event):
            return updated_by(outer, outer)
    for outer in outermost:
        if are_statistics and module and outer.record.model == facts.place.model:
            seen = Evidence("extra-eval-pass", outer.record, side=side_of(outer), module=module)
            return likely(CauseKind.CONTROL_FLOW, seen)
    return None


def _one_sided_calls(facts: Facts) -> list[tuple[Pair, Pair]]:
    """Module calls of one run alone, each after the record that began its pass; latest first."""
    found, outer = [], facts.diff.pairs[0]
    for pair in [*facts.before, facts.origin.pair]:
        outer = outer if pair.record.nested else pair
        if pair.record.kind is Kind.INPUT and not pair.is_shared:
            found.append((outer, pair))
    return found[::-1]
