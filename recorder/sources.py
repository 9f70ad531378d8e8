"""The user's source line: the nearest frame outside PyTorch and the recorder."""

import contextlib
import os
import sys
import sysconfig
from types import FrameType

import torch

_NOT_THE_USERS = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, __file__))
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_shown: dict[str, str] = {}


def source_line() -> str | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        filename = frame.f_code.co_filename
        shown = _shown.get(filename)
        if shown is None:
            shown = _shown[filename] = short_path(filename)
        if shown:
            return f"{shown}:{frame.f_lineno}"
        frame = frame.f_back
    return None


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
