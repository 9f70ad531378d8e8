"""A random draw gave other numbers."""

from tracetui.comparison.step.align import Pair, one_side
from tracetui.comparison.step.events import Value
from tracetui.comparison.step.origin import OriginKind
from tracetui.trace.records import Kind, Level, Phase
from tracetui.trace.vocabulary import SlotName

from .. import generators
from ..arguments import is_an_option, is_steady
from ..facts import FROM_PYTHON, Facts, added_differs, added_value
from ..generators import STEPS_WALKED_BACK, TORCH
from ..loads import number_of
from ..ranking import Directness, Specificity, rule
from ..result import CauseKind, Evidence, Explanation, led_to, likely, shown


@rule("random-op", Directness.STATE, Specificity.MANY_FAULTS, lambda f: f.is_computed)
def random_op(facts: Facts) -> Explanation | None:
    pair = facts.origin.pair
    return explain_draw(facts, pair) if generators.drew_differently(pair) else None


def explain_draw(facts: Facts, pair: Pair) -> Explanation:
    """What a random op did, and how its generator came to differ."""
    a, b = (added_value(event, SlotName.GENERATOR_SEED) for event in (pair.a, pair.b))
    redrawn = _recomputation(facts, pair)
    is_seed_drawn = _are_drawn(facts, a, b)
    is_own = bool(a or b) and not is_seed_drawn
    why = redrawn or (_own_generator(facts, a, b) if is_own else generators.explain(facts, TORCH))
    drew = Evidence(
        "op-drew-differently",
        pair.record,
        is_before_origin=pair is not facts.origin.pair,
        has_own_generator=is_own,
        is_seed_drawn=is_seed_drawn,
        is_recomputed=bool(redrawn),
    )
    return led_to(drew, why)


def _are_drawn(facts: Facts, a: Value | None, b: Value | None) -> bool:
    """Whether both seeds differ and came from the default generator, as a sampler's does."""
    if a is None or b is None or not a.differs_from(b):
        return False
    for side, seed in enumerate((a, b)):
        events = (each for each in one_side(facts.before, side) if each.record.kind is Kind.OP)
        draws = (
            e for e in events if e.added(SlotName.RNG) and not e.added(SlotName.GENERATOR_SEED)
        )
        drawn = (number_of(value) for each in draws for value in each.values if value.is_output)
        if number_of(seed) not in drawn:
            return False
    return True


def _lacks_ops(facts: Facts) -> bool:
    return facts.origin_is(OriginKind.OBSERVED) and not facts.has_ops


@rule("random-module", Directness.STATE, Specificity.MANY_FAULTS, _lacks_ops)
def random_module(facts: Facts) -> Explanation | None:
    """The generator differed, and advanced on the way to the origin."""
    pair = facts.origin.pair
    if not pair.record.nested or not added_differs(pair, SlotName.RNG):
        return None
    last = next((each for each in reversed(facts.before) if each.is_shared and _state(each)), None)
    if last is None or not added_differs(last, SlotName.RNG):
        return None
    if len({state.digest for each in (last, pair) if (state := _state(each))}) < 2:
        return None
    why = _recomputation(facts, pair) or generators.explain(facts, TORCH)
    seen = Evidence("module-drew-differently", module=(facts.place.model, facts.place.module))
    return led_to(seen, why)


def _state(pair: Pair) -> Value | None:
    return added_value(pair.a, SlotName.RNG)


def _recomputation(facts: Facts, drawing: Pair) -> Explanation | None:
    calls = (pair.record for pair in facts.before if pair.record.kind is Kind.INPUT)
    is_backward = drawing.record.phase is Phase.BACKWARD
    is_recomputing = is_backward and any(call.phase is Phase.BACKWARD for call in calls)
    forward = (pair for pair in facts.before if pair.record.phase is Phase.FORWARD)
    if not is_recomputing or any(added_differs(pair, SlotName.RNG) for pair in forward):
        return None
    return shown(CauseKind.RNG, Evidence("recomputation-drew-anew"))


def _own_generator(facts: Facts, a: Value | None, b: Value | None) -> Explanation:
    """Why a `torch.Generator` differs, given its seed in each run."""
    if a is None or b is None:
        return shown(CauseKind.RNG, Evidence("own-generator-in-one-run", side="A" if a else "B"))
    if a.differs_from(b):
        return shown(CauseKind.RNG, Evidence("own-generator-seeds-differ", a=a, b=b))
    # An extra draw in a resumed run's first step does not rule out a state that was lost.
    earliest = max(facts.restored.first + facts.is_resumed, facts.step - STEPS_WALKED_BACK)
    for step in range(facts.step, earliest - 1, -1):
        if not all(side.has_every_op(step) for side in facts.sides):
            break
        events = (side.events(step, lambda record: record.kind is Kind.OP) for side in facts.sides)
        ours, theirs = (list(generators.op_draws(each, a.digest)) for each in events)
        for side, more, fewer in ("B", theirs, ours), ("A", ours, theirs):
            if draw := generators.first_extra(more, fewer):
                seen = Evidence("own-generator-advanced", side=side, draw=draw)
                return shown(CauseKind.RNG, seen)
    return likely(CauseKind.RNG, Evidence("own-generator-advanced"))


@rule("random-choice", Directness.ARGUMENT, Specificity.ONE_FAULT)
def random_choice(facts: Facts) -> Explanation | None:
    """A draw that went through Python, as in `if torch.rand(()) < p`, leaves no link."""
    if not facts.is_one_sided and all(map(is_an_option, facts.arguments)):
        return None
    earlier = (pair for pair in reversed(facts.before) if pair.record.name != generators.LOADER_OP)
    pair = next(filter(generators.drew_differently, earlier), None)
    if pair is None or is_steady(facts):
        return None
    side = facts.origin.side if facts.is_one_sided else None
    seen = Evidence("follows-a-draw", facts.record, side=side)
    return likely(CauseKind.RNG, seen, *explain_draw(facts, pair).evidence)


def _may_be_drawn_in_python(facts: Facts) -> bool:
    """Python's and NumPy's draws are no ops. They show as a branch, a scalar or a new tensor."""
    if not facts.is_forward or any(map(is_an_option, facts.arguments)):
        return False
    is_new = facts.is_computed and facts.record.name == FROM_PYTHON
    return bool(facts.arguments) or is_new or facts.is_one_sided


@rule("python-draw", Directness.ARGUMENT, Specificity.FEW_FAULTS, _may_be_drawn_in_python)
def python_draw(facts: Facts) -> Explanation | None:
    names = generators.in_use(facts)
    if not names or is_steady(facts):
        return None
    name, first = names[0], next(iter(facts.arguments), None)
    side = facts.origin.side if facts.is_one_sided else None
    seen = Evidence("follows-python-draw", facts.record, argument=first, side=side, generator=name)
    return likely(CauseKind.RNG, seen, *generators.explain(facts, name).evidence)


@rule("unrecorded-draw", Directness.SURROUNDINGS, Specificity.ANY_FAULT, _lacks_ops)
def unrecorded_draw(facts: Facts) -> Explanation | None:
    """A generator differs, and advanced in code whose ops were not recorded."""
    if not facts.is_forward:
        return None
    if _torch_drew_unrecorded(facts):
        seen = Evidence("step-drew-differently")
        return likely(CauseKind.RNG, seen, *generators.explain(facts, TORCH).evidence)
    return python_draw.explain(facts)


def _torch_drew_unrecorded(facts: Facts) -> bool:
    kind, step = facts.record.kind, facts.step
    is_looked_into = facts.diff.level > Level.STEP and facts.entry is not None
    if kind is not Kind.LOSS and (kind is not Kind.OUTPUT or is_looked_into):
        return False
    # Trainers restore the generator, or draw on it, between a step's start and its forward pass.
    calls = [p for p in facts.before if p.is_shared and p.record.kind is Kind.INPUT and _state(p)]
    differs = (
        added_differs(calls[-1], SlotName.RNG) if calls else generators.differs(facts, TORCH, step)
    )
    # The last step has no next one to compare with.
    at = step if facts.sides[0].generator(step + 1, TORCH) is not None else step - 1
    return differs and all(side.drew(at, TORCH) for side in facts.sides)
