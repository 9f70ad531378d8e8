"""Where a new trace may go: never over another job's, and beside an earlier attempt's."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .errors import TraceError, TraceExists, reason
from .metadata import Header
from .names import RankFile, attempt_path, later_attempts, list_directory, peek_header, rank_path
from .text import clean, fit
from .writer import TraceWriter


def claim(path: Path, header: Header, *, force: bool) -> TraceWriter:
    """Create this rank's file for this attempt. Ranks may call it at the same moment."""
    with _reporting(path, "written"):
        _make_directory(path.parent)
        if header.world_size == 1:
            return TraceWriter(_claim_file(path, header.run_id, force), header)
        return TraceWriter(_claim_rank(path, header, force), header)


def check_free(path: Path, *, run_id: str | None = None) -> None:
    """Raise what `claim` would for a job with this id, before the job is started."""
    with _reporting(path, "written"):
        _make_directory(path.parent)
        is_directory = path.is_dir()
        if is_directory:
            files, others = list_directory(path)
            _check_directory(path, files, others, run_id)
        elif os.path.lexists(path) and not _is_of_run(path, run_id):
            raise _in_the_way(path)
        if not os.access(path if is_directory else path.parent, os.W_OK | os.X_OK):
            raise TraceError(f"{path}: cannot be written: the directory is read-only")


def remove_trace(path: Path) -> None:
    """Remove a file with its attempts, or a directory that holds only rank files."""
    with _reporting(path, "removed"):
        if not path.is_dir():
            _remove_file(path)
            return
        with suppress(FileNotFoundError):  # another task of the job got there first
            files, others = list_directory(path)
            if others:
                raise TraceError(
                    f"{path}: not replaced, as the directory holds more than a trace ({others[0]})"
                )
            for file in files:
                file.path.unlink(missing_ok=True)
            if not path.is_symlink():
                path.rmdir()


@contextmanager
def _reporting(path: Path, verb: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TraceError(f"{path}: cannot be {verb}: {reason(error)}") from error


def _make_directory(directory: Path) -> None:
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except FileExistsError:
        raise OSError(f"{directory} is not a directory") from None


def _in_the_way(path: Path, what: str | None = None) -> TraceExists:
    if what is None:
        what = "holds another job's trace" if peek_header(path) else "already exists"
    return TraceExists(f"{path}: {what}; use --force to replace it, or choose another path")


def _is_run(header: Header | None, run_id: str | None) -> bool:
    return header is not None and run_id is not None and header.run_id == clean(fit(run_id))


def _is_of_run(file: Path, run_id: str | None) -> bool:
    return _is_run(peek_header(file), run_id)


def _is_unwritten(file: Path) -> bool:
    """Whether the file is gone, or so new that its header is still to come."""
    try:
        return not file.stat().st_size
    except FileNotFoundError:
        return True


def _remove_file(file: Path) -> None:
    if file.exists() and not file.is_file() and not file.is_symlink():
        raise TraceError(f"{file}: not replaced, as it is not a regular file")
    for sibling in later_attempts(file).values():
        if peek_header(sibling) or _is_unwritten(sibling):
            sibling.unlink(missing_ok=True)
    file.unlink(missing_ok=True)


def _check_directory(
    path: Path, files: list[RankFile], others: list[str], run_id: str | None
) -> None:
    for file in files:
        # Asked first: a racing rank's header can arrive between the two questions.
        if run_id is not None and _is_unwritten(file.path):
            continue
        if not _is_of_run(file.path, run_id):
            raise _in_the_way(path, "holds another job's trace")
    if others and not files:
        raise _in_the_way(path, "is a directory that is not empty")


def _claim_file(path: Path, run_id: str, force: bool) -> Path:
    if path.is_dir():
        if os.listdir(path) and not force:
            raise _in_the_way(path, "is a directory that is not empty")
        remove_trace(path)
        path.unlink(missing_ok=True)  # a link to the directory
    elif _is_of_run(path, run_id):
        return attempt_path(path, max(later_attempts(path), default=1) + 1)
    elif force:
        _remove_file(path)
    elif os.path.lexists(path):
        raise _in_the_way(path)
    return path


def _claim_rank(path: Path, header: Header, force: bool) -> Path:
    if os.path.lexists(path) and not path.is_dir():
        if not force:
            raise _in_the_way(path)
        try:
            _remove_file(path)
        except (OSError, TraceError):
            if not path.is_dir():  # else another rank has just put the directory there
                raise
    _make_directory(path)
    files, others = list_directory(path)
    own = [file for file in files if file.rank == header.rank]
    if force:
        spare = [file for file in files if header.rank == 0 and file.rank >= header.world_size]
        for file in own + spare:
            if not _is_of_run(file.path, header.run_id):
                file.path.unlink(missing_ok=True)
                files.remove(file)
    else:
        # A sample: a thousand ranks must not each open a thousand files.
        _check_directory(path, own + files[:1], others, header.run_id)
    return attempt_path(rank_path(path, header.rank), _next_attempt(files, header))


def _next_attempt(files: list[RankFile], header: Header) -> int:
    """The attempt that the other ranks are in, which a rank new to the job has to join."""
    own = max((file.attempt for file in files if file.rank == header.rank), default=0)
    samples = {file.attempt: file.path for file in reversed(files) if file.attempt > own}
    for attempt in sorted(samples, reverse=True):
        theirs = peek_header(samples[attempt])
        if theirs and _is_run(theirs, header.run_id):
            return attempt if theirs.world_size == header.world_size else attempt + 1
    return own + 1
