"""Opens the trace that a new recording is checked against, or says why it cannot be used."""

import os
from contextlib import suppress
from pathlib import Path

from tracetui.store.reading.reader import RankTrace
from tracetui.trace.errors import TraceError

from .names import list_directory, rank_path, split_attempt
from .traces import open_trace


def check_golden(golden: str | Path, output: str | Path) -> None:
    """Raise unless it can be used. Call this before `output` is claimed, which may replace it."""
    named = Path(golden)
    attempt = split_attempt(named)
    written = Path(os.path.realpath(output))
    for path in (named, attempt[0]) if attempt else (named,):
        read = Path(os.path.realpath(path))
        if read.is_relative_to(written) or written.is_relative_to(read):
            raise TraceError(
                f"{golden}: the trace to compare with cannot also be the output, "
                "nor lie inside or around it; record to another path"
            )
    try:
        sample = _open_rank_alone(named, 0)
        is_usable = sample is not None and _has_a_step(sample)
        is_usable = is_usable or any(map(_has_a_step, open_trace(golden).ranks.values()))
    except TraceError as error:
        raise TraceError(f"cannot compare with {error}") from error
    if not is_usable:
        raise TraceError(f"cannot compare with {golden}: it holds no complete step")


def golden_rank(golden: Path, rank: int) -> RankTrace | None:
    return _open_rank_alone(golden, rank) or open_trace(golden).ranks.get(rank)


def _open_rank_alone(directory: Path, rank: int) -> RankTrace | None:
    """A thousand ranks must not each open a thousand files. None if there are later attempts."""
    with suppress(OSError, TraceError):
        if all(file.attempt == 1 for file in list_directory(directory)[0]):
            found = RankTrace(rank_path(directory, rank))
            return found if found.header.rank == rank else None
    return None


def _has_a_step(rank: RankTrace) -> bool:
    return bool(rank.index["complete"].any())
