"""The names of a trace's files, by rank and attempt, and their headers."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from tracetui.store.encoding.chunks import open_source
from tracetui.store.encoding.notes import read_header
from tracetui.trace.errors import TraceError
from tracetui.trace.metadata import Header, ProcessLaunch

MARKER_LAUNCH = ProcessLaunch("replaced")  # of the empty attempt that --force adds to an old trace
_ATTEMPT = re.compile(r"(.+)@([0-9]{1,9})", re.DOTALL)
_RANK_FILE = re.compile(r"rank-([0-9]{5}|[1-9][0-9]{5,8})\.trace(?:@([2-9]|[1-9][0-9]{1,8}))?")


class RankFile(NamedTuple):
    rank: int
    attempt: int
    path: Path


def attempt_path(path: Path, attempt: int) -> Path:
    return path if attempt == 1 else path.with_name(f"{path.name}@{attempt}")


def rank_path(directory: Path, rank: int) -> Path:
    return directory / f"rank-{rank:05}.trace"


def split_attempt(path: Path) -> tuple[Path, int] | None:
    match = _ATTEMPT.fullmatch(path.name)
    return (path.parent / match[1], int(match[2])) if match else None


def later_attempts(file: Path) -> dict[int, Path]:
    """The files that are named as attempts of this one, whatever they hold."""
    try:
        names = [name for name in os.listdir(file.parent) if name.startswith(f"{file.name}@")]
    except OSError:  # a directory can let its files be opened and still refuse to be listed
        return {}
    numbers = [split[1] for name in names if (split := split_attempt(Path(name)))]
    paths = {number: attempt_path(file, number) for number in sorted(numbers) if number > 1}
    return {number: path for number, path in paths.items() if path.name in names}


def list_directory(directory: Path) -> tuple[list[RankFile], list[str]]:
    """Its rank files in order, and the names of all else in it."""
    files, others = [], []
    for name in os.listdir(directory):
        if match := _RANK_FILE.fullmatch(name):
            files.append(RankFile(int(match[1]), int(match[2] or 1), directory / name))
        else:
            others.append(name)
    return sorted(files), sorted(others)


def header_of(file: Path) -> Header:
    with open_source(file, str(file)) as source:
        return read_header(source, str(file))


def peek_header(file: Path) -> Header | None:
    try:
        return header_of(file)
    except TraceError:
        return None


def is_marker(header: Header | None) -> bool:
    return header is not None and header.launch == MARKER_LAUNCH
