"""The user's source line: the nearest frame outside PyTorch, trainers and the recorder."""

import contextlib
import functools
import os
import sys
import sysconfig
from collections.abc import Iterable
from types import FrameType

import torch

_NOT_THE_USERS = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, __file__))
STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
# Installed files whose caller is the line to show. typing_extensions wraps deprecated functions.
_internal_paths = {"tqdm/", "typing_extensions.py"}


@functools.cache
def _describe_file(filename: str) -> tuple[str, bool]:
    """How the file is shown, and whether a frame further out is better."""
    shown = short_path(filename)
    is_installed = filename.endswith(f"-packages{os.sep}{shown}")
    is_internal = is_installed and shown.startswith(tuple(_internal_paths))
    is_generated = filename == "<string>"  # such as a dataclass's __init__
    return shown, is_generated or is_internal


def skip_paths(prefixes: Iterable[str]) -> None:
    """Prefer other frames to those of the installed files whose paths start like this."""
    if added := set(prefixes) - _internal_paths:
        _internal_paths.update(added)
        _describe_file.cache_clear()


def source_line(skip: int = 0) -> str | None:
    """The user's file and line.

    `skip` frames beyond the caller's are known to be the recorder's own.
    """
    frame: FrameType | None = sys._getframe(1 + skip)
    fallback: str | None = None
    while frame is not None:
        shown, is_internal = _describe_file(frame.f_code.co_filename)
        if shown and not is_internal:
            return _line(shown, frame.f_lineno)
        if shown and fallback is None:
            fallback = _line(shown, frame.f_lineno)
        frame = frame.f_back
    return fallback


@functools.lru_cache(maxsize=8192)
def _line(shown: str, number: int) -> str:
    # The same object each time, which later lookups need not hash or compare.
    return f"{shown}:{number}"


def site_of(filename: str) -> str | None:
    """The folder of installed packages that the file is in."""
    for marker in ("site-packages", "dist-packages"):
        before, found, _ = filename.rpartition(marker + os.sep)
        if found:
            return before + marker
    return None


def short_path(filename: str) -> str:
    """A path that reads the same in another checkout; empty for a file to pass over."""
    if filename.startswith((*_NOT_THE_USERS, "<frozen")):
        return ""
    if site := site_of(filename):
        return filename[len(site) + 1 :]
    if filename.startswith(STANDARD_LIBRARY):
        return ""
    with contextlib.suppress(OSError):
        for root in (os.getcwd(), *sys.path[:1]):
            if root and filename.startswith(root + os.sep):
                return os.path.normpath(filename[len(root) + 1 :])
    return filename
