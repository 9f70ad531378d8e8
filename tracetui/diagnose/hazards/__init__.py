"""Whether a recorded call of an op can give different bits for equal inputs."""

import functools
import re

from .call import DeterminismLevel, OpCall
from .catalogue import CATALOGUE, Hazard, Remedy

__all__ = ["DeterminismLevel", "Hazard", "OpCall", "Remedy", "hazard_of", "hazards_for"]

_SAFE_FROM = {
    Remedy.FIXES: DeterminismLevel.WARN_ONLY,
    Remedy.FIXES_IF_STRICT: DeterminismLevel.ON,
    Remedy.RAISES: DeterminismLevel.ON,
}


@functools.lru_cache(maxsize=4096)
def hazards_for(op: str) -> tuple[Hazard, ...]:
    # The patterns backtrack, and a name in a trace may be of any length.
    return tuple(each for each in CATALOGUE if re.fullmatch(each.ops, op[:300]))


def hazard_of(call: OpCall) -> Hazard | None:
    """None if the op is not known to race on this device, at this size, under these settings."""
    for row in hazards_for(call.record.name):
        if row.device == call.device and row.applies(call) and _may_have_launched(row, call):
            return None if call.mode >= _SAFE_FROM.get(row.remedy, len(DeterminismLevel)) else row
    return None


def _may_have_launched(row: Hazard, call: OpCall) -> bool:
    kernels = call.record.kernels
    if not (row.needs_kernel and kernels):
        return True
    return any(re.search(row.kernels, kernel.name) for kernel in kernels)


def hazard_of_caught(op: str, call: OpCall | None) -> tuple[Hazard | None, DeterminismLevel]:
    """The row and the mode of an op that was seen to race. With no call, only its name is known."""
    if call is not None:
        return hazard_of(call), call.mode
    rows = hazards_for(op)
    return rows[0] if len({row.remedy for row in rows}) == 1 else None, DeterminismLevel.OFF
