"""Where a new trace may go: never over another job's, and beside an earlier attempt's."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from tracetui.store.encoding.chunks import starts_as_a_trace
from tracetui.store.reading.reader import RankTrace
from tracetui.store.writing.writer import TraceWriter
from tracetui.trace.errors import TraceError, TraceExists, reason
from tracetui.trace.metadata import Header
from tracetui.trace.text import clean, fit

from . import joining, replacing
from .files import RankFile, attempt_path, later_attempts, list_directory, peek_header, rank_path
from .joining import is_other_job
from .launchers import JobContext
from .replacing import remove_file

NAMED_JOB = JobContext()
_DERIVED = re.compile(r"([0-9]+ ranks(?: at port [0-9]+)?)(?:, job ([0-9]{1,9}))?")


def claim(
    path: Path, header: Header, *, force: bool, launch: JobContext = NAMED_JOB
) -> TraceWriter:
    """Create this rank's file for this attempt. Ranks may call it at the same moment."""
    # Only processes of one node can wait for each other, and a thousand ranks need not.
    may_race = header.launch is not None and (header.world_size == 1 or header.launch.is_child)
    with _as_trace_error(path, "written"):
        _make_directory(path.parent)
    with _as_trace_error(path, "written"), launch.in_turn(path.parent if may_race else None):
        # A helper process that runs alone must not replace what the job's ranks write.
        if force and path.is_dir() != (header.world_size > 1):
            force = not launch.files()
        if header.world_size > 1 and _is_from_trial_run(path, launch):
            with suppress(OSError):  # another rank may have put the directory there already
                path.unlink()
        if joined := _id_to_join(path, header.run_id, launch):
            header, launch = replace(header, run_id=joined), replace(launch, id_is_local=False)
            if header.world_size > 1 and not path.is_dir():
                joining.move_into_directory(path, launch)
        if header.world_size == 1 and not (joined and path.is_dir()):
            header = replace(header, run_id=_inherited_id(path, header.run_id, launch))
            file = _claim_file(path, header.run_id, force)
        else:
            file, header = _claim_rank(path, header, force, launch)
        writer = TraceWriter(file, header)
        launch.note(file)
        return writer


def check_free(
    path: Path,
    *,
    run_id: str | None = None,
    place: tuple[int, int] = (0, 1),
    launch: JobContext = NAMED_JOB,
) -> None:
    """Raise what `claim` would for this rank of a job with this id, before the job is started."""
    with _as_trace_error(path, "written"):
        _make_directory(path.parent)
        exists = os.path.lexists(path)  # asked first: another rank may be making the directory
        if _id_to_join(path, run_id, launch):
            pass
        elif path.is_dir():
            files, others = list_directory(path)
            if launch.id_is_local and place[1] > 1:
                run_id = _derived_id(files, *place, launch)
            _check_directory(path, files, others, place[0], run_id)
        elif exists and not _is_from_trial_run(path, launch):
            own_id = _inherited_id(path, run_id, launch) if run_id and place[1] == 1 else None
            if not _is_run(peek_header(path), own_id):
                raise _exists_error(path)
        _check_writable(path)


def check_replaceable(path: Path) -> None:
    """Raise unless --force may replace what is there. That waits for the job's first step."""
    with _as_trace_error(path, "written"):
        _make_directory(path.parent)
        replacing.check_only_trace(path)
        _check_writable(path)


def is_taken(path: Path, run_id: str | None, place: tuple[int, int], launch: JobContext) -> bool:
    """Whether this rank would have to replace another job's trace."""
    try:
        check_free(path, run_id=run_id, place=place, launch=launch)
    except TraceExists:
        return True
    return False


def remove_trace(path: Path) -> None:
    """Remove a file with its attempts, or a directory that holds only rank files."""
    with _as_trace_error(path, "removed"):
        (replacing.remove_directory if path.is_dir() else remove_file)(path)


@contextmanager
def _as_trace_error(path: Path, verb: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TraceError(f"{path}: cannot be {verb}: {reason(error)}") from error


def _make_directory(directory: Path) -> None:
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except FileExistsError:
        raise OSError(f"{directory} is not a directory") from None


def _exists_error(path: Path, what: str | None = None) -> TraceExists:
    if what is None and path.is_symlink() and not path.exists():
        what = f"is a link to {os.readlink(path)}, which is not there"
    elif what is None and path.is_file() and not starts_as_a_trace(path):
        return replacing.not_a_trace(path)
    elif what is None:
        what = "holds another job's trace" if peek_header(path) else "already exists"
    return TraceExists(f"{path}: {what}; use --force to replace it, or choose another path")


def _is_run(header: Header | None, run_id: str | None) -> bool:
    return header is not None and run_id is not None and header.run_id == clean(fit(run_id))


def _id_to_join(path: Path, run_id: str | None, launch: JobContext) -> str | None:
    """The run id of what this job has already recorded there, with whatever world size."""
    if not launch.id:
        return None
    if not os.path.lexists(path):
        joining.await_move(path)
    if own := joining.own_run_id(path, launch):
        return own
    if launch.id_is_local:
        return None
    files = [file.path for file in list_directory(path)[0][:1]] if path.is_dir() else [path]
    return run_id if any(_is_run(peek_header(file), run_id) for file in files) else None


def _is_from_trial_run(file: Path, launch: JobContext) -> bool:
    """Whether an earlier process of this command left it, with a trial forward and no step."""
    try:
        return file in launch.files() and not RankTrace(file).index["complete"].any()
    except TraceError:
        return not file.is_file()


def _is_unwritten(file: Path) -> bool:
    """Whether the file is gone, or so new that its header is still to come."""
    try:
        return not file.stat().st_size
    except FileNotFoundError:
        return True


def _check_writable(path: Path) -> None:
    if not os.access(path if path.is_dir() else path.parent, os.W_OK | os.X_OK):
        raise TraceError(f"{path}: cannot be written: the directory is read-only")


def _check_directory(
    path: Path, files: list[RankFile], others: list[str], rank: int, run_id: str | None
) -> None:
    # A thousand ranks must not each open a thousand files.
    for file in [file for file in files if file.rank == rank] + files[:1]:
        # Asked first: a racing rank's header can arrive between the two questions.
        if run_id is not None and _is_unwritten(file.path):
            continue
        if not _is_run(peek_header(file.path), run_id):
            if file.path.is_file() and not starts_as_a_trace(file.path):
                raise replacing.not_a_trace(file.path)
            raise _exists_error(path, "holds another job's trace")
    if others and not files:
        raise replacing.not_a_trace(path)


def _claim_file(path: Path, run_id: str, force: bool) -> Path:
    if path.is_dir():
        if os.listdir(path) and not force:
            is_trace = list_directory(path)[0]
            raise _exists_error(path, "holds a trace") if is_trace else replacing.not_a_trace(path)
        remove_trace(path)
        path.unlink(missing_ok=True)  # a link to the directory
    elif _is_run(peek_header(path), run_id):
        return attempt_path(path, max(later_attempts(path), default=1) + 1)
    elif force:
        remove_file(path)
    elif os.path.lexists(path):
        raise _exists_error(path)
    return path


def _claim_rank(path: Path, header: Header, force: bool, launch: JobContext) -> tuple[Path, Header]:
    if os.path.lexists(path) and not path.is_dir():
        if not force:
            raise _exists_error(path)
        try:
            remove_file(path)
        except (OSError, TraceError):
            if not path.is_dir():  # else another rank has just put the directory there
                raise
    _make_directory(path)
    files, others = list_directory(path)
    if force and others and not files:
        replacing.check_only_trace(path)
    if launch.id_is_local:
        header = replace(header, run_id=_derived_id(files, header.rank, header.world_size, launch))
    if force:
        own = [file for file in files if file.rank == header.rank]
        surplus = [file for file in files if header.rank == 0 and file.rank >= header.world_size]
        old = {f for f in own + surplus if not _is_run(peek_header(f.path), header.run_id)}
        for file in old | set(replacing.markers_among(files)):
            replacing.remove_rank_file(file.path)
            files.remove(file)
    else:
        _check_directory(path, files, others, header.rank, header.run_id)
    attempt = joining.attempt_of_peers(files, header) or _next_attempt(files, header, launch)
    attempt = max(attempt, launch.least_attempt)
    return attempt_path(rank_path(path, header.rank), attempt), header


def _next_attempt(files: list[RankFile], header: Header, launch: JobContext) -> int:
    """The attempt that the other ranks are in, which a rank new to the job has to join."""
    own = max((file.attempt for file in files if file.rank == header.rank), default=0)
    samples = {file.attempt: file.path for file in reversed(files) if file.attempt > own}
    for attempt in sorted(samples, reverse=True):
        theirs = peek_header(samples[attempt])
        if theirs and _is_run(theirs, header.run_id):
            # This rank may have died in that attempt before it wrote anything.
            is_over = theirs.world_size != header.world_size or theirs.started < launch.restarted
            return attempt + (is_over or header.world_size == 1 or is_other_job(header, theirs))
    return own + 1


def _derived_id(files: list[RankFile], rank: int, world_size: int, launch: JobContext) -> str:
    """A run id for ranks that were given none, and may not ask each other.

    Each works out the same one from the world size and the rendezvous port. A later job may have
    those too, but a rank that finds its own file already there counts the id up.
    """
    port = os.environ.get("MASTER_PORT", "")
    stem = f"{world_size} ranks" + (f" at port {int(port)}" if port.isdecimal() else "")
    own = [file for file in files if file.rank == rank]
    for file in own[::-1] or files[:1] + files[-1:]:
        if (header := peek_header(file.path)) is None:
            continue
        match = _DERIVED.fullmatch(header.run_id)
        if match and launch.wrote(file.path, header):
            return header.run_id  # from before a restart, which may change the port and the size
        if match and match[1] == stem:
            return f"{stem}, job {int(match[2] or 1) + 1}" if own else header.run_id
    return stem


def _inherited_id(file: Path, run_id: str, launch: JobContext) -> str:
    """For a process that runs alone: the id that it made up before torchrun restarted it."""
    header = peek_header(file) if launch.id_is_local else None
    return header.run_id if header and launch.wrote(file, header) else run_id
