"""Real training processes for the fault tests, and ways to wait for them."""

import os
import select
import signal
import textwrap
import time
from contextlib import suppress
from pathlib import Path

from tracetui.job.traces import open_trace
from tracetui.trace.errors import TraceError

ROOT = Path(__file__).parents[2]
PATIENCE = 120
PRELUDE = """\
import itertools, os, signal, sys, threading, time
import torch
import recorder
from tests.training import batches, mlp, train, update

def weights(model):
    return b"".join(each.detach().numpy().tobytes() for each in model.parameters())

def hang(*_):
    print("hanging", flush=True)
    time.sleep(600)

torch.manual_seed(0)
"""


def write_script(folder, body):
    script = folder / "job.py"
    script.write_text(PRELUDE + textwrap.dedent(body))
    return script


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        with suppress(TraceError):
            if result := condition():
                return result
        time.sleep(0.02)
    raise TimeoutError("the job never got there")


def live_rank(path):
    return open_trace(path, live=True).ranks[0]


class Job:
    def __init__(self, server, folder, body):
        self._server, self._folder, self._code = server, folder, None
        self.trace = folder / "a.trace"
        for name in "stdout", "stderr":
            (folder / name).write_text("")
        server.stdin.write(os.fsencode(write_script(folder, body)) + b"\n")
        self.pid = self._answer()

    def _answer(self):
        assert select.select([self._server.stdout], [], [], PATIENCE)[0], "the job does not end"
        return int(self._server.stdout.readline())

    @property
    def out(self):
        return (self._folder / "stdout").read_text()

    @property
    def err(self):
        return (self._folder / "stderr").read_text()

    def expect(self, text):
        wait_for(lambda: text in self.out or "Traceback" in self.err)
        assert text in self.out, self.err

    def wait(self):
        if self._code is None:
            self._code = self._answer()
        return self._code

    def end(self, number=signal.SIGKILL):
        if self._code is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)
        return self.wait()

    def rank(self):
        """Its trace, checked to the last byte."""
        rank = open_trace(self.trace).ranks[0]
        rank.verify()
        return rank
