"""Run the `tracetui` command as a user would, and measure it."""

import fcntl
import os
import pty
import re
import resource
import struct
import subprocess
import sys
import termios
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

OPEN_FILES = 1024
VERDICT = re.compile(rb"The runs (are identical|diverge)|is inconclusive")


class Cost(NamedTuple):
    seconds: float  # until the exit or, on a terminal, until the verdict shows
    cpu_seconds: float  # until the exit
    megabytes: float
    code: int
    output: str

    def row(self, name: str, most_seconds: float | None, most_megabytes: float | None) -> str:
        target = ""
        if most_seconds and most_megabytes:
            is_met = self.seconds < most_seconds and self.megabytes < most_megabytes
            target = f"{'within' if is_met else 'OVER'} {most_seconds} s, {most_megabytes} MB"
        figures = f"{self.seconds:7.2f} s {self.cpu_seconds:7.2f} s CPU {self.megabytes:6.0f} MB"
        return f"{name:<44}{figures}  {target}".rstrip()


def piped(*arguments: str | Path) -> Cost:
    started = time.perf_counter()
    process = _start(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    output = process.stdout.read()
    return _cost(process, time.perf_counter() - started, output)


def on_screen(*arguments: str | Path) -> Cost:
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    started = time.perf_counter()
    process = _start(arguments, stdin=theirs, stdout=theirs, stderr=theirs)
    os.close(theirs)
    output, seconds = b"", float("inf")
    with suppress(OSError):  # how Linux says that the other end has closed
        while data := os.read(ours, 1 << 16):
            output += data
            if seconds == float("inf") and VERDICT.search(re.sub(rb"\x1b\[[\d;]*m", b" ", output)):
                seconds = time.perf_counter() - started
                os.write(ours, b"q")
    os.close(ours)
    return _cost(process, seconds, output)


def _start(arguments: Sequence[str | Path], **streams: int) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-m", "tracetui", *arguments],
        env={**os.environ, "TERM": "xterm-256color"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, OPEN_FILES)),
        **streams,
    )


def _cost(process: subprocess.Popen[bytes], seconds: float, output: bytes) -> Cost:
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    cpu = usage.ru_utime + usage.ru_stime
    return Cost(seconds, cpu, peak, process.returncode, output.decode(errors="replace"))
