"""Real training processes for the fault tests, and ways to wait for them."""

import os
import signal
import textwrap
import time
from contextlib import suppress
from pathlib import Path

from tests.fork_client import Fork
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
        self._folder = folder
        self.trace = folder / "a.trace"
        command = ["python", str(write_script(folder, body))]
        environment = {**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
        with open(folder / "stdout", "a") as out, open(folder / "stderr", "a") as err:
            descriptors = [0, out.fileno(), err.fileno()]
            self._fork = Fork(server, command, str(folder), environment, descriptors, PATIENCE)
        self.pid = self._fork.pid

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
        return self._fork.wait()

    def end(self, number=signal.SIGKILL):
        self._fork.send_signal(number)
        return self.wait()

    def rank(self):
        """Its trace, checked to the last byte."""
        rank = open_trace(self.trace).ranks[0]
        rank.verify()
        return rank
