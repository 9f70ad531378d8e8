"""How the number or the branch that differs goes in the other steps."""

from tracetui.store.records import Record

from ..step.align import Values
from ..step.origin import Birth
from .case import Case, name_of
from .history import History

# A coin can fall alike a few times, so a branch needs more steps than a number to count as fixed.
STEADY_STEPS, LEAST_FOR_A_NUMBER, LEAST_FOR_A_BRANCH = 8, 2, 4


def is_steady(case: Case) -> bool:
    """Each run keeps its own number, or takes its own branch, step after step: that is no draw."""
    record, arguments = (case.entry or case.origin.pair).record, case.arguments()
    is_lone = case.origin.birth is Birth.ONE_SIDED
    if not (is_lone or arguments):
        return False

    def seen(side: History, step: int) -> object:
        if is_lone:
            return len(side.calls(step, record))
        return _digests(side, step, record, name_of(arguments[0]))

    def is_held(side: History, step: int) -> bool:
        held = side.read(step)
        return held is not None and held.level >= record.level

    later = range(case.step + 1, case.step + 1 + STEADY_STEPS)
    steps = [step for step in later if all(is_held(side, step) for side in case.sides)]
    a, b = (seen(side, case.step) for side in case.sides)
    if a == b or len(steps) < (LEAST_FOR_A_BRANCH if is_lone else LEAST_FOR_A_NUMBER):
        return False
    return all([seen(side, step) for side in case.sides] == [a, b] for step in steps)


def past_of(case: Case, record: Record, both: Values) -> tuple[str, bool]:
    """How a value that differs after a resume went before, and whether both runs have had it."""
    original, restored = case.original, case.restored
    ours, theirs = case.of(original, both), case.of(restored, both)
    if ours is None or theirs is None:
        return "", False
    slips = {
        case.step + 1: "as if it had stepped once too often",
        case.step - 1: "as if it had missed a step",
    }
    rewound = original.first + case.step - restored.first
    for step, how in [(rewound, "as if it had started over"), *slips.items()]:
        then = _digests(original, step, record, ours.slot.name)
        if theirs.digest in then and ours.digest not in then:
            had = f"the value that {original.name} had at step {step}"
            return f" {restored.name} has {had}, {how}.", True
    before = _digests(original, original.first, record, ours.slot.name)
    if before and ours.digest not in before:
        return f" In {original.name} it has changed since step {original.first}.", False
    return "", False


def _digests(side: History, step: int, like: Record, name: str) -> set[int]:
    return {
        digest
        for record, digests in side.calls(step, like)
        for slot, digest in zip((*record.inputs, *record.outputs), digests, strict=True)
        if slot.name == name
    }
