"""One line on stderr that says how long work is going. Only a terminal gets it."""

import os
import sys
import time
from contextlib import suppress

from .console import can_redraw_stderr

QUIET_SECONDS = 0.5
REDRAW_SECONDS = 0.1
_BAR = 24


class ProgressBar:
    """A `Report`. As a context manager it leaves nothing behind."""

    def __init__(self) -> None:
        self.is_shown = can_redraw_stderr()
        self._due = time.monotonic() + QUIET_SECONDS
        self._line = ""

    def __call__(self, work: str, done: int, total: int) -> None:
        if not self.is_shown or time.monotonic() < self._due:
            return
        self._due = time.monotonic() + REDRAW_SECONDS
        share = min(done / total, 1) if total else None
        bar = "" if share is None else f" [{'#' * int(share * _BAR):{_BAR}}] {share:4.0%}"
        with suppress(OSError):
            room = (os.get_terminal_size(sys.stderr.fileno()).columns or 80) - 1
            self._draw((work[: max(0, room - len(bar))] + bar)[:room])

    def __enter__(self) -> "ProgressBar":
        return self

    def __exit__(self, *exception: object) -> None:
        with suppress(OSError):
            self._draw("")

    def _draw(self, line: str) -> None:
        if line != self._line:
            self._line = line
            sys.stderr.write(f"\r{line}\x1b[K")
            sys.stderr.flush()
