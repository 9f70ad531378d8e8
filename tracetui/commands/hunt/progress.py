"""What a hunt says on stderr as it goes."""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path

from tracetui.job.traces import open_trace
from tracetui.report.views.checkpoints import Checkpoint
from tracetui.trace.errors import TraceError

from ..console import can_redraw_stderr, say

INDENT = " " * 6
TAIL_LINES = 15
TAIL_BYTES = 1 << 16
# Counting the steps of an unfinished trace means reading all of it.
REST_PER_READ = 50


def announce(checkpoint: Checkpoint, detail: str | None = None) -> None:
    say(f"[{checkpoint.number}/5] {checkpoint.title}: {detail or checkpoint.detail}")


def remark(text: str) -> None:
    say(INDENT + text)


def last_lines(log: Path) -> list[str]:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - TAIL_BYTES))
        lines = file.read().decode(errors="replace").splitlines()
    return [line for line in lines if line.strip()]


def show_tail(log: Path) -> None:
    lines = last_lines(log)
    # A launcher's own report comes last, and pushes the worker's error out of sight.
    errors = [line for line in lines[:-TAIL_LINES] if is_error_line(line)]
    if lines:
        say(f"the end of {log}:")
    for line in [*errors[:1], *["..."] * bool(errors), *lines[-TAIL_LINES:]]:
        say(f"  | {line[:300]}")


def is_error_line(line: str) -> bool:
    """As Python ends a traceback, with or without a rank before it."""
    return any(word.endswith(("Error:", "Exception:")) for word in line.split()[:2])


class RunningLine:
    """One line that counts a run's steps in place, on a terminal. Elsewhere it is said once."""

    def __init__(self, title: str, trace: Path) -> None:
        self._title, self._trace = title, trace
        self._started = self._next_read = time.monotonic()
        self._steps = "starting"
        self._is_live = can_redraw_stderr()
        if not self._is_live:
            remark(f"{title} ...")

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def tick(self) -> None:
        if not self._is_live:
            return
        if (now := time.monotonic()) >= self._next_read:
            with suppress(TraceError, IndexError):
                rank = open_trace(self._trace).first_rank
                self._steps = f"step {rank.index['step'][-1]:,}"
            self._next_read = now + REST_PER_READ * (time.monotonic() - now)
        self._draw(f"tracetui: {INDENT}{self._title}: {self._steps}, {self.seconds:.0f} s")

    def clear(self) -> None:
        if self._is_live:
            self._draw("")

    def _draw(self, text: str) -> None:
        with suppress(OSError):
            width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
            os.write(sys.stderr.fileno(), f"\r\x1b[K{text[: width - 1]}".encode())
