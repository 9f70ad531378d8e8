"""How a further training of one command finds its place beside the earlier ones."""

import os
import time
from contextlib import suppress
from pathlib import Path

from tracetui.trace.metadata import Header

from .files import RankFile, attempt_path, later_attempts, list_directory, peek_header, rank_path
from .launchers import JobContext

MOVING_SECONDS = 30.0


def own_run_id(path: Path, launch: JobContext) -> str | None:
    """The run id under which this start of the command has written to the path, if it has."""
    files = [path]
    if launch.id and path.is_dir():
        listed = [file.path for file in list_directory(path)[0]]
        files = listed[:1] + listed[-1:]
    headers = filter(None, map(peek_header, files if launch.id else ()))
    own = (each for each in headers if each.launch and each.launch.id == launch.id)
    return next((each.run_id for each in own), None)


def move_into_directory(file: Path, launch: JobContext) -> None:
    """Make a one-process trace rank 0 of a directory, so that ranks can be added beside it.

    Its writers, if they still run, hold their files open. Ranks may call this at the same moment.
    """
    staging = _staging(file)
    try:
        staging.mkdir()
    except FileExistsError:
        await_move(file)
        return
    if file.is_dir():
        staging.rmdir()
        return
    for number, each in {**later_attempts(file), 1: file}.items():
        if peek_header(each):
            each.rename(attempt_path(rank_path(staging, 0), number))
            if each in launch.files():
                launch.note(attempt_path(rank_path(file, 0), number))
    staging.rename(file)


def await_move(path: Path) -> None:
    deadline = time.monotonic() + MOVING_SECONDS
    while os.path.lexists(_staging(path)) and time.monotonic() < deadline:
        time.sleep(0.05)


def _staging(path: Path) -> Path:
    with suppress(ValueError):
        return path.with_name(f".{path.name[-200:]}.moving")
    return path / ".moving"


def attempt_of_peers(files: list[RankFile], header: Header) -> int | None:
    """Among the jobs that one command runs at once, the attempt that this rank's peers are in."""
    if (ours := header.launch) is None or header.world_size == 1:
        return None
    taken = {file.attempt for file in files if file.rank == header.rank}
    samples = {file.attempt: file.path for file in files if file.attempt not in taken}
    for attempt in sorted(samples, reverse=True):
        other = peek_header(samples[attempt])
        if other is None or (theirs := other.launch) is None or theirs.opened < ours.born:
            continue
        job = (ours.id, ours.rendezvous, ours.restarts, header.world_size)
        if job == (theirs.id, theirs.rendezvous, theirs.restarts, other.world_size):
            return attempt
    return None


def is_other_job(ours: Header, theirs: Header) -> bool:
    """Whether these are ranks of two jobs of one command."""
    a, b = ours.launch, theirs.launch
    return a is not None and b is not None and a.id == b.id and a.rendezvous != b.rendezvous
