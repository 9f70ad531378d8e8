"""Whether a recorded call of an op can give different bits for equal inputs."""

import functools
import re

from .call import Call, Mode
from .catalogue import CATALOGUE, Hazard, Remedy

__all__ = ["STRICT_MODE", "Call", "Hazard", "Mode", "advice", "hazard_of", "rows_for"]

STRICT_MODE = "torch.use_deterministic_algorithms(True)"

_SAFE_FROM = {Remedy.FIXES: Mode.WARN_ONLY, Remedy.FIXES_IF_STRICT: Mode.ON, Remedy.RAISES: Mode.ON}


@functools.lru_cache(maxsize=4096)
def rows_for(op: str) -> tuple[Hazard, ...]:
    # The patterns backtrack, and a name in a trace may be of any length.
    return tuple(each for each in CATALOGUE if re.fullmatch(each.ops, op[:300]))


def hazard_of(call: Call) -> Hazard | None:
    """None if the op is not known to race on this device, at this size, under these settings."""
    for row in rows_for(call.record.name):
        if row.device == call.device and row.applies(call) and _may_have_launched(row, call):
            return None if call.mode >= _SAFE_FROM.get(row.remedy, len(Mode)) else row
    return None


def _may_have_launched(row: Hazard, call: Call) -> bool:
    kernels = call.record.kernels
    if not (row.needs_kernel and kernels):
        return True
    return any(re.search(row.kernels, kernel.name) for kernel in kernels)


def advice(row: Hazard, mode: Mode) -> tuple[str, str]:
    """The fix in words, and as code."""
    if row.remedy in (Remedy.RAISES, Remedy.NONE):
        reach = "only raises here" if row.remedy is Remedy.RAISES else "does not reach this op"
        return f"Deterministic mode {reach}: {row.instead}.", row.snippet or f"# {row.instead}"
    other = f" Or {row.instead}." if row.instead else ""
    how = "without `warn_only`" if mode is Mode.WARN_ONLY else "before training"
    snippet = f"{STRICT_MODE}\n# or: {row.snippet}" if row.snippet else STRICT_MODE
    return f"Turn on deterministic mode {how}.{other}", snippet
