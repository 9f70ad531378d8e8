"""Runs the command to be recorded: checks it, builds its environment, and forwards signals."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from threading import Thread, get_ident
from types import FrameType

from tracetui.job.guarantees import missing_environment
from tracetui.trace.metadata import Guarantee
from tracetui.trace.options import RecordingOptions

from .console import CommandError

BOOT = Path(__file__).absolute().parent.parent / "boot"
OPTIONS_VARIABLE = "TRACETUI_RECORD"  # read by boot/_tracetui_hook.py
COMMAND_VARIABLE = "TRACETUI_COMMAND"  # read for the fingerprint, which masks secrets in it
LONGEST_VARIABLE = 30_000


def recording_environment(
    options: RecordingOptions, inherited: Mapping[str, str], command: Sequence[str] = ()
) -> dict[str, str]:
    """The environment in which every Python that imports torch records itself."""
    if os.pathsep in str(BOOT):
        raise CommandError(f"cannot put {BOOT} on PYTHONPATH: its name holds a {os.pathsep!r}")
    # An empty entry would add the working directory.
    search = os.pathsep.join(filter(None, (str(BOOT), inherited.get("PYTHONPATH"))))
    environment = {**inherited, "PYTHONPATH": search}
    environment[OPTIONS_VARIABLE] = json.dumps(options.to_json())
    if options.deterministic:
        environment |= missing_environment(options.guarantee or Guarantee.RERUN, inherited)
    environment.pop(COMMAND_VARIABLE, None)
    if words := list(command):
        # Cut short where so long a variable would keep the command from starting.
        while len(text := json.dumps(words)) > LONGEST_VARIABLE:
            words = [*words[: (len(words) - 1) // 2], "..."]
        environment[COMMAND_VARIABLE] = text
    return environment


def check_launchable(program: str) -> None:
    if (found := shutil.which(program)) is None:
        raise CommandError(f"cannot run {program}: {_why_not(program)}")
    interpreter = _interpreter_of(found)
    if interpreter and shutil.which(interpreter) is None:
        raise CommandError(f"cannot run {program}: its interpreter {interpreter!r} is not found")


def _why_not(program: str) -> str:
    if os.path.isfile(program):
        if program.endswith(".py"):
            return f"write 'python {program}'"
        return f"write './{program}'" if os.access(program, os.X_OK) else "it is not executable"
    name, equals, _ = program.partition("=")
    if equals and name.isidentifier():
        return f"to set a variable, write 'env {program} ...'"
    if " " in program:
        return "command not found; write the command and its arguments without quotes"
    return "it is a folder" if os.path.isdir(program) else "command not found"


def _interpreter_of(program: str) -> str | None:
    try:
        with open(program, "rb") as file:
            line = file.readline(256)
    except OSError:
        return None
    if not line.startswith(b"#!"):
        return None
    # As the kernel splits it: a carriage return belongs to the name.
    words = os.fsdecode(line[2:]).rstrip("\n").replace("\t", " ").split(" ")
    words = [word for word in words if word]
    if len(words) == 2 and words[0] == "/usr/bin/env" and not words[1].startswith("-"):
        return words[1]
    return words[0] if words else None


FORWARDED = frozenset(
    {signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT, signal.SIGQUIT}
)
KEYBOARD = frozenset({signal.SIGINT, signal.SIGQUIT})
WATCHED = FORWARDED | {signal.SIGCHLD}


def supervise(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Return the command's exit code, or 128+n if signal n ended it.

    The forwarded signals stay harmless afterwards, so that a late one cannot replace that code.
    """
    child: subprocess.Popen[bytes] | None = None

    def on_signal(number: int, frame: FrameType | None) -> None:
        """Without sigwaitinfo the sender is unknown, and most likely the keyboard."""
        if child and number in FORWARDED:
            _forward(child, number, from_terminal=number in KEYBOARD and _in_foreground())

    mask = signal.pthread_sigmask(signal.SIG_BLOCK, WATCHED)
    inherited = {number: signal.signal(number, on_signal) for number in WATCHED}

    def restore() -> None:
        for number, handler in inherited.items():
            signal.signal(number, signal.SIG_IGN if handler is signal.SIG_IGN else signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    try:
        child = _start(command, environment, restore)
        if sys.platform == "linux" and hasattr(signal, "sigwaitinfo"):
            Thread(target=_wake_at_exit, args=(child, get_ident()), daemon=True).start()
            while child.returncode is None:
                info = signal.sigwaitinfo(WATCHED)
                if info.si_signo in FORWARDED and info.si_pid != child.pid:
                    _forward(child, info.si_signo, from_terminal=info.si_code > 0)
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


def _forward(child: subprocess.Popen[bytes], number: int, *, from_terminal: bool) -> None:
    if child.returncode is not None:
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
