"""`tracetui record --against`."""

import os
from pathlib import Path

import pytest

from tracetui.job.traces import open_trace

SCRIPT = str(Path(__file__).parents[1] / "scripts" / "hunted.py")
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
NOISY = """
import os, torch
torch.manual_seed(0)
model = torch.nn.Linear(2, 1)
model.register_buffer("noise", torch.tensor(list(os.urandom(8))))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    model(torch.ones(2)).sum().backward()
    optimizer.step()
"""


@pytest.mark.parametrize(
    ("output", "golden", "cause"),
    [
        ("new", "missing", "no such file"),
        ("new", "notes.txt", "not a"),
        ("new", "stepless", "no complete step"),
        ("golden", "golden", "cannot also be the output"),
        ("golden", "link", "cannot also be the output"),
        ("./golden", "golden@1", "cannot also be the output"),
        ("ranks", "ranks/rank-00000.trace", "cannot also be the output"),
    ],
)
def test_an_unusable_golden_trace_is_refused_first(call, write_trace, output, golden, cause):
    before = write_trace("golden").read_bytes()
    write_trace("stepless", steps=0)
    write_trace("ranks", world_size=2)
    Path("notes.txt").write_text("These are some notes, and no trace.")
    os.symlink("golden", "link")
    refusal = call("record", "-o", output, "--force", "--against", golden, "--", "touch", "ran")
    assert cause in refusal.error
    assert Path("golden").read_bytes() == before and not Path("ran").exists()


@pytest.fixture
def record(spawn, python):
    def record(name, *options, command=(SCRIPT,), arguments=()):
        line = ["record", "-o", name, *options, "--", python, *command, *arguments]
        return spawn(*line, env={"TRACETUI_RUN": "1"})

    return record


@pytest.mark.slow
def test_the_exit_code_is_1_only_when_asked_to_stop_and_then_even_in_the_last_step(record):
    record("golden")
    against, stop = ["--against", "golden"], "--stop-on-divergence"
    same = record("same", *against, stop, "--max-steps", 5)
    assert same.code == 0 and "identical in steps 0 to 4" in same.err
    warned = record("warned", *against, arguments=["--flip", "1:3"])
    assert (warned.code, warned.err.count("step 3 differs")) == (0, 1)
    for step in 3, 11:
        stopped = record(f"at-{step}", *against, stop, arguments=["--flip", f"1:{step}"])
        assert (stopped.code, len(open_trace(f"at-{step}").ranks[0].index)) == (1, step + 1)
        assert f"`tracetui golden at-{step}`" in stopped.err


@pytest.mark.slow
def test_each_rank_is_compared_with_its_own_file(record):
    command = [*TORCHRUN, SCRIPT]
    options = ["--against", "golden", "--stop-on-divergence"]
    record("golden", command=command)
    same = record("same", *options, command=command)
    assert same.code == 0 and "identical" in same.err
    stopped = record("stopped", *options, command=command, arguments=["--flip", "1:3"])
    assert stopped.code == 1 and "rank 1: step 3 differs" in stopped.err


def test_ignore_needs_against(call):
    refusal = call("record", "-o", "a", "--ignore", "ema", "--", "touch", "ran")
    assert "--ignore needs --against TRACE" in refusal.error and not Path("ran").exists()


def test_ignore_waives_in_the_live_check_and_in_the_verdict(record):
    Path("noisy.py").write_text(NOISY)
    record("golden", command=["noisy.py"])
    options = ["--against", "golden", "--stop-on-divergence"]
    waived = record("waived", *options, "--ignore", "noi*", command=["noisy.py"])
    assert waived.code == 0 and "identical" in waived.err and "differs" not in waived.err
    stopped = record("stopped", *options, "--ignore", "other", command=["noisy.py"])
    assert stopped.code == 1 and "`tracetui golden stopped --ignore=other`" in stopped.err
