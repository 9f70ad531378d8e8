import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from tracetui.cli import main
from tracetui.job.paths import claim
from tracetui.store.writing.writer import StepEnd
from tracetui.trace.metadata import Ending, EndKind, Header
from tracetui.trace.records import Kind, Level, Phase, Record, Role, Slot

ROOT = Path(__file__).parents[2]
FINISHED = Ending(EndKind.FINISHED)
WEIGHT = Record(
    Kind.STATE,
    Phase.OPTIMIZER,
    Level.STEP,
    "weight",
    "Net",
    "head",
    outputs=(Slot("parameter", Role.TENSOR, "float32", (4, 2), "cpu"),),
)


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def error(self):
        """The message of a refusal, which is always one line and exit code 2."""
        assert (self.code, self.out) == (2, "")
        (line,) = self.err.splitlines()
        assert line.startswith("tracetui: ") and "internal error" not in line
        return line


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def call(capfd):
    """Run a command in this process."""

    def call(*arguments):
        code = main([str(each) for each in arguments])
        return Outcome(code, *capfd.readouterr())

    return call


@pytest.fixture
def program():
    return [sys.executable, "-m", "tracetui"]


@pytest.fixture
def spawn(program):
    """Run a command in a process of its own."""

    def spawn(*arguments, env=None, **options):
        done = subprocess.run(
            [*program, *map(str, arguments)],
            env={**os.environ, **(env or {})},
            timeout=300,
            text=True,
            **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options},
        )
        return Outcome(done.returncode, done.stdout, done.stderr)

    return spawn


@pytest.fixture
def write_trace():
    def write(name, steps=3, records=(WEIGHT,), digests=(1,), **header):
        writer = claim(Path(name), Header("job", Level.STEP, **header), force=False)
        for step in range(steps):
            trained = np.array(digests, "<u8") + step  # a weight that never changes proves nothing
            writer.write(step, Level.STEP, records, trained, StepEnd.COMPLETE)
        writer.close(FINISHED)
        return Path(name)

    return write


@pytest.fixture
def pair():
    """Copy a recorded sample pair here, as a.trace and b.trace."""

    def pair(name):
        shutil.copytree(ROOT / "samples" / "traces" / name, ".", dirs_exist_ok=True)
        return "a.trace", "b.trace"

    return pair


@pytest.fixture
def bare_python(tmp_path):
    """The interpreter of another virtual environment, with nothing installed."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "other"], check=True)
    return tmp_path / "other" / "bin" / "python"
