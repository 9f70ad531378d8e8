import os
import subprocess
import sys

import pytest

from tests.faults.jobs import ROOT, Job


@pytest.fixture(scope="session")
def fork_server():
    command = [sys.executable, ROOT / "tests" / "faults" / "fork_server.py"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(command, env={**os.environ, "PYTHONPATH": str(ROOT)}, **pipes) as server:
        yield server


@pytest.fixture
def start(fork_server, tmp_path_factory):
    """Start a script in a folder of its own. One runs at a time."""
    jobs = []

    def start(body):
        jobs.append(Job(fork_server, tmp_path_factory.mktemp("job"), body))
        return jobs[-1]

    yield start
    for job in jobs:
        job.end()
