"""Runs a command with the caller's streams and signals, and waits for it."""

import errno
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from threading import Thread, get_ident
from types import FrameType

from .exits import CommandError

FORWARDED = frozenset(
    {signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT, signal.SIGQUIT}
)
KEYBOARD = frozenset({signal.SIGINT, signal.SIGQUIT})
WATCHED = FORWARDED | {signal.SIGCHLD}


def supervise(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Return the command's exit code, or 128+n if signal n ended it.

    The forwarded signals stay harmless afterwards, so that a late one cannot replace that code.
    """
    forwarder = _SignalForwarder()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, WATCHED)
    inherited = {number: signal.signal(number, forwarder.on_signal) for number in WATCHED}

    def restore() -> None:
        for number, handler in inherited.items():
            signal.signal(number, signal.SIG_IGN if handler is signal.SIG_IGN else signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    try:
        child = forwarder.child = _start(command, environment, restore)
        if sys.platform == "linux" and hasattr(signal, "sigwaitinfo"):
            Thread(target=_wake_at_exit, args=(child, get_ident()), daemon=True).start()
            while child.returncode is None:
                info = signal.sigwaitinfo(WATCHED)
                if info.si_signo in FORWARDED and info.si_pid != child.pid:
                    forwarder.forward(info.si_signo, from_terminal=info.si_code > 0)
        else:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, WATCHED)
            child.wait()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return child.returncode if child.returncode >= 0 else 128 - child.returncode


def _start(
    command: Sequence[str], environment: Mapping[str, str], prepare: Callable[[], None]
) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=prepare)
    except OSError as error:
        if error.errno == errno.ENOEXEC:  # a script with no #! line, run as a shell runs it
            return _start(["/bin/sh", "-c", 'exec "$@"', "sh", *command], environment, prepare)
        raise CommandError(f"cannot run {command[0]}: {error.strerror}") from None


def _wake_at_exit(child: subprocess.Popen[bytes], thread: int) -> None:
    """The kernel's own SIGCHLD may go to a thread that numpy started."""
    child.wait()
    signal.pthread_kill(thread, signal.SIGCHLD)


class _SignalForwarder:
    child: subprocess.Popen[bytes] | None = None

    def on_signal(self, number: int, frame: FrameType | None) -> None:
        """Without sigwaitinfo the sender is unknown, and most likely the keyboard."""
        if number in FORWARDED:
            self.forward(number, from_terminal=number in KEYBOARD and _in_foreground())

    def forward(self, number: int, *, from_terminal: bool) -> None:
        child = self.child
        if child is None or child.returncode is not None:
            return
        # A terminal signals the whole process group, but a hang-up goes to the session's leader.
        only_to_us = number == signal.SIGHUP and os.getsid(0) == os.getpid()
        with suppress(ProcessLookupError, PermissionError):
            if not from_terminal or only_to_us or os.getpgid(child.pid) != os.getpgrp():
                os.kill(child.pid, number)


def _in_foreground() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
