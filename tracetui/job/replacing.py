"""What --force may remove, and the marker that keeps an old trace from passing for the new one."""

import stat
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tracetui.store.encoding.chunks import starts_as_a_trace
from tracetui.store.writing.writer import TraceWriter
from tracetui.trace.errors import TraceError, TraceExists
from tracetui.trace.metadata import Ending, EndKind

from .files import (
    MARKER_LAUNCH,
    RankFile,
    attempt_path,
    is_marker,
    later_attempts,
    list_directory,
    peek_header,
    rank_path,
)


def check_only_trace(path: Path) -> None:
    """Raise unless nothing is there, or a trace, or a directory that holds only rank files."""
    with suppress(FileNotFoundError):
        if not path.is_dir():
            _check_file(path)
            return
        files, others = list_directory(path)
        if others:
            raise TraceError(
                f"{path}: not replaced, as the directory holds more than a trace ({others[0]})"
            )
        for file in files[:1] + files[-1:]:  # each is checked again before it is removed
            _check_file(file.path)


def _check_file(file: Path) -> None:
    """An empty file counts as a trace whose writer was killed, and holds nothing to lose."""
    with suppress(FileNotFoundError):
        if not stat.S_ISREG(file.stat().st_mode):
            raise TraceError(f"{file}: not replaced, as it is not a regular file")
        if not starts_as_a_trace(file):
            raise not_a_trace(file)


def not_a_trace(path: Path) -> TraceExists:
    return TraceExists(
        f"{path}: already exists and is not a trace, and --force replaces traces only; "
        "choose another path"
    )


def remove_rank_file(file: Path) -> None:
    _check_file(file)
    file.unlink(missing_ok=True)


def remove_file(file: Path) -> None:
    """Remove a one-process trace with its attempts."""
    _check_file(file)
    for sibling in later_attempts(file).values():
        with suppress(FileNotFoundError):
            if sibling.is_file() and starts_as_a_trace(sibling):
                sibling.unlink()
    file.unlink(missing_ok=True)


def remove_directory(directory: Path) -> None:
    with suppress(FileNotFoundError):  # another task of the job got there first
        check_only_trace(directory)
        files = list_directory(directory)[0]
        for file in files:
            _check_file(file.path)
        for file in files:
            file.path.unlink(missing_ok=True)
        if not directory.is_symlink():
            directory.rmdir()


def mark_as_replaced(path: Path, rank: int) -> None:
    """Add an empty attempt to another job's trace, which --force is about to replace.

    The trace itself stays until the new run has a step. If that never comes, the latest attempt
    is this one, however the run ended.
    """
    with suppress(OSError, TraceError):  # another rank was first, or the new run cannot write
        if path.is_dir():
            files = list_directory(path)[0]
            own = [file for file in files if file.rank == rank] or files
            attempts = {file.attempt: file.path for file in reversed(files)}
            base, old = rank_path(path, 0), peek_header(own[-1].path) if own else None
        else:
            attempts = {1: path, **later_attempts(path)}
            base, old = path, peek_header(path)
        if old is not None and not is_marker(peek_header(attempts[max(attempts)])):
            header = replace(old, rank=0, world_size=1, launch=MARKER_LAUNCH)
            ending = Ending(EndKind.RECORDER_FAILED, "the run that was to replace it wrote no step")
            TraceWriter(attempt_path(base, max(attempts) + 1), header).close(ending)


def markers_among(files: list[RankFile]) -> list[RankFile]:
    last = [file for file in files if file.rank == 0 and file.attempt > 1][-1:]
    return [file for file in last if is_marker(peek_header(file.path))]
