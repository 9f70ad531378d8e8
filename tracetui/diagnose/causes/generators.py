"""Why a generator's state differs: never seeded, not restored, or drawn on, and by which line."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from tracetui.comparison.step.align import Pair, one_side
from tracetui.comparison.step.events import Event
from tracetui.job.conditions import is_chosen_seed
from tracetui.report.words import steps_words
from tracetui.trace.errors import DamagedStep
from tracetui.trace.records import Kind

from . import draws
from .case import STATE_SLOT, Case, both_ways
from .closer import closer_look
from .draws import Draw

STEPS_WALKED_BACK = 20

NAMES = {"torch": "torch's generator", "python": "Python's `random`", "numpy": "`numpy.random`"}
_SEEDING = {
    "torch": "torch.manual_seed(0)",
    "python": "random.seed(0)",
    "numpy": "np.random.seed(0)",
}
_RESTORE = """\
checkpoint["rng"] = recorder.rng_state()  # when saving
recorder.set_rng_state(checkpoint["rng"])  # on resume, last before the first step"""
OWN_LOADER = "loader = DataLoader(dataset, generator=torch.Generator().manual_seed(0))"


@dataclass(frozen=True)
class Story:
    evidence: str
    fix: str
    snippet: str
    is_shown: bool = True


def in_play(case: Case) -> list[str]:
    """Python's and NumPy's generators, if they differ and were drawn on around this step.

    Unseeded ones differ between any two runs, so differing alone means nothing.
    """
    return [
        name
        for name in ("python", "numpy")
        if differs(case, name, case.step)
        and any(side.moved(at, name) for side in case.sides for at in (case.step - 1, case.step))
    ]


def differs(case: Case, name: str, step: int) -> bool:
    a, b = (side.generator(step, name) for side in case.sides)
    return None not in (a, b) and a != b


def story(case: Case, name: str) -> Story:
    equal = _last_equal(case, name)
    if equal is not None:
        found = _drawn_on(case, name, equal)
        return found if _is_readable(case, equal) else replace(found, is_shown=False)
    return _not_restored(case, name) if case.resumed else before_training(case, name)


def _last_equal(case: Case, name: str) -> int | None:
    """The last step, up to the origin's, that both runs began with the same state."""

    def is_equal(step: int) -> bool:
        return not differs(case, name, step) and _is_readable(case, step)

    low = case.restored.first
    high = max(low, case.step - STEPS_WALKED_BACK)
    for step in range(case.step, high - 1, -1):
        if is_equal(step):
            return step
    if differs(case, name, low):
        return None
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if is_equal(middle) else (low, middle)
    return low


def _is_readable(case: Case, step: int) -> bool:
    return all(side.read(step) for side in case.sides)


def _drawn_on(case: Case, name: str, equal: int) -> Story:
    steps = range(equal, min(equal + 1, case.step) + 1)
    was = f"It was equal as step {equal} began"
    if name != "torch":
        module = "random.Random(0)" if name == "python" else "np.random.default_rng(0)"
        evidence = f"{was}, and one run then drew more from it, or seeded it again."
        return Story(evidence, "Give that code a generator of its own.", f"own = {module}")

    pairs = [pair for step in steps for pair in _pairs(case, step)]
    events = [one_side(pairs, side) for side in (0, 1)]
    has_ops = all(side.has_every_op(step) for side in case.sides for step in steps)
    finders: list[Callable[[list[Event]], Iterable[Draw]]]
    finders = [draws.op_draws] if has_ops else [draws.module_draws, draws.loader_draws]
    for finder in finders:
        found = _culprit(*(list(finder(each)) for each in events))
        if found is not None and finder is draws.loader_draws:
            evidence = f"{was}. Then {found[0]}: each new iterator takes a seed from it."
            return Story(evidence, *found[1:], is_shown=False)
        if found is not None:
            return Story(f"{was}. Then {found[0]}.", *found[1:])
    if has_ops:
        return Story(
            f"{was}, and both runs ran the same random ops in {steps_words(steps)}: one run "
            "seeded or set it, or another thread drew from it.",
            "Seed once, alike in both runs. Code that must seed again can fork the generator.",
            "with torch.random.fork_rng():\n    torch.manual_seed(0)\n    ...",
            is_shown=False,
        )
    fix, commands = closer_look(case, since=equal)
    evidence = f"{was}, and one run then drew more from it, or seeded it again."
    return Story(evidence, f"Keep other code off this generator. To find the line: {fix}", commands)


def _pairs(case: Case, step: int) -> list[Pair]:
    if step == case.step:
        return case.before
    try:
        return case.rank.step(step).pairs
    except (KeyError, DamagedStep):
        return []


def _culprit(ours: list[Draw], theirs: list[Draw]) -> tuple[str, str, str] | None:
    """What happened, the fix and the snippet."""
    a, b = draws.surplus(ours, theirs), draws.surplus(theirs, ours)
    draw = b or a
    if draw is None:
        return None
    if a and b:
        other = "another amount there" if a.words == b.words else f"in {b.words}"
        text = f"A drew from it in {a.words}, and B {other}"
    else:
        text = f"only {'A' if a else 'B'} drew from it, in {draw.words}"
    if draw.what == draws.LOADER_DRAW or draw.kind == "loader":
        return text, "Give that DataLoader a generator of its own.", OWN_LOADER
    if draw.trainee is not None and not (a and b):
        text += f". {draw.trainee} was in training mode in that pass"
        fix = (
            f"Switch to eval mode for that pass, {draw.trainee} included. If it is meant to draw, "
            "fork the generator around the pass with `torch.random.fork_rng()`."
        )
        return text, fix, "model.eval()\n...  # that pass\nmodel.train()"
    line = f"the code at {draw.source}" if draw.source else "that code"
    fix = f"Fork the generator around {line}, or give it a `torch.Generator` of its own."
    return text, fix, f"with torch.random.fork_rng():\n    ...  # {line}"


def before_training(case: Case, name: str) -> Story:
    """For two fresh runs."""
    seeding = f"{_SEEDING[name]}  # or recorder.deterministic(seed=0), which seeds them all"
    fix = "Seed it alike in both runs, before anything is built."
    seeds = {side.name: side.trace.fingerprint.get(f"seed.{name}") for side in case.sides}
    unseeded = [
        side
        for side, seed in seeds.items()
        if seed == "unseeded" or (name == "torch" and seed is not None and not is_chosen_seed(seed))
    ]
    if unseeded:
        return Story(f"It was never seeded in {' or '.join(unseeded)}.", fix, seeding)
    if name == "torch" and (seed := case.setting("seed.torch")) is not None:
        return Story(f"The seeds differ: {both_ways(seed)}.", fix, seeding)
    ours, theirs = (draws.setup_draws(side) if name == "torch" else [] for side in case.sides)
    if ours and theirs and (found := _culprit(ours, theirs)) is not None:
        return Story(f"Before the first step, {found[0]}.", *found[1:])
    if name == "torch" and None not in seeds.values():
        evidence = "The seeds are equal, so one run drew more from it before the first step."
        fix = (
            "Build the same things in the same order, or fork the generator around the extra ones."
        )
        return Story(evidence, fix, "with torch.random.fork_rng():\n    ...", is_shown=False)
    evidence = "It was never seeded, or not alike: the runs began with different states."
    return Story(evidence, fix, seeding, is_shown=False)


def _not_restored(case: Case, name: str) -> Story:
    original, restored = case.original, case.restored
    state, start = restored.generator(restored.first, name), restored.first
    fix = "Save every generator in the checkpoint, and restore them just before the loop."
    passed = _states_passed(case) if name == "torch" else set()
    for draw in draws.setup_draws(restored) if passed else ():
        if draw.state in passed:
            evidence = f"{restored.name} restored it, and then drew from it in {draw.words}."
            if draw.what == draws.LOADER_DRAW:
                fix = "Give the DataLoader a generator of its own, or restore after `iter(loader)`."
                return Story(evidence, fix, OWN_LOADER)
            return Story(evidence, f"Restore the generators after {draw.source}.", _RESTORE)
    for step in [original.first, *original.around(start)]:
        if original.generator(step, name) == state:
            why = "was not restored" if step == original.first else "was saved at another moment"
            had = f"the state that {original.name} had at step {step}"
            return Story(f"It {why}: {restored.name} starts from {had}.", fix, _RESTORE)
    evidence = f"It differs from {restored.name}'s first step on: it was not restored"
    if name == "torch" and not restored.has_every_op(start):
        evidence += ", or was drawn on afterwards, as a new DataLoader iterator does"
    return Story(f"{evidence}.", fix, _RESTORE, is_shown=False)


def _states_passed(case: Case) -> set[int]:
    """Those that torch's generator had in the original run, around the checkpoint."""
    start = case.restored.first
    return {
        digest
        for step in (start - 1, start)
        for record, digests in case.original.records(step)
        if record.name != draws.SETUP_RECORD
        for slot, digest in zip((*record.inputs, *record.outputs), digests, strict=True)
        if slot.name == ("torch" if record.kind is Kind.CONTEXT else STATE_SLOT)
    }
