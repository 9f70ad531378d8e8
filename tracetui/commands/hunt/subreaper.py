"""A script that runs one command, and afterwards ends every process that the command started.

It needs the standard library alone. Its stdin is a pipe from the hunt, which closes when
the hunt ends in any way, by SIGKILL too.
"""

import ctypes
import errno
import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress

PR_SET_CHILD_SUBREAPER = 36
POLL_SECONDS = 0.05
LINGER_SECONDS = 2  # for workers and uploads that end by themselves
GRACE_SECONDS = 5  # between SIGTERM and SIGKILL
CANNOT_RUN = 127


class Subreaper:
    def __init__(self, command: list[str]) -> None:
        self._code: int | None = None
        self._must_stop = False
        for number in signal.SIGTERM, signal.SIGINT, signal.SIGHUP:
            signal.signal(number, self._on_signal)
        if sys.platform == "linux":  # orphans come to us, even those in sessions of their own
            ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._child = _start(command)

    def _on_signal(self, number: int, frame: object) -> None:
        self._must_stop = True

    def run(self) -> int:
        while self._code is None and not self._must_stop:
            if select.select([sys.stdin], [], [], POLL_SECONDS)[0]:
                self._must_stop = True
            self._reap()
        if not self._must_stop:
            self._wait(LINGER_SECONDS)
        self._send(signal.SIGTERM)
        self._wait(GRACE_SECONDS)
        # Again and again, as a process may fork while the others are being listed.
        deadline = time.monotonic() + GRACE_SECONDS
        while self._send(signal.SIGKILL) and time.monotonic() < deadline:
            self._wait(POLL_SECONDS)
        code = -signal.SIGKILL if self._code is None else self._code
        return code if code >= 0 else 128 - code

    def _reap(self) -> bool:
        """Collect the children that have ended. False if none is left."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._child.pid:
                    self._code = self._child.returncode = os.waitstatus_to_exitcode(ended[1])
        except ChildProcessError:
            return False
        return True

    def _wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._reap() and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)

    def _send(self, number: int) -> bool:
        """Signal every descendant. False if there is none."""
        if sys.platform != "linux":  # orphans are found only by their process group
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._child.pid, number)
        if not self._reap():
            return False
        for process in _descendants():
            with suppress(ProcessLookupError, PermissionError):
                os.kill(process, number)
        return True


def _start(command: list[str]) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    except OSError as error:
        if error.errno == errno.ENOEXEC:  # no #! line
            return _start(["/bin/sh", "-c", 'exec "$@"', "sh", *command])
        print(f"cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        sys.exit(CANNOT_RUN)


def _descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for process, parent in _parents().items():
        children.setdefault(parent, []).append(process)
    found = children.pop(os.getpid(), [])
    for process in found:
        found += children.pop(process, [])
    return found


def _parents() -> dict[int, int]:
    if sys.platform != "linux":
        listing = subprocess.check_output(["ps", "-A", "-o", "pid=", "-o", "ppid="], text=True)
        return {int(row[0]): int(row[1]) for row in map(str.split, listing.splitlines())}
    parents = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            parents[int(name)] = int(file.read().rpartition(b")")[2].split()[1])
    return parents


if __name__ == "__main__":
    sys.exit(Subreaper(sys.argv[1:]).run())
