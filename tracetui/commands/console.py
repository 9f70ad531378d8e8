"""Standard output and error, which may be closed, full, or unable to encode a name."""

import io
import os
import sys
from contextlib import suppress
from typing import TextIO

from tracetui.trace.text import clean

from .exits import CommandError

STANDARD_OUTPUT = "-", "/dev/stdout"  # as --export names it


def prepare_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def is_interactive() -> bool:
    terminals = all(stream is not None and stream.isatty() for stream in (sys.stdin, sys.stdout))
    return terminals and os.environ.get("TERM") != "dumb"


def can_redraw_stderr() -> bool:
    return sys.stderr is not None and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"


def emit(text: str) -> bool:
    """Write to stdout. False means that the reader has gone, which is not an error."""
    if sys.stdout is None:
        return False
    try:
        sys.stdout.write(text)
        sys.stdout.flush()
    except KeyboardInterrupt:
        _discard(sys.stdout)
        raise
    except OSError as error:
        _discard(sys.stdout)
        if isinstance(error, BrokenPipeError):
            return False
        raise CommandError(f"cannot write to standard output: {error.strerror}") from None
    return True


def say(message: str) -> None:
    """Write one line to stderr."""
    if sys.stderr is None:
        return
    try:
        sys.stderr.write(f"tracetui: {clean(' '.join(message.splitlines()))}\n")
        sys.stderr.flush()
    except OSError:
        _discard(sys.stderr)


def _discard(stream: TextIO) -> None:
    """Python flushes again at exit, where it would block, or fail and exit 120."""
    with suppress(OSError), open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())
