"""A command on a pseudo-terminal, and a user who presses keys at it and reads the screen."""

import os
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pexpect
import pyte

PATIENCE = 120
KEYS = {"PgDn": "\x1b[6~", "PgUp": "\x1b[5~", "Enter": "\r", "Esc": "\x1b", "Tab": "\t"}
BUSY = "Esc cancel"


class Answer(NamedTuple):
    first: float  # seconds until something shows
    last: float  # until the work is done and the screen stands still
    size: int
    work: float  # CPU seconds of the main thread, which other programs do not stretch


class Terminal:
    def __init__(self, command: Sequence[object], size: tuple[int, int], quiet: float) -> None:
        """`quiet` is how long the screen must stand still for an answer to be whole."""
        environment = {**os.environ, "TERM": "xterm-256color", "LC_ALL": "C.UTF-8"}
        for name in ("NO_COLOR", "COLUMNS", "LINES", "TMUX", "STY"):
            environment.pop(name, None)
        program, *arguments = map(str, command)
        self._screen = pyte.Screen(*size)
        self._stream = pyte.ByteStream(self._screen)
        self._quiet = quiet
        self.child = pexpect.spawn(program, arguments, env=environment, dimensions=size[::-1])
        self.child.delaybeforesend = None
        self.started = time.perf_counter()

    def __enter__(self) -> "Terminal":
        return self

    def __exit__(self, *exception: object) -> None:
        self.child.kill(signal.SIGKILL)
        self.child.wait()
        self.child.close()

    @property
    def text(self) -> str:
        return "\n".join(self._screen.display)

    def work(self) -> float:
        """CPU seconds so far, of the main thread."""
        with suppress(OSError):
            return int(Path(f"/proc/{self.child.pid}/schedstat").read_text().split()[0]) / 1e9
        return 0

    def wait_for(self, test: Callable[[str], object]) -> float:
        """Seconds from the start until the screen passed the test."""
        arrived = self.started
        while not test(self.text):
            data = self.child.read_nonblocking(1 << 16, PATIENCE)
            arrived = time.perf_counter()
            self._stream.feed(data)
        return arrived - self.started

    def press(self, key: str, *, until_done: bool = True) -> Answer:
        worked, sent = self.work(), time.perf_counter()
        self.child.send(KEYS.get(key, key))
        times, size = [], 0
        while True:
            received = b""
            try:
                while time.perf_counter() - sent < PATIENCE:
                    received += self.child.read_nonblocking(
                        1 << 16, self._quiet * (1 if times else 5)
                    )
                    times.append(time.perf_counter() - sent)
                    if not until_done:
                        break
            except pexpect.TIMEOUT:
                pass
            size += len(received)
            self._stream.feed(received)
            if not (until_done and BUSY in self.text) or time.perf_counter() - sent > PATIENCE:
                return Answer(
                    min(times, default=0), max(times, default=0), size, self.work() - worked
                )
