import json
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def device(python):
    """A test that asks for this runs in `worker.py`, where it is given a `Bench`."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([python, "-m", "tests.device.worker"], cwd=ROOT, **pipes) as worker:
        try:
            yield worker
        finally:
            worker.kill()


@pytest.fixture(autouse=True)
def folder(tmp_path):
    return str(tmp_path)


def pytest_pyfunc_call(pyfuncitem):
    given = pyfuncitem.funcargs
    if (worker := given.get("device")) is None:
        return None
    arguments = pyfuncitem.callspec.params if hasattr(pyfuncitem, "callspec") else {}
    request = f"tests.device.{pyfuncitem.path.stem}", pyfuncitem.originalname, given["folder"]
    print(json.dumps([*request, arguments]), file=worker.stdin, flush=True)
    if failure := json.loads(worker.stdout.readline() or '"the worker has died"'):
        pytest.fail(failure, pytrace=False)
    return True
