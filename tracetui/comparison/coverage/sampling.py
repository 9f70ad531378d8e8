"""Reads a few of the steps that the index proves equal: equal hashes do not say what they cover."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tracetui.store.reading.reader import RankTrace
from tracetui.trace.records import Level

from ..shared_steps import SharedSteps
from .tally import Tally

MOST_STEPS_READ = 32
MOST_SLOTS_READ = 200_000


def count_equal_steps(
    tally: Tally, a: RankTrace, shared: SharedSteps, equal: NDArray[np.bool_], *, thorough: bool
) -> list[int]:
    """The other steps were counted as they were judged. Returns the places of damaged ones."""
    damaged: list[int] = []

    def count(at: int) -> int:
        if (step := a.get(int(shared.numbers[at]))) is None:
            damaged.append(at)
            return 0
        if thorough or not tally.knows(step):
            step = replace(step, level=Level(int(shared.levels[at])))
            tally.add_equal(a, step, whole=bool(shared.complete[at]))
        return len(step.digests)

    if not shared.complete.any():
        return damaged
    last = len(equal) - 1 if shared.complete[-1] else len(equal) - 2
    while last > 0 and not shared.with_state[last]:
        last -= 1
    if not thorough:
        if equal[last] and tally.is_new_state(int(shared.columns("state")[0][last])):
            count(last)
        return damaged
    slots = sum(count(at) for at in sorted({0, last, len(equal) - 1}) if equal[at])
    # A model may be trained and freed in mid-run.
    steps = min(MOST_STEPS_READ, last, MOST_SLOTS_READ // (slots or 1))
    for at in np.linspace(0, last, steps, endpoint=False).astype(int)[1:].tolist():
        if equal[at]:
            count(at)
    if shared.closing_step is not None and equal[-1] and (closing := a.closing()):
        tally.add_equal(a, closing, whole=False)
    return damaged
