"""A `python` that has the fork server run its script or `-m` module. It imports no torch."""

import contextlib
import json
import os
import signal
import socket
import sys


class Fork:
    """One command, running in a fork of the server. It is killed if this end is closed."""

    def __init__(self, address, command, folder, environment, descriptors, timeout=None):
        self._connection = socket.socket(socket.AF_UNIX)
        self._connection.settimeout(timeout)
        self._connection.connect(address)
        request = {"command": command, "folder": folder, "environment": environment}
        socket.send_fds(self._connection, [b" "], descriptors)
        self._connection.sendall(json.dumps(request).encode() + b"\n")
        self._answers = self._connection.makefile("rb")
        self.pid = int(self._answers.readline())
        self._code = None

    def wait(self):
        """The exit code, or minus the signal that killed it."""
        if self._code is None:
            with self._connection, self._answers:
                self._code = int(self._answers.readline())
        return self._code

    def send_signal(self, number):
        if self._code is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)


def main(address):
    # PYTHON_EXEC is what torchrun starts its ranks with.
    environment = {**os.environ, "PYTHON_EXEC": sys.argv[0]}
    fork = Fork(address, sys.argv, os.getcwd(), environment, [0, 1, 2])
    for number in signal.SIGTERM, signal.SIGINT, signal.SIGHUP:
        signal.signal(number, lambda number, _: fork.send_signal(number))
    code = fork.wait()
    if code < 0:
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    sys.exit(code)
