"""How a command prints and ends.

Standard output and error may be closed, full, or unable to encode a name.
"""

import io
import os
import sys
import time
from contextlib import suppress
from enum import IntEnum
from typing import TextIO

from tracetui.trace.text import clean

STANDARD_OUTPUT = "-", "/dev/stdout"  # as --export names it
QUIET_SECONDS = 0.5  # before a progress bar is first drawn
REDRAW_SECONDS = 0.1
_BAR = 24


class Exit(IntEnum):
    OK = 0
    DIVERGED = 1
    ERROR = 2
    INCONCLUSIVE = 3
    PIPE_CLOSED = 141  # what a shell reports for SIGPIPE


class CommandError(Exception):
    """A request that cannot be served. Its message is one line, and the exit code is 2."""


def prepare_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def is_interactive() -> bool:
    terminals = all(stream is not None and stream.isatty() for stream in (sys.stdin, sys.stdout))
    return terminals and os.environ.get("TERM") != "dumb"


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


class StatusLine:
    """A line of stderr that is redrawn in place, and erased at the end. Only a terminal gets it."""

    def __init__(self) -> None:
        is_terminal = sys.stderr is not None and sys.stderr.isatty()
        self.is_shown = is_terminal and os.environ.get("TERM") != "dumb"
        self._line = ""
        self._bar_due = time.monotonic() + QUIET_SECONDS

    def __enter__(self) -> "StatusLine":
        return self

    def __exit__(self, *exception: object) -> None:
        self.draw("")

    def draw(self, text: str, tail: str = "") -> None:
        """Where the line is too long, `text` is cut before `tail` is."""
        if not self.is_shown:
            return
        with suppress(OSError):
            room = (os.get_terminal_size(sys.stderr.fileno()).columns or 80) - 1
            line = (text[: max(0, room - len(tail))] + tail)[:room]
            if line != self._line:
                self._line = line
                sys.stderr.write(f"\r{line}\x1b[K")
                sys.stderr.flush()

    def progress(self, work: str, done: int, total: int) -> None:
        """Draw a bar, once the work has taken long enough to need one."""
        if time.monotonic() >= self._bar_due:
            self._bar_due = time.monotonic() + REDRAW_SECONDS
            share = min(done / total, 1) if total else 0
            self.draw(work, f" [{'#' * int(share * _BAR):{_BAR}}] {share:4.0%}" if total else "")
