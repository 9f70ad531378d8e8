"""Which part of a trace one `tracetui record` wrote, of the many that may share it."""

import os
from pathlib import Path

from tracetui.job.launchers import current_launch, place
from tracetui.job.names import list_directory, peek_header
from tracetui.job.traces import Trace, open_trace
from tracetui.store.reading.reader import RankTrace
from tracetui.trace.errors import TraceError

from .launch import Recording


def own_part(recording: Recording, began: float) -> Trace | None:
    """What this command wrote. Other nodes' ranks may still run, and there may be thousands."""
    path = Path(recording.path)
    files = current_launch(id_is_local=False, receipts=recording.receipts).files()
    if files and path.is_dir():
        own = [file for file in list_directory(path)[0] if file.path in files]
        if own:
            attempt = max(file.attempt for file in own)
            ranks = {file.rank: RankTrace(file.path) for file in own if file.attempt == attempt}
            world_size = next(iter(ranks.values())).header.world_size
            return Trace(recording.path, ranks, world_size, attempt, attempt)
    if is_vacant(path) or (not files and place(os.environ)[1] > 1):
        return None
    try:
        trace = open_trace(path)
    except TraceError:
        if files or not recording.force:
            raise
        return None
    # With no receipt, the ranks may have run on other hosts.
    header = trace.first_rank.header
    is_new = recording.id_is_local or header.started >= began
    return trace if files or (header.run_id == recording.run_id and is_new) else None


def is_vacant(path: Path) -> bool:
    return not path.exists() or (path.is_dir() and not os.listdir(path))


def is_in_use(recording: Recording, began: float) -> bool:
    """Whether other nodes of this job may be writing the trace."""
    path = Path(recording.path)
    files = list_directory(path)[0] if path.is_dir() else []
    return any(
        header and (header.run_id == recording.run_id or header.started >= began)
        for header in (peek_header(file.path) for file in files)
    )
