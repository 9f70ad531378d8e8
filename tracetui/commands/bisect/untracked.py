"""Which of the checkout's untracked files each run gets a copy of.

They are copied, as a link would let a run overwrite the user's outputs and checkpoints.
"""

import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..hunt.runs import COMMANDS_FILE
from .repository import Repository

MOST_BYTES = 256 << 20
LEAST_FILE_BYTES = 16 << 10  # what a smaller file counts as, since each takes time to copy
_NEVER_COPIED = {".git", "__pycache__", ".mypy_cache", ".pytest_cache", ".ruff_cache"}
_ENVIRONMENT_MARKS = "pyvenv.cfg", "conda-meta"


@dataclass(frozen=True)
class Untracked:
    """Paths are relative to the checkout."""

    copied: tuple[Path, ...]
    too_large: tuple[Path, ...]
    environments: tuple[Path, ...]  # of Python, which are used where they are


def survey(repository: Repository, passed_over: Collection[Path]) -> Untracked:
    """The smallest files and folders are taken first, each whole or not at all."""
    root = repository.root
    environments: list[Path] = []

    def files_in(path: Path) -> Iterator[Path]:
        whole = root / path
        if path.name in _NEVER_COPIED or whole in passed_over:
            return
        if any(os.path.exists(whole / mark) for mark in _ENVIRONMENT_MARKS):
            environments.append(path)
        elif os.path.islink(whole) or os.path.isfile(whole):
            yield path
        elif not _holds_runs(whole):
            with suppress(OSError):
                for name in sorted(os.listdir(whole)):
                    yield from files_in(path / name)

    measured = []
    for entry in map(Path, repository.untracked()):
        size, files = 0, []
        for file in files_in(entry):
            with suppress(OSError):
                size += max((root / file).lstat().st_size, LEAST_FILE_BYTES)
                files.append(file)
            if size > MOST_BYTES:
                break
        measured.append((size, entry, files))
    total, copied, too_large = 0, [], []
    for size, entry, files in sorted(measured):
        if (total := total + size) <= MOST_BYTES:
            copied += files
        else:
            too_large.append(entry)
    return Untracked(tuple(copied), tuple(too_large), tuple(environments))


def _holds_runs(folder: Path) -> bool:
    """Whether it is the folder of an earlier hunt or bisection."""
    return os.path.exists(folder / COMMANDS_FILE) and any(folder.glob("1-*.log"))
