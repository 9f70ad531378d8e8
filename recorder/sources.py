"""The user's source line: the nearest frame outside PyTorch, trainers and the recorder."""

import contextlib
import os
import sys
import sysconfig
from types import FrameType

import torch

from .adapters.trainers import PLUMBING

_NOT_THE_USERS = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, __file__))
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


class _Shown(dict[str, tuple[str, bool]]):
    """How each file is named, and whether a frame further out is better."""

    def __missing__(self, filename: str) -> tuple[str, bool]:
        shown = short_path(filename)
        is_installed = filename.endswith(f"-packages{os.sep}{shown}")
        is_generated = filename == "<string>"  # such as a dataclass's __init__
        self[filename] = shown, is_generated or (is_installed and shown.startswith(PLUMBING))
        return self[filename]


_shown = _Shown()


def source_line(skip: int = 0) -> str | None:
    """`skip` frames beyond the caller's are known to be the recorder's own."""
    frame: FrameType | None = sys._getframe(1 + skip)
    fallback: str | None = None
    while frame is not None:
        shown, is_plumbing = _shown[frame.f_code.co_filename]
        if shown and not is_plumbing:
            return f"{shown}:{frame.f_lineno}"
        if shown and fallback is None:
            fallback = f"{shown}:{frame.f_lineno}"
        frame = frame.f_back
    return fallback


def short_path(filename: str) -> str:
    """A path that reads the same in another checkout; empty for a file to pass over."""
    if filename.startswith(_NOT_THE_USERS) or filename.startswith("<frozen"):
        return ""
    for marker in ("site-packages", "dist-packages"):
        _, found, inside = filename.rpartition(marker + os.sep)
        if found:
            return inside
    if filename.startswith(_STANDARD_LIBRARY):
        return ""
    with contextlib.suppress(OSError):
        for root in (os.getcwd(), *sys.path[:1]):
            if root and filename.startswith(root + os.sep):
                return os.path.normpath(filename[len(root) + 1 :])
    return filename
