import pytest

from tests.faults.jobs import Job


@pytest.fixture
def start(fork_server, tmp_path_factory):
    """Start a script in a folder of its own."""
    jobs = []

    def start(body):
        jobs.append(Job(fork_server, tmp_path_factory.mktemp("job"), body))
        return jobs[-1]

    yield start
    for job in jobs:
        job.end()
