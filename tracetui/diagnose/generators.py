"""Why a global generator's state differs: never seeded, not restored, or drawn on, and where."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field

from tracetui.comparison.step.align import Pair, one_side
from tracetui.comparison.step.events import Event, Value
from tracetui.job.guarantees import is_chosen_seed
from tracetui.trace.errors import DamagedStep
from tracetui.trace.records import Kind, Record, Role
from tracetui.trace.vocabulary import RecordName, SlotName, drawing_op

from .checkpoint import generator_fate
from .facts import Facts, History, added_differs, added_value, fact, is_training, slots_of
from .result import CauseKind, Evidence, Explanation, likely, shown, shown_if

STEPS_WALKED_BACK = 20
TORCH = SlotName.TORCH_RNG
# DataLoader takes its base seed, and its sampler's, with this op.
LOADER_OP = "aten.random_"
# Ops and module classes that draw in training mode alone.
_DROPOUT = re.compile(r"drop|bernoulli_|rrelu|attention|stochasticdepth", re.IGNORECASE)

ModuleName = tuple[str | None, str | None]  # the model, and the module in it


@dataclass(frozen=True)
class Draw:
    """A draw by an op, or by a module. With neither, it is assumed of a loop over a DataLoader."""

    op: str | None
    module: ModuleName | None
    source: str | None
    amount: Hashable = field(repr=False)  # equal for draws that take equally much
    state: int = field(repr=False)  # of the generator before it
    training_dropout: ModuleName | None = None  # it drew in a pass that trains nothing


def _argument(event: Event, name: str) -> Value | None:
    return next((value for value in event.values if value.slot.name == name), None)


def _training_dropouts(events: list[Event]) -> dict[Event, ModuleName]:
    """Dropout's ops and results in a pass that trains nothing, with the module left training."""
    found: dict[Event, ModuleName] = {}
    trains: dict[ModuleName, bool] = {}
    validates = False
    for event in events:
        record = event.record
        if not record.nested:
            grad = added_value(event, SlotName.GRAD_ENABLED)
            learns = is_training(event) and grad is not None and grad.digest
            validates = record.kind is Kind.INPUT and not learns
        module = record.model, record.module
        if record.kind is Kind.INPUT:
            trains[module] = is_training(event)
        elif validates and trains.get(module) and _DROPOUT.search(record.name):
            found[event] = module
    return found


def _is_a_draw(event: Event) -> bool:
    """Some ops are tagged as random, and draw only when an argument says so."""
    if event.record.kind is not Kind.OP or added_value(event, SlotName.RNG) is None:
        return False
    if "attention" in event.record.name and event.record.name.startswith("aten."):
        dropout = _argument(event, "dropout_p")
        return dropout is not None and bool(dropout.digest)
    training = _argument(event, "training") or _argument(event, "train")
    return "rrelu" not in event.record.name if training is None else bool(training.digest)


def drew_differently(pair: Pair) -> bool:
    """Whether it is a random op whose generator's state differs."""
    return bool(pair.differing) and _is_a_draw(pair.event) and added_differs(pair, SlotName.RNG)


def op_draws(events: list[Event], seed: int | None = None) -> Iterator[Draw]:
    """The draws from the default generators, or from the one that has this seed."""
    dropouts = _training_dropouts(events)
    for event in events:
        state, own = added_value(event, SlotName.RNG), added_value(event, SlotName.GENERATOR_SEED)
        if state and _is_a_draw(event) and (own and own.digest) == seed:
            record = event.record
            amount = record.name, record.module, tuple(slot.shape for slot in record.outputs)
            yield Draw(record.name, None, record.source, amount, state.digest, dropouts.get(event))


def module_draws(events: list[Event]) -> Iterator[Draw]:
    """The innermost calls across which the generator advanced."""
    last: tuple[Record, int] | None = None
    outermost: Record | None = None
    dropouts = _training_dropouts(events)
    for event in events:
        record, state = event.record, added_value(event, SlotName.RNG)
        if state is None or record.kind not in (Kind.INPUT, Kind.OUTPUT):
            continue
        outermost = outermost if record.nested else record
        if record.nested and last is not None and last[1] != state.digest:
            module = record.model, record.module if record.kind is Kind.OUTPUT else record.caller
            sizes = tuple(slot.shape for slot in last[0].inputs if slot.role is Role.TENSOR)
            source = (outermost or record).source
            yield Draw(None, module, source, (module, sizes), last[1], dropouts.get(event))
        last = record, state.digest


def loader_draws(events: list[Event]) -> Iterator[Draw]:
    """A guess: each loop over a DataLoader takes a seed from the generator."""
    sources = (event.record.source for event in events if event.record.kind is Kind.BATCH)
    return (Draw(None, None, source, None, 0) for source in dict.fromkeys(sources))


def setup_draws(side: History) -> list[Draw]:
    """The draws before the first step, if that was recorded at kernel level."""
    return [
        Draw(drawing_op(slot), None, slot.name, slot.text, digest)
        for record, digests in side.records(side.first)
        if record.kind is Kind.CONTEXT and record.name == RecordName.SETUP_DRAWS
        for slot, digest in zip(record.inputs, digests, strict=False)
    ]


def first_extra(ours: list[Draw], theirs: list[Draw]) -> Draw | None:
    """Our first draw that they lack.

    Not by alignment, which pairs an extra draw with the next real one: both see the same state.
    """
    unlike = (at for at, (x, y) in enumerate(zip(ours, theirs, strict=False)) if x != y)
    shared = next(unlike, min(len(ours), len(theirs)))
    ours, theirs = ours[shared:], theirs[shared:]
    extra = Counter(each.amount for each in ours) - Counter(each.amount for each in theirs)
    lines = Counter(each.source for each in ours) - Counter(each.source for each in theirs)
    candidates = [each for each in ours if each.amount in extra]
    return min(candidates, key=lambda each: each.source not in lines, default=None)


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


def differs_at_origin(facts: Facts) -> bool:
    """Torch's generator: as the step began, or by a draw that one run alone has made since."""
    if differs(facts, TORCH, facts.step):
        return True
    calls = (pair for pair in facts.onward if pair.is_shared and pair.record.kind is Kind.INPUT)
    call = next(calls, None)
    has_moved = call is not None and added_differs(call, SlotName.RNG)
    if not (has_moved or differs(facts, TORCH, facts.step + 1)):
        return False
    return _what_advanced_it(facts, TORCH, facts.step)[0].code == "extra-draw"


@fact
def explain(facts: Facts, name: str) -> Explanation:
    if (equal := _last_equal(facts, name)) is None:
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
    finders = [op_draws] if has_ops else [module_draws, loader_draws]
    for finder in finders:
        ours, theirs = (list(finder(one_side(pairs, side))) for side in (0, 1))
        if extra := _extra_draw(ours, theirs, equal):
            return extra, finder is not loader_draws
    if has_ops:  # the state came to differ, though both runs ran the same random ops
        return Evidence("generator-set", steps=steps), False
    return Evidence("generator-advanced", generator=name, equal_at=equal, is_torch=True), True


def _pairs(facts: Facts, step: int) -> list[Pair]:
    try:
        return facts.before if step == facts.step else facts.rank.step(step).pairs
    except (KeyError, DamagedStep):
        return []


def _extra_draw(ours: list[Draw], theirs: list[Draw], equal: int | None) -> Evidence | None:
    a, b = first_extra(ours, theirs), first_extra(theirs, ours)
    if (draw := b or a) is None:
        return None
    is_assumed = draw.op is None and draw.module is None
    is_one_line = a and b and (a.op, a.module, a.source) == (b.op, b.module, b.source)
    return Evidence(
        "extra-draw",
        draw=draw,
        equal_at=equal,
        side=None if a and b else "A" if a else "B",
        draw_in_a=a if b and not is_one_line else None,
        is_other_amount=bool(is_one_line),
        training_dropout=None if a and b else draw.training_dropout,
        is_loader=draw.op == LOADER_OP or is_assumed,
        is_assumed=is_assumed,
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
        ours, theirs = map(setup_draws, facts.sides)
        if ours and theirs and (extra := _extra_draw(ours, theirs, None)):
            return shown(CauseKind.RNG, extra)
        if None not in seeds.values():
            return likely(CauseKind.RNG, Evidence("generator-advanced-in-setup"))
    return likely(CauseKind.RNG, Evidence("generator-not-seeded-alike", generator=name))


def _not_restored(facts: Facts, name: str) -> Explanation:
    original, restored, start = facts.original, facts.restored, facts.restored.first
    passed = _states_near_checkpoint(facts) if name == TORCH else set()
    for draw in setup_draws(restored) if passed else ():
        if draw.state in passed:
            seen = Evidence("draw-after-restore", draw=draw, is_loader=draw.op == LOADER_OP)
            return shown(CauseKind.RNG, seen)
    saved = generator_fate(facts, name)
    has_fix = any(each.data.get("path") for each in saved)
    for step in [original.first, *original.around(start)]:
        if original.generator(step, name) == restored.generator(start, name):
            is_initial = step == original.first
            seen = Evidence(
                "generator-not-restored", step=step, is_initial=is_initial, is_fixed_below=has_fix
            )
            return shown(CauseKind.RNG, seen, *saved)
    may_have_drawn = name == TORCH and not restored.has_every_op(start)
    seen = Evidence("generator-not-restored", may_have_drawn=may_have_drawn, is_fixed_below=has_fix)
    return likely(CauseKind.RNG, seen, *saved)


def _states_near_checkpoint(facts: Facts) -> set[int]:
    """The states that torch's generator had in the original run, around the checkpoint."""
    start = facts.restored.first
    return {
        digest
        for step in (start - 1, start)
        for record, digests in facts.original.records(step)
        if record.name != RecordName.SETUP_DRAWS
        for slot, digest in slots_of((record, digests))
        if slot.name == (TORCH if record.kind is Kind.CONTEXT else SlotName.RNG)
    }
