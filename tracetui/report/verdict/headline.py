"""The verdict in one plain sentence."""

import re

from tracetui.comparison.step.origin import OriginKind
from tracetui.trace.records import Phase

from ..summary import Finding, Unstable
from ..words import count, module_words

_PHASES = {Phase.REDUCE: "the gradients' reduce", Phase.OPTIMIZER: "the optimizer phase"}


def diverged(first: Finding, birth: OriginKind, ranks: int) -> str:
    on_rank = f" on rank {first.rank}" if ranks > 1 and first.rank is not None else ""
    where = place_words(first, is_gap=birth is OriginKind.GAP)
    healed = ", but the difference healed" if first.healed else ""
    return f"The runs diverge at step {first.step}{on_rank}{where}{healed}."


def place_words(first: Finding, *, is_gap: bool = False) -> str:
    """What follows "at step N" in a sentence."""
    place = module_words(first.model, first.module) if first.module is not None else None
    if first.phase is Phase.INIT:
        tensor = ".".join(part for part in (first.module or first.model, first.tensor) if part)
        where = f", starting from different state in {tensor}"
    elif first.phase is Phase.DATA:
        where = ", in the data"
    elif first.phase is None:
        where = ""
    elif first.phase in _PHASES:
        where = f", in {_PHASES[first.phase]}{f', at {place}' if place else ''}"
    else:
        where = f", in the {first.phase.value} pass{f' of {place}' if place else ''}"
    return where + (f" ({'just after ' if is_gap else ''}{first.op})" if first.op else "")


def self_disagreement(unstable: tuple[Unstable, ...]) -> str:
    first = unstable[0].finding
    place = f" in {module_words(first.model, first.module)}" if first.module is not None else ""
    others = f", as {'does' if len(unstable) == 2 else 'do'} {count(len(unstable) - 1, 'other op')}"
    return (
        f"{first.op}{place} disagrees with itself, first at step {first.step}"
        f"{others if len(unstable) > 1 else ''}."
    )


def inconclusive(problem: str, steps: int) -> str:
    reason = re.split(r"; |: (?=[a-z])", problem)[0].rstrip(".")
    reason = reason if reason[1:2] in (" ", ":") else reason[0].lower() + reason[1:]
    if not steps:
        return f"The comparison is inconclusive: {reason}."
    return f"The runs agree in {count(steps, 'step')}, but that is inconclusive: {reason}."
