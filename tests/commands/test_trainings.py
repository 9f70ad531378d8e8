"""A command that trains more than once, in real processes."""

import json
import os
import subprocess
from pathlib import Path

import pytest

import recorder
import tracetui
from tests.scripts import trainings as script
from tracetui.job.traces import open_trace

slow = pytest.mark.slow
TORCHRUN = "python -m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node"
TWICE = "python $S here 1; python $S here 2"


@pytest.fixture
def record(spawn, programs_on_path):
    def record(name, line, *flags, **variables):
        variables |= {"S": script.__file__, "OMP_NUM_THREADS": "1"}
        return spawn("record", "-o", name, *flags, "--", "sh", "-c", line, env=variables)

    return record


def outcomes(summary):
    return [(each["verdict"], each["step"]) for each in summary["trainings"]]


def test_the_first_of_two_scripts_is_compared_too(record, call):
    said = record("a", TWICE).err
    assert "in a@1 (" in said and "a holds 2 trainings" in said and "attempt" not in said
    stopped = record("b", TWICE, "--against", "a", "--stop-on-divergence", FAULT="1")
    assert stopped.code == 1 and stopped.err.count("step 1 differs") == 1

    summary = tracetui.compare("a", "b")
    assert (summary["training"], summary["first"]["module"]) == (1, "2")
    assert outcomes(summary) == [("diverged", 1), ("identical", None)]
    assert summary["headline"].startswith("In training 1 of 2 (")
    each = [row["coverage"]["weights"] for row in summary["trainings"]]
    assert (summary["compared"]["steps"], summary["coverage"]["weights"], each) == (5, 8, [4, 4])
    assert "--max-steps" not in summary["cause"]["snippet"]
    assert "2. identical in 3 steps" in call("a", "b").out
    assert call("a@2", "b@2").code == 0

    fewer = tracetui.compare("a", "a@2")
    assert (fewer["verdict"], fewer["problem_details"][0]["code"]) == (
        "inconclusive",
        "trainings-differ",
    )
    assert not fewer["coverage"]["complete"]
    assert outcomes(fewer) == [(None, None), ("identical", None)]
    lines = [json.loads(line) for line in call("dump", "a").out.splitlines()]
    assert [line["training"] for line in lines if line["type"] == "header"] == [1, 2]
    assert all(f"In training {n} of 2" in call("audit", "a").out for n in (1, 2))


@pytest.mark.parametrize(
    ("line", "total"),
    [
        pytest.param("python $S fork 1 2", 2, marks=slow),
        pytest.param("python $S os.fork 1 2", 2, marks=slow),
        pytest.param("python $S spawn 1 2", 2, marks=slow),
        pytest.param("python $S forkserver 1 2", 2, marks=slow),
        pytest.param("python $S pool 1 2 3 4", 4, marks=slow),
        pytest.param("python $S executor 1 2 3", 3, marks=slow),
        pytest.param("python $S here 1 & python $S here 2 & wait", 2, marks=slow),
        pytest.param(f"{TORCHRUN} 2 $S ranks 2; {TORCHRUN} 2 $S ranks 1", 2, marks=slow),
        pytest.param(f"{TORCHRUN} 2 $S ranks 2 & {TORCHRUN} 2 $S ranks 1; wait", 2, marks=slow),
        pytest.param(f"python $S here 2; {TORCHRUN} 2 $S ranks 1; python $S here 3", 3, marks=slow),
    ],
)
def test_every_training_is_compared(record, line, total):
    record("a", line)
    equal = record("b", line, "--against", "a", "--stop-on-divergence", ORDER="-1")
    assert equal.code == 0 and f"identical in each of {total} trainings" in equal.err, equal.err
    record("c", line, FAULT="2")
    found = outcomes(tracetui.compare("a", "c"))
    assert sorted(found, key=str) == [("diverged", 1)] + [("identical", None)] * (total - 1)


@slow
def test_a_script_that_only_saves_is_compared(record, call):
    line = "python $S save 7; python $S here 1; python $S save 8"
    record("a", line)
    assert record("cached", line, "--against", "a", "--stop-on-divergence", CACHED="7").code == 0
    record("b", line, FAULT="8")
    record("lost", line, CACHED="8")
    cached = tracetui.compare("a", "cached")
    assert (cached["verdict"], cached["training"]) == ("identical", 2)
    summary = tracetui.compare("a", "b")
    assert (summary["training"], summary["first"]["tensor"]) == (3, "average")
    assert "In all: 4 weights (25 elements) and 3 outputs" in " ".join(call("a", "b").out.split())
    assert call("audit", "a").code == 0
    assert tracetui.compare("a", "lost")["verdict"] == "inconclusive"
    for narrowed in {"steps": "1:2"}, {"guarantee": "reshard"}:
        summary = tracetui.compare("a", "b", **narrowed)
        assert outcomes(summary) == [(None, None), ("identical", None), (None, None)]
        assert summary["verdict"] == "identical"
        assert summary["note_details"][0]["code"] == "training-left-out"


def test_a_child_that_is_forked_inside_a_block_is_recorded(one_thread, monkeypatch):
    for name, fault in ("a", ""), ("b", "2"):
        monkeypatch.setenv("FAULT", fault)
        with recorder.record(name):
            script.main("fork", "1", "2")
    assert outcomes(tracetui.compare("a", "b")) == [("identical", None), ("diverged", 1)]


def test_folds_in_one_process_are_told_apart(one_thread, monkeypatch):
    for name, fault in ("a", ""), ("b", "2"):
        monkeypatch.setenv("FAULT", fault)
        with recorder.record(name):
            script.main("here", "1", "2", "3")
    summary = tracetui.compare("a", "b")
    assert (summary["first"]["step"], summary["training"]) == (4, 2)
    assert "training 2 of the 3 in this process, which begins at step 3" in summary["headline"]


def test_workers_that_prepare_data_are_not_recorded(record):
    assert record("a", "python $S workers 1").code == 0
    assert os.listdir() == ["a"]


@slow
def test_a_retry_is_a_restart_and_a_crash_before_another_script_is_not(record):
    record("a", "python $S here 1 || python $S here 1 --resume", CRASH="1")
    assert (open_trace("a").attempt, open_trace("a").trainings) == (2, ())
    record("b", TWICE, CRASH="1")
    record("c", TWICE, CRASH="1")
    summary = tracetui.compare("b", "c")
    assert (summary["verdict"], summary["training"]) == ("inconclusive", 1)


@slow
def test_max_steps_does_not_hang_a_pool(record):
    assert record("a", "python $S pool 1 2 3", "--max-steps", "1").code == 0
    assert [len(each.first_rank.index) for each in open_trace("a").trainings] == [1, 1, 1]


@slow
def test_following_waits_for_the_next_training(record, program, programs_on_path):
    record("a", TWICE)
    line = "python $S here 1; read go; python $S here 2"
    variables = {**os.environ, "S": script.__file__, "OMP_NUM_THREADS": "1", "FAULT": "2"}
    command = [*program, "record", "-o", "b", "--", "sh", "-c", line]
    with (
        subprocess.Popen(command, env=variables, stdin=subprocess.PIPE) as running,
        subprocess.Popen([*program, "a", "b", "--follow"], stdout=subprocess.PIPE) as following,
    ):
        with pytest.raises(subprocess.TimeoutExpired):
            following.wait(5)
        running.stdin.close()
        assert b"In training 2 of 2" in following.communicate(timeout=100)[0]


@slow
def test_a_hunt_finds_the_training_that_differs(spawn, programs_on_path):
    line = "test $TRACETUI_SIDE = b && export FAULT=1; " + TWICE
    found = spawn("hunt", "-o", "h", "--", "sh", "-c", line, env={"S": script.__file__})
    assert found.code == 1, found.err
    assert "In training 1 of 2" in Path("h/summary.txt").read_text()
