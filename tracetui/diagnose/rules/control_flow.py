"""The runs took different paths: other code, other tensors, or training mode in one run alone."""

from collections import Counter

from tracetui.comparison.step.align import Pair, one_side
from tracetui.comparison.step.origin import OriginKind
from tracetui.trace.records import Kind, Level, Phase, Record
from tracetui.trace.vocabulary import SlotName, state_type

from ..facts import Facts, added_differs, is_training, side_of, was_written
from ..ranking import Directness, Specificity, rule
from ..result import CauseKind, Evidence, Explanation, likely, shown, shown_if

_MODE_DEPENDENT = ("Dropout", "BatchNorm")


@rule("input-order", Directness.SURROUNDINGS, Specificity.ONE_FAULT)
def input_order(facts: Facts) -> Explanation | None:
    """The same op got the same tensors, in another order."""
    is_shared = facts.origin_is(OriginKind.INHERITED, OriginKind.COMPUTED)
    if facts.record.kind is not Kind.OP or not is_shared:
        return None
    line = facts.record.name, facts.record.source
    pairs = [pair for pair in facts.diff.pairs if (pair.record.name, pair.record.source) == line]
    ours, theirs = (_outside_inputs(pairs, side) for side in (0, 1))
    if ours == theirs or Counter(ours) != Counter(theirs):
        return None
    kind = CauseKind.CONFIG if facts.hash_seed else CauseKind.CONTROL_FLOW
    return likely(kind, Evidence("inputs-reordered", facts.record, hash_seed=facts.hash_seed))


def _outside_inputs(pairs: list[Pair], side: int) -> list[int]:
    """The tensors that came from elsewhere; a running sum differs from its first term on."""
    events = one_side(pairs, side)
    inside = set(events)
    return [
        value.digest
        for event in events
        for value in event.values
        if value.is_tensor and not value.is_output
        if value.writer is None or value.writer.event not in inside
    ]


@rule("code-path", Directness.SURROUNDINGS, Specificity.ANY_FAULT, lambda f: f.is_one_sided)
def code_path(facts: Facts) -> Explanation | None:
    record, side = facts.record, facts.origin.side
    if record.kind is Kind.REDUCTION:
        return shown(CauseKind.CONTROL_FLOW, Evidence("extra-reduction", record, side=side))
    if record.kind not in (Kind.OP, Kind.OUTPUT, Kind.GRAD_INPUT):
        return None
    code = tuple(each.key for each in facts.settings if each.key.startswith(("git.", "code.")))
    passes = tuple(len(list(run.records(facts.step, Kind.LOSS))) for run in facts.sides)
    is_lost = facts.is_resumed and not code and _may_have_started_over(facts)
    other, commit = _counterpart(facts), facts.setting("git.commit")
    is_same = other and (record.name == other.name or record.kind is not Kind.OP)
    # The commits go into a command, and a trace may hold any text.
    is_plain = commit and all(each and str(each).isalnum() for each in (commit.a, commit.b))
    paths = Evidence(
        "code-paths-differ",
        record,
        side=side,
        where=record.source or facts.place.module,
        counterpart=other,
        is_one_line=bool(other and is_same and other.source == record.source),
        is_backward=record.kind is Kind.GRAD_INPUT,
        code_keys=code,
        commit=commit if is_plain else None,
        hash_seed=None if code else facts.hash_seed,
        backward_passes=passes if len(set(passes)) > 1 else None,
        may_be_lost_state=is_lost,
    )
    return likely(CauseKind.STATE, paths) if is_lost else shown(CauseKind.CONTROL_FLOW, paths)


def _may_have_started_over(facts: Facts) -> bool:
    """Whether the resumed run branches as the original did after as many steps."""
    original, like = facts.original, facts.record
    rewound = original.first + facts.step - facts.restored.first
    if (then := original.read(rewound)) is None or then.level < like.level:
        return True
    return len(original.calls(rewound, like)) != len(original.calls(facts.step, like))


def _counterpart(facts: Facts) -> Record | None:
    """The nearest thing that only the other run did, in the same module."""
    pair = facts.origin.pair
    place = pair.record.kind, pair.record.module, pair.record.phase
    others = [
        each
        for each in facts.diff.pairs
        if not each.is_shared and (each.a is None) != (pair.a is None) and not each.event.is_view
        if (each.record.kind, each.record.module, each.record.phase) == place
        if each.record.phase is not Phase.DATA
    ]
    nearest = min(others, key=lambda each: abs(each.position - pair.position), default=None)
    return nearest.record if nearest else None


@rule("data-flow", Directness.SURROUNDINGS, Specificity.ANY_FAULT, lambda f: f.has_ops)
def data_flow(facts: Facts) -> Explanation | None:
    """Both runs computed the same tensors, and passed on different ones."""
    if facts.symptom is None or not facts.origin_is(OriginKind.INHERITED, OriginKind.OBSERVED):
        return None
    record, a, b = facts.symptom
    if not (a.writer and b.writer and was_written(a) and was_written(b)):
        return None
    ours, theirs = a.writer.event.record, b.writer.event.record
    is_one_line = (ours.name, ours.source) == (theirs.name, theirs.source)
    writers = Evidence(
        "writers-differ", record, tensor=a.slot.name, a=ours, b=theirs, is_one_line=is_one_line
    )
    return likely(CauseKind.CONTROL_FLOW, writers)


def _may_follow_the_mode(facts: Facts) -> bool:
    is_seen = facts.origin_is(OriginKind.ONE_SIDED, OriginKind.OBSERVED)
    by_argument = facts.is_computed and bool(facts.arguments)
    return facts.record.phase is Phase.FORWARD and (is_seen or by_argument)


@rule("train-or-eval", Directness.STATE, Specificity.ONE_FAULT, _may_follow_the_mode)
def train_or_eval(facts: Facts) -> Explanation | None:
    # The call of the origin's module; without modules, the last outermost call.
    calls = (pair for pair in reversed(facts.before) if pair.record.kind is Kind.INPUT)
    is_any = facts.diff.level is Level.STEP
    call = next((pair for pair in calls if is_any or _is_of_origin(facts, pair)), None)
    if call is None or not added_differs(call, SlotName.TRAINING):
        return None
    outer = next((p for p in facts.diff.pairs[call.position :: -1] if not p.record.nested), call)
    is_eval = outer.record.kind is Kind.INPUT and not (is_training(outer.a) or is_training(outer.b))
    matters = facts.record.kind is Kind.OP or any(n in call.record.name for n in _MODE_DEPENDENT)
    eval_pass = outer.record if is_eval else None
    modes = Evidence(
        "modes-differ", call.record, a_is_training=is_training(call.a), eval_pass=eval_pass
    )
    return shown_if(matters, CauseKind.CONFIG, modes)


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
            side = side_of(call)
            again = Evidence(
                "extra-recomputation", call.record, side=side, are_statistics=are_statistics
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
