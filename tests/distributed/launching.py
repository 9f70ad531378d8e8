"""Start job.py under torchrun, and read what it recorded."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tracetui.job.traces import open_trace

ROOT = Path(__file__).parents[2]
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def launch(python, ranks, directory, *tasks, fails=False, module="job", package="distributed"):
    command = [python, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += ["-m", f"tests.{package}.{module}", str(directory), *tasks]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, cwd=ROOT, env=environment, stderr=subprocess.PIPE) as torchrun:
        try:
            errors = torchrun.communicate(timeout=900)[1].decode()
        finally:
            torchrun.terminate()  # not kill: it has to stop its ranks
    assert bool(torchrun.returncode) == fails, errors
    assert "recording stopped" not in errors, errors
    return directory


def final_weights(directory, kind):
    """For each rank, a hash of them after each run."""
    return [json.loads(path.read_text()) for path in sorted(directory.glob(f"{kind}-*.json"))]


class Seen:
    """A record with its slots by name, each as (slot, digest, position in the step)."""

    def __init__(self, record, slots):
        self.record, self.slots = record, slots

    def value(self, name):
        slot, digest, _ = self.slots[name]
        return slot.text or digest

    def link(self, name, kind):
        slot, _, position = self.slots[name]
        return position - getattr(slot, kind)

    def position(self, name):
        return self.slots[name][2]


def read(path, rank, step, kind=None):
    recorded = open_trace(path).ranks[rank].read(step)
    digests = enumerate(recorded.digests.tolist())
    found = [
        Seen(record, {s.name: (s, *next(digests)[::-1]) for s in record.inputs + record.outputs})
        for record in recorded.records
    ]
    return [each for each in found if kind in (None, each.record.kind)]
