"""Real training under `tracetui record`, however it is started."""

import sys
import sysconfig
from pathlib import Path

import pytest

from tracetui.job.traces import open_trace
from tracetui.trace.metadata import EndKind
from tracetui.trace.records import Level

TRAIN = """
import os
import torch

def main():
    os.chdir(os.sep)
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(4):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
    print("done")

if __name__ == "__main__":
    main()
"""


def levels(path):
    index = open_trace(path).ranks[0].index
    return {int(row["step"]): Level(row["level"]) for row in index if row["complete"]}


@pytest.fixture(autouse=True)
def train(in_empty_folder):
    Path("train.py").write_text(TRAIN)


def test_a_module_is_recorded_as_the_options_say(spawn, python):
    options = ["--level", "kernel", "--first-step", 10, "--steps", "11:12", "--max-steps", 3]
    outcome = spawn("record", "-o", "a", *options, "--", python, "-m", "train")
    assert (outcome.code, outcome.out) == (0, "")
    assert "recorded 3 steps of 1 rank at kernel level" in outcome.err
    assert levels("a") == {10: Level.STEP, 11: Level.KERNEL, 12: Level.STEP}
    assert open_trace("a").ranks[0].ending.kind is EndKind.MAX_STEPS


@pytest.mark.slow
def test_a_shell_script_that_starts_a_console_script_is_recorded(spawn):
    Path("fit").write_text(f"#!{sys.executable}\nimport recorder, train\ntrain.main()\n")
    Path("job.sh").write_text("#!/bin/sh\necho starting\n./fit\n")
    for name in ("fit", "job.sh"):
        Path(name).chmod(0o755)
    outcome = spawn("record", "-o", "a", "--", "./job.sh")
    assert (outcome.code, outcome.out, outcome.err.count("\n")) == (0, "starting\ndone\n", 1)
    assert levels("a") == dict.fromkeys(range(4), Level.LAYER)


def test_another_environment_with_its_own_recorder_module_is_recorded(spawn, bare_python):
    (packages,) = bare_python.parents[1].glob("lib/*/site-packages")
    # Lends torch. A folder added this way has its .pth files ignored, and so lends no checkout.
    (packages / "lent.pth").write_text(sysconfig.get_path("purelib"))
    Path("recorder.py").write_text("print('theirs')")
    Path("train.py").write_text(TRAIN + "import recorder")
    outcome = spawn("record", "-o", "a", "--", bare_python, "train.py")
    assert (outcome.code, outcome.out, outcome.err.count("\n")) == (0, "done\ntheirs\n", 1)
    assert len(levels("a")) == 4


@pytest.mark.slow
def test_a_script_whose_first_use_of_torch_is_the_recorder_is_recorded(spawn):
    code = "import recorder; print(recorder.record.__name__); import train; train.main()"
    outcome = spawn("record", "-o", "a", "--", sys.executable, "-c", code)
    assert (outcome.code, outcome.out, outcome.err.count("\n")) == (0, "record\ndone\n", 1)
    assert len(levels("a")) == 4


@pytest.mark.slow
def test_the_demo_finds_its_flipped_bit_and_leaves_nothing_behind(spawn, tmp_path):
    Path("scratch").mkdir()
    outcome = spawn("demo", env={"TMPDIR": str(tmp_path / "scratch")})
    assert outcome.code == 0, outcome.err
    assert "step 3" in outcome.out and "blocks.1.attn" in outcome.out
    assert "--fault bit-flip" in outcome.err
    assert not list(tmp_path.rglob("*.trace"))


def test_the_demo_says_that_it_needs_torch(call, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "no PyTorch" in call("demo").error
