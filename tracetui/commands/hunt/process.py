"""Run a command so that nothing of it outlives the hunt, and report on stderr how it goes."""

import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from tracetui.job.traces import open_trace
from tracetui.trace.errors import TraceError

from ..console import StatusLine, say

SUBREAPER = Path(__file__).absolute().with_name("subreaper.py")
ENDING_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT
TICK_SECONDS = 0.5
# Counting the steps of an unfinished trace means reading all of it.
IDLE_TO_READ_RATIO = 50
INDENT = " " * 6
TAIL_LINES = 15
TAIL_BYTES = 1 << 16


class Interrupted(BaseException):
    def __init__(self, number: int) -> None:
        self.signal = signal.Signals(number)


@contextmanager
def interruptible() -> Iterator[None]:
    """The first ending signal raises Interrupted. Later ones leave the cleaning up alone."""
    received = False

    def interrupt(number: int, frame: object) -> None:
        nonlocal received
        if not received:
            received = True
            raise Interrupted(number)

    # Under nohup, a dropped terminal is meant to change nothing.
    handled = [each for each in ENDING_SIGNALS if signal.getsignal(each) is not signal.SIG_IGN]
    before = {number: signal.signal(number, interrupt) for number in handled}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def run_logged(title: str, command: Sequence[str], env: Mapping[str, str], trace: Path) -> int:
    """Return its exit code, or 128+n if signal n ended it. A terminal gets a count of its steps.

    Its output goes to a log beside `trace`.
    """
    started = next_read = time.monotonic()
    steps = "starting"

    with StatusLine() as line:
        if not line.is_shown:
            remark(f"{title} ...")
        with trace.with_suffix(".log").open("xb") as output:
            subreaper = subprocess.Popen(
                [sys.executable, "-I", "-S", SUBREAPER, *command],
                env=env,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        assert subreaper.stdin is not None
        try:
            while True:
                with suppress(subprocess.TimeoutExpired):
                    return subreaper.wait(TICK_SECONDS)
                if line.is_shown and (now := time.monotonic()) >= next_read:
                    with suppress(TraceError, IndexError):
                        steps = f"step {open_trace(trace).first_rank.index['step'][-1]:,}"
                    next_read = now + IDLE_TO_READ_RATIO * (time.monotonic() - now)
                line.draw(f"tracetui: {INDENT}{title}: {steps}, {time.monotonic() - started:.0f} s")
        finally:
            subreaper.stdin.close()
            subreaper.wait()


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
    """Whether it is the last line of a traceback, with or without a rank before it."""
    return any(word.endswith(("Error:", "Exception:")) for word in line.split()[:2])
