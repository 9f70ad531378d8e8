"""Opens the trace that a new recording is checked against, or says why it cannot serve."""

import os
from pathlib import Path

from .errors import TraceError
from .names import split_attempt
from .trace import Trace, open_trace


def open_golden(golden: str | Path, output: str | Path) -> Trace:
    """Call this before `output` is claimed: replacing it must never cost the golden trace."""
    named = Path(golden)
    attempt = split_attempt(named)
    for path in (named, attempt[0]) if attempt else (named,):
        if _overlap(path, Path(output)):
            raise TraceError(
                f"{golden}: the trace to compare with cannot also be the output, "
                "nor lie inside or around it; record to another path"
            )
    try:
        trace = open_trace(golden)
    except TraceError as error:
        raise TraceError(f"cannot compare with {error}") from error
    if not any(rank.index["complete"].any() for rank in trace.ranks.values()):
        raise TraceError(f"cannot compare with {golden}: it holds no complete step")
    return trace


def _overlap(one: Path, other: Path) -> bool:
    one, other = Path(os.path.realpath(one)), Path(os.path.realpath(other))
    return one.is_relative_to(other) or other.is_relative_to(one)
