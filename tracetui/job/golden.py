"""The trace that --against names."""

import os
from contextlib import suppress
from pathlib import Path

from tracetui.store.reading.reader import RankTrace
from tracetui.trace.errors import TraceError

from .files import list_directory, rank_path, split_attempt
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
        sample = sample or next(iter(open_trace(golden).ranks.values()))
        is_usable = is_usable or any(
            _has_a_step(rank)
            for training in open_trace(golden).each_training
            for rank in training.ranks.values()
        )
    except TraceError as error:
        raise TraceError(f"cannot compare with {error}") from error
    if sample.header.jitter is not None:
        raise TraceError(f"cannot compare with {golden}: --jitter changed the bits of its run")
    if not is_usable:
        raise TraceError(f"cannot compare with {golden}: it holds no complete step")


def golden_ranks(golden: Path, rank: int) -> list[RankTrace]:
    """This rank's trace in each training that the golden run may have."""
    if alone := _open_rank_alone(golden, rank):
        return [alone]
    trace = open_trace(golden)
    trainings = (*trace.finished_attempts, *trace.each_training)
    return [each.ranks[rank] for each in trainings if rank in each.ranks]


def _open_rank_alone(directory: Path, rank: int) -> RankTrace | None:
    """A thousand ranks must not each open a thousand files. None if there are later attempts."""
    with suppress(OSError, TraceError):
        if all(file.attempt == 1 for file in list_directory(directory)[0]):
            found = RankTrace(rank_path(directory, rank))
            return found if found.header.rank == rank else None
    return None


def _has_a_step(rank: RankTrace) -> bool:
    return bool(rank.index["complete"].any())
