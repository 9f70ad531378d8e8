"""Start job.py under torchrun with the stacks on the path, and check what every stack must do."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import tracetui
from tests.distributed.launching import LOOPBACK, ROOT
from tests.stacks.job import FAULTY_RANK, FAULTY_STEP, SPARSE

STACKS = ROOT / ".venv" / "stacks"
RELEASE = ROOT / "tests" / "golden" / "releases" / "f91bdb3" / "stacks"


def needs(*packages):
    """The marks of a file of tests, as `pytestmark`."""
    missing = ", ".join(each for each in packages if not (STACKS / each).exists())
    reason = f"{missing} is not in .venv/stacks: `make test-full` installs it"
    return [pytest.mark.slow, pytest.mark.skipif(bool(missing), reason=reason)]


def torchrun(python, *arguments, ranks=2, before=()):
    command = [*before, python, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += ["-m", "tests.stacks.job", *arguments]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1"}
    environment["PYTHONPATH"] = str(STACKS)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(list(map(str, command)), cwd=ROOT, env=environment, **pipes) as process:
        try:
            output = process.communicate(timeout=900)[0]
        finally:
            process.terminate()  # not kill: it has to stop its ranks
    assert not process.returncode, output
    assert "recording stopped" not in output, output
    return output


def record_command(python, path, stack, variant, level="layer"):
    """One variant with no edit, through `tracetui record -- torchrun`."""
    before = [sys.executable, "-m", "tracetui", "record", "-o", path, "--level", level, "--"]
    torchrun(python, stack, "--once", variant, before=before)
    return path


class Recordings:
    """What one launch recorded of a stack's variants: all of them, unless some are named."""

    def __init__(self, python, directory, stack, *variants, ranks=2):
        self.directory, self.stack = Path(directory), stack
        self.output = torchrun(python, stack, directory, *variants, ranks=ranks)

    def trace(self, variant, level="layer", side="a"):
        return self.directory / variant / level / f"{side}.trace"

    def results(self, variant):
        """For each rank, what each run ended with."""
        paths = sorted((self.directory / variant).glob("*.json"))
        return [json.loads(path.read_text()) for path in paths]

    def check_bits_unchanged(self, variant, level="layer"):
        """Nor has the recorder started a collective."""
        assert self.results(variant)
        for results in self.results(variant):
            assert results[f"{level} a"] == results["unrecorded"]

    def check_identical(self, variant, level="layer", other=None):
        """With the library's own count of steps, and every element of the model compared."""
        other = other or self.trace(variant, level, "b")
        summary = tracetui.compare(self.trace(variant, level), other)
        expected = self.results(variant)[0]["unrecorded"]
        assert summary["verdict"] == "identical", summary
        assert summary["compared"]["steps"] == expected["steps"]
        assert summary["coverage"]["complete"], summary["coverage"]
        assert summary["coverage"]["elements"] == expected["elements"]

    def check_unread_steps(self, variant):
        """Under `--every`, a fault in an unread step is placed between two steps."""
        self.check_bits_unchanged(variant, SPARSE)
        self.check_identical(variant, SPARSE)
        self.check_identical(variant, SPARSE, other=self.trace(variant))
        for side in "gradient", "weight":
            summary = tracetui.compare(*(self.trace(variant, SPARSE, each) for each in ("a", side)))
            assert summary["verdict"] == "diverged", summary
            assert summary["first"]["earliest_step"] <= FAULTY_STEP <= summary["first"]["step"]

    def against_release(self, variant, side="a"):
        """The summary of the first release's trace, which golden.py left, against this one."""
        golden = RELEASE / f"{self.stack}-{variant}.trace"
        if (
            golden.with_suffix(".txt").read_text().strip()
            != self.results(variant)[0]["unrecorded"]["bits"]
        ):
            pytest.skip("unrecorded, the run has other bits here than where its trace was made")
        return tracetui.compare(golden, self.trace(variant, side=side))

    def check_fault_named(self, variant, side, module, level="layer"):
        summary = tracetui.compare(self.trace(variant, level), self.trace(variant, level, side))
        assert summary["verdict"] == "diverged", summary
        first = summary["first"]
        place = first["step"], first["rank"], first["module"]
        assert place == (FAULTY_STEP, FAULTY_RANK, module), first
        return summary
