"""Find the first NaN in a trace that was recorded with --stats."""

from bisect import bisect_left

import numpy as np

from tracetui.comparison.step.events import events_of
from tracetui.store.reading.reader import RankTrace
from tracetui.trace.records import STATISTICS, Kind, Step

from .accounts import subject

_NANS = STATISTICS.index("nans")
MOST_SLOTS_READ = 500_000
MOST_STEPS_READ = 2_000


def first_nan(side: str, trace: RankTrace, offset: int = 0) -> list[str]:
    """Infinities are left alone: attention masks are full of them."""
    if not trace.header.stats:
        return []
    numbers, slots, at = trace.index["step"], 0, 0
    while at < min(len(numbers), MOST_STEPS_READ) and slots < MOST_SLOTS_READ:
        step = trace.get(int(numbers[at]))
        if step is not None and _has_nan(step):
            return [f"The first NaN of {side} is {_place(trace, step, offset)}."]
        at, slots = at + 1, slots + (len(step.digests) if step else 0)
    # The rest is bisected, which finds the NaNs that last.
    rest = range(at, len(numbers))
    found = bisect_left(rest, True, key=lambda each: _has_nan(trace.get(int(numbers[each]))))
    step = trace.get(int(numbers[rest[found]])) if found < len(rest) else None
    return [f"A NaN appears in {side} {_place(trace, step, offset)}."] if step else []


def _has_nan(step: Step | None) -> bool:
    return step is not None and step.stats is not None and bool(np.any(step.stats[:, _NANS] > 0))


def _place(trace: RankTrace, step: Step, offset: int) -> str:
    values = (value for event in events_of(trace, step) for value in event.values)
    value = next(each for each in values if each.stats is not None and each.stats[_NANS] > 0)
    record = value.event.record
    inside = f" in {record.module}" if record.kind is Kind.OP and record.module else ""
    at = f", at {record.source}" if record.source else ""
    return (
        f"at step {step.number + offset}, {record.phase.value}: "
        f"{value.slot.name} of {subject(record)}{inside}{at}"
    )
