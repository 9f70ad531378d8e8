"""Why a global generator's state differs: never seeded, not restored, or drawn on, and where."""

from collections.abc import Callable, Iterable

from tracetui.comparison.step.align import Pair, one_side
from tracetui.comparison.step.events import Event
from tracetui.job.conditions import is_chosen_seed
from tracetui.trace.errors import DamagedStep
from tracetui.trace.records import Kind
from tracetui.trace.vocabulary import RecordName, SlotName

from . import draws
from .draws import Draw
from .facts import Facts, fact
from .result import CauseKind, Evidence, Explanation, likely, shown, shown_if

STEPS_WALKED_BACK = 20
TORCH = SlotName.TORCH_RNG


def in_use(facts: Facts) -> list[str]:
    """Python's and NumPy's generators, if they differ and were drawn on around this step.

    Unseeded ones differ between any two runs, so differing alone means nothing.
    """
    names = SlotName.PYTHON_RNG, SlotName.NUMPY_RNG
    return [name for name in names if differs(facts, name, facts.step) and drawn_on(facts, name)]


def drawn_on(facts: Facts, name: str) -> bool:
    return any(side.drew(at, name) for side in facts.sides for at in (facts.step - 1, facts.step))


def differs(facts: Facts, name: str, step: int) -> bool:
    a, b = (side.generator(step, name) for side in facts.sides)
    return None not in (a, b) and a != b


def explain(facts: Facts, name: str) -> Explanation:
    return _explain_torch(facts) if name == TORCH else _explain(facts, name)


@fact
def _explain_torch(facts: Facts) -> Explanation:
    """Cached, as it aligns other steps."""
    return _explain(facts, TORCH)


def _explain(facts: Facts, name: str) -> Explanation:
    equal = _last_equal(facts, name)
    if equal is None:
        return _not_restored(facts, name) if facts.is_resumed else before_training(facts, name)
    evidence, is_shown = _what_advanced_it(facts, name, equal)
    return shown_if(is_shown and _is_readable(facts, equal), CauseKind.RNG, evidence)


def _last_equal(facts: Facts, name: str) -> int | None:
    """The last step, up to the origin's, that both runs began with the same state."""

    def is_equal(step: int) -> bool:
        return not differs(facts, name, step) and _is_readable(facts, step)

    low = facts.restored.first
    high = max(low, facts.step - STEPS_WALKED_BACK)
    for step in range(facts.step, high - 1, -1):
        if is_equal(step):
            return step
    if differs(facts, name, low):
        return None
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if is_equal(middle) else (low, middle)
    return low


def _is_readable(facts: Facts, step: int) -> bool:
    return all(side.read(step) for side in facts.sides)


def _what_advanced_it(facts: Facts, name: str, equal: int) -> tuple[Evidence, bool]:
    """The evidence, and whether it is more than a guess."""
    if name != TORCH:
        return Evidence("generator-advanced", generator=name, equal_at=equal), True
    steps = tuple(range(equal, min(equal + 1, facts.step) + 1))
    pairs = [pair for step in steps for pair in _pairs(facts, step)]
    has_ops = all(side.has_every_op(step) for side in facts.sides for step in steps)
    finders: list[Callable[[list[Event]], Iterable[Draw]]]
    finders = [draws.op_draws] if has_ops else [draws.module_draws, draws.loader_draws]
    for finder in finders:
        ours, theirs = (list(finder(one_side(pairs, side))) for side in (0, 1))
        if extra := _extra_draw(ours, theirs, equal):
            return extra, finder is not draws.loader_draws
    if has_ops:  # the state came to differ, though both runs ran the same random ops
        return Evidence("generator-set", steps=steps), False
    return Evidence("generator-advanced", generator=name, equal_at=equal, is_torch=True), True


def _pairs(facts: Facts, step: int) -> list[Pair]:
    if step == facts.step:
        return facts.before
    try:
        return facts.rank.step(step).pairs
    except (KeyError, DamagedStep):
        return []


def _extra_draw(ours: list[Draw], theirs: list[Draw], equal: int | None) -> Evidence | None:
    a, b = draws.first_extra(ours, theirs), draws.first_extra(theirs, ours)
    if (draw := b or a) is None:
        return None
    is_one_line = a and b and (a.op, a.module, a.source) == (b.op, b.module, b.source)
    return Evidence(
        "extra-draw",
        draw=draw,
        equal_at=equal,
        side=None if a and b else "A" if a else "B",
        draw_in_a=a if b and not is_one_line else None,
        is_other_amount=bool(is_one_line),
        training_dropout=None if a and b else draw.training_dropout,
        is_loader=draw.op == draws.LOADER_OP or draw.is_assumed,
        is_assumed=draw.is_assumed,
    )


def before_training(facts: Facts, name: str) -> Explanation:
    """Why two fresh runs begin with different states."""
    seeds = {side.name: side.trace.fingerprint.get(f"seed.{name}") for side in facts.sides}
    unseeded = tuple(
        side
        for side, seed in seeds.items()
        if seed == "unseeded" or (name == TORCH and seed is not None and not is_chosen_seed(seed))
    )
    if unseeded:
        seen = Evidence("generator-not-seeded-alike", generator=name, unseeded=unseeded)
        return shown(CauseKind.RNG, seen)
    if name == TORCH:
        if differing := facts.setting("seed.torch"):
            seen = Evidence("generator-not-seeded-alike", generator=name, seeds=differing)
            return shown(CauseKind.RNG, seen)
        ours, theirs = map(draws.setup_draws, facts.sides)
        if ours and theirs and (extra := _extra_draw(ours, theirs, None)):
            return shown(CauseKind.RNG, extra)
        if None not in seeds.values():
            return likely(CauseKind.RNG, Evidence("generator-advanced-in-setup"))
    return likely(CauseKind.RNG, Evidence("generator-not-seeded-alike", generator=name))


def _not_restored(facts: Facts, name: str) -> Explanation:
    original, restored, start = facts.original, facts.restored, facts.restored.first
    passed = _states_near_checkpoint(facts) if name == TORCH else set()
    for draw in draws.setup_draws(restored) if passed else ():
        if draw.state in passed:
            seen = Evidence("draw-after-restore", draw=draw, is_loader=draw.op == draws.LOADER_OP)
            return shown(CauseKind.RNG, seen)
    for step in [original.first, *original.around(start)]:
        if original.generator(step, name) == restored.generator(start, name):
            seen = Evidence("generator-not-restored", step=step, is_initial=step == original.first)
            return shown(CauseKind.RNG, seen)
    may_have_drawn = name == TORCH and not restored.has_every_op(start)
    return likely(CauseKind.RNG, Evidence("generator-not-restored", may_have_drawn=may_have_drawn))


def _states_near_checkpoint(facts: Facts) -> set[int]:
    """The states that torch's generator had in the original run, around the checkpoint."""
    start = facts.restored.first
    return {
        digest
        for step in (start - 1, start)
        for record, digests in facts.original.records(step)
        if record.name != RecordName.SETUP_DRAWS
        for slot, digest in zip((*record.inputs, *record.outputs), digests, strict=True)
        if slot.name == (TORCH if record.kind is Kind.CONTEXT else SlotName.RNG)
    }
