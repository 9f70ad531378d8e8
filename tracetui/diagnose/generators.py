"""Why a global generator's state differs: never seeded, not restored, or drawn on, and where."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from tracetui.comparison.step.align import Pair, one_side
from tracetui.comparison.step.events import Event
from tracetui.job.conditions import is_chosen_seed
from tracetui.trace.errors import DamagedStep
from tracetui.trace.records import Kind
from tracetui.trace.vocabulary import RecordName, SlotName

from . import draws
from .draws import Draw
from .facts import Facts, fact
from .result import CauseKind, Evidence, Explanation, SettingDifference, likely, shown, shown_if

STEPS_WALKED_BACK = 20
TORCH = SlotName.TORCH_RNG


@dataclass(frozen=True)
class DrawnMore(Evidence, code="generator-advanced"):
    generator: str
    equal_at: int  # the last step that both runs began with the same state


@dataclass(frozen=True)
class ExtraDraw(Evidence, code="extra-draw"):
    a: Draw | None
    b: Draw | None
    equal_at: int | None  # None for draws before the first step


@dataclass(frozen=True)
class Reseeded(Evidence, code="generator-set"):
    """The state came to differ in these steps, though both runs ran the same random ops."""

    steps: tuple[int, ...]


@dataclass(frozen=True)
class NotSeededAlike(Evidence, code="generator-not-seeded-alike"):
    generator: str
    unseeded: tuple[str, ...] = ()  # the runs that are known not to seed it
    seeds: SettingDifference | None = None


class DrawnOnInSetup(Evidence, code="generator-advanced-in-setup"):
    """The seeds are equal, and the states at the first step are not."""


@dataclass(frozen=True)
class DrawAfterRestore(Evidence, code="draw-after-restore"):
    draw: Draw


@dataclass(frozen=True)
class GeneratorNotRestored(Evidence, code="generator-not-restored"):
    state_of_step: int | None  # where the original run had the restored run's state
    may_have_drawn: bool = False  # after it was restored, unrecorded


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
        return DrawnMore(name, equal), True
    steps = tuple(range(equal, min(equal + 1, facts.step) + 1))
    pairs = [pair for step in steps for pair in _pairs(facts, step)]
    has_ops = all(side.has_every_op(step) for side in facts.sides for step in steps)
    finders: list[Callable[[list[Event]], Iterable[Draw]]]
    finders = [draws.op_draws] if has_ops else [draws.module_draws, draws.loader_draws]
    for finder in finders:
        ours, theirs = (list(finder(one_side(pairs, side))) for side in (0, 1))
        if extra := _extra_draw(ours, theirs, equal):
            return extra, finder is not draws.loader_draws
    return (Reseeded(steps), False) if has_ops else (DrawnMore(name, equal), True)


def _pairs(facts: Facts, step: int) -> list[Pair]:
    if step == facts.step:
        return facts.before
    try:
        return facts.rank.step(step).pairs
    except (KeyError, DamagedStep):
        return []


def _extra_draw(ours: list[Draw], theirs: list[Draw], equal: int | None) -> ExtraDraw | None:
    a, b = draws.first_extra(ours, theirs), draws.first_extra(theirs, ours)
    return ExtraDraw(a, b, equal) if a or b else None


def before_training(facts: Facts, name: str) -> Explanation:
    """Why two fresh runs begin with different states."""
    seeds = {side.name: side.trace.fingerprint.get(f"seed.{name}") for side in facts.sides}
    unseeded = tuple(
        side
        for side, seed in seeds.items()
        if seed == "unseeded" or (name == TORCH and seed is not None and not is_chosen_seed(seed))
    )
    if unseeded:
        return shown(CauseKind.RNG, NotSeededAlike(name, unseeded))
    if name == TORCH:
        if differing := facts.setting("seed.torch"):
            return shown(CauseKind.RNG, NotSeededAlike(name, seeds=differing))
        ours, theirs = map(draws.setup_draws, facts.sides)
        if ours and theirs and (extra := _extra_draw(ours, theirs, None)):
            return shown(CauseKind.RNG, extra)
        if None not in seeds.values():
            return likely(CauseKind.RNG, DrawnOnInSetup())
    return likely(CauseKind.RNG, NotSeededAlike(name))


def _not_restored(facts: Facts, name: str) -> Explanation:
    original, restored, start = facts.original, facts.restored, facts.restored.first
    passed = _states_near_checkpoint(facts) if name == TORCH else set()
    for draw in draws.setup_draws(restored) if passed else ():
        if draw.state in passed:
            return shown(CauseKind.RNG, DrawAfterRestore(draw))
    for step in [original.first, *original.around(start)]:
        if original.generator(step, name) == restored.generator(start, name):
            return shown(CauseKind.RNG, GeneratorNotRestored(step))
    may_have_drawn = name == TORCH and not restored.has_every_op(start)
    return likely(CauseKind.RNG, GeneratorNotRestored(None, may_have_drawn))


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
