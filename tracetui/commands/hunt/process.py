"""Run a command so that nothing of it is left when the hunt is interrupted."""

import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

GUARDIAN = Path(__file__).absolute().with_name("guardian.py")
ENDING_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT
TICK_SECONDS = 0.5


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
    heeded = [each for each in ENDING_SIGNALS if signal.getsignal(each) is not signal.SIG_IGN]
    before = {number: signal.signal(number, interrupt) for number in heeded}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def run_guarded(
    command: Sequence[str], environment: Mapping[str, str], log: Path, tick: Callable[[], None]
) -> int:
    """Return the command's exit code, or 128+n if signal n ended it."""
    with log.open("xb") as output:
        guardian = subprocess.Popen(
            [sys.executable, "-I", "-S", GUARDIAN, *command],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    assert guardian.stdin is not None
    try:
        while True:
            with suppress(subprocess.TimeoutExpired):
                return guardian.wait(TICK_SECONDS)
            tick()
    finally:
        guardian.stdin.close()
        guardian.wait()
