"""Catch the divergence again, this time inside a window recorded at kernel level."""

from dataclasses import dataclass

from tracetui.report.comparison import Comparison

from .pairs import Pair, Pairs
from .progress import remark

# How many steps each attempt records on either side of those where the runs have parted.
MARGINS = (1, 10, 50)
MOST_WINDOW_STEPS = 400


@dataclass(frozen=True)
class CloserLook:
    caught: Comparison | None  # what shows the origin at kernel level
    steps: tuple[int, ...]  # where each pair parted, the first pair included
    attempts: int
    is_rare: bool  # a pair ran well past that step without parting

    @property
    def is_reproduced(self) -> bool:
        return self.caught is not None or len(self.steps) > 1


def look_closer(pairs: Pairs, step: int) -> CloserLook:
    seen = [step]
    is_rare = False
    for attempt, margin in enumerate(MARGINS, 1):
        start, stop = _window(seen, margin)
        # The first attempt trusts the step. The others run on, to see where a race went.
        until = stop if attempt == 1 else max(stop, pairs.horizon(max(seen)))
        pair = pairs.run(window=(start, stop), until=until, stop_early=attempt > 1)
        if pair.first is not None:
            seen.append(pair.first.step)
        elif attempt > 1:
            is_rare = True
        if pair.first is not None and start <= pair.first.step < stop:
            return CloserLook(pair.comparison, tuple(seen), attempt, is_rare)
        if not pairs.request.versus and (replayed := _caught_by_replay(pair)):
            remark("an op gave two results for the same inputs, within one run")
            return CloserLook(replayed, tuple(seen), attempt, is_rare)
        outcome = f"parted at step {pair.first.step}" if pair.first else "did not part"
        remark(f"this time the runs {outcome}{'; widening the window' * (margin != MARGINS[-1])}")
    return CloserLook(None, tuple(seen), len(MARGINS), is_rare)


def _window(seen: list[int], margin: int) -> tuple[int, int]:
    """Of a range too long to record, the start: a race shows first where it first can."""
    start = max(min(seen) - margin, 0)
    return start, min(max(seen) + 1 + margin, start + MOST_WINDOW_STEPS)


def _caught_by_replay(pair: Pair) -> Comparison | None:
    if not pair.summary.unstable:
        return None
    run = pair.a if pair.summary.unstable[0].side == "A" else pair.b
    assert run.trace is not None
    return Comparison(run.trace)
