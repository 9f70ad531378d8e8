"""Write an export to a file or a stream, losing nothing that was there unless told to."""

import os
import re
import shutil
import tempfile
from pathlib import Path

from ..comparison import Comparison
from ..summary import Node, Summary
from .errors import ExportError, FileInTheWayError, quoted
from .formats import render

_STANDARD_STREAMS = {"-": 1, "/dev/stdout": 1, "/dev/stderr": 2}


def write(
    summary: Summary,
    path: Path,
    format: str,
    *,
    force: bool,
    comparison: Comparison | None = None,
    node: Node | None = None,
) -> None:
    data = render(summary, format, comparison=comparison, node=node).encode()
    try:
        if (descriptor := _descriptor(path)) is not None:
            with open(descriptor, "wb", closefd=False) as stream:
                stream.write(data)
        elif not path.exists():
            _create(Path(os.path.realpath(path)), data)
        elif not path.is_file():
            path.write_bytes(data)
        elif any(os.path.exists(run.path) and path.samefile(run.path) for run in summary.runs):
            raise ExportError(f"{quoted(path)} is a trace being read: export to another file")
        elif force:
            _replace(path.resolve(), data)
        else:
            raise FileInTheWayError(f"{quoted(path)} exists: pass --force to overwrite it")
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ExportError(f"cannot write {quoted(path)}: {reason}") from error


def _descriptor(path: Path) -> int | None:
    """Opened by name, a stream that the shell sent to a file would look like a file in the way."""
    if match := re.fullmatch(r"/(?:dev|proc/self)/fd/([0-9]{1,9})", str(path)):
        return int(match[1])
    return _STANDARD_STREAMS.get(str(path))


def _create(path: Path, data: bytes) -> None:
    file = path.open("xb")
    try:
        with file:
            file.write(data)
    except BaseException:
        path.unlink(missing_ok=True)
        raise


def _replace(path: Path, data: bytes) -> None:
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".tracetui-")
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        shutil.copymode(path, draft)
        os.replace(draft, path)
    except BaseException:
        Path(draft).unlink(missing_ok=True)
        raise
