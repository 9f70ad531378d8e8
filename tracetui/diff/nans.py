"""Find the first NaN in a trace that was recorded with --stats."""

import numpy as np

from tracetui.store.errors import DamagedStep
from tracetui.store.reader import RankTrace
from tracetui.store.records import STATISTICS, Kind

from .accounts import subject
from .events import events_of

_NANS = STATISTICS.index("nans")


def first_nan(side: str, trace: RankTrace, offset: int = 0) -> list[str]:
    """Infinities are left alone: attention masks are full of them."""
    for number in trace.index["step"].tolist() if trace.header.stats else ():
        try:
            step = trace.read(number)
        except DamagedStep:
            continue
        if step.stats is None or not np.any(step.stats[:, _NANS] > 0):
            continue
        values = (value for event in events_of(trace, step) for value in event.values)
        value = next(each for each in values if each.stats is not None and each.stats[_NANS] > 0)
        record = value.event.record
        inside = f" in {record.module}" if record.kind is Kind.OP and record.module else ""
        at = f", at {record.source}" if record.source else ""
        return [
            f"The first NaN of {side} is at step {number + offset}, {record.phase.value}: "
            f"{value.slot.name} of {subject(record)}{inside}{at}."
        ]
    return []
