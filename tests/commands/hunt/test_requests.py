"""What `hunt` refuses or answers before any training."""

import os
from pathlib import Path

import pytest

from tracetui.report.hunt import step_cost


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["python", "train.py"], "after '--'"),
        (["--"], "no command"),
        (["--", "no-such-program"], "command not found"),
        (["--versus", "no-such-program x", "--", "true"], "command not found"),
        (["--versus", "python 'x", "--", "true"], "no closing quotation"),
        (["--versus", " ", "--", "true"], "empty"),
        (["--guarantee", "resume", "--", "true"], "needs --versus"),
        (["--max-steps", "0", "--", "true"], "1 or more"),
        (["--plan", "--export", "a.md", "--", "true"], "--plan runs nothing"),
        (["--export", "a.pdf", "--", "true"], "cannot tell the format"),
        (["--export", "nowhere/a.md", "--", "true"], "folder is missing"),
        (["--export", "mine.md", "--", "true"], "exists"),
        (["-o", "mine.md", "--", "true"], "in the way"),
        (["-o", ".", "--", "true"], "in the way"),
        (["-o", "mine.md/x", "--", "true"], "cannot be written"),
    ],
)
def test_a_bad_request_is_refused_before_anything_runs(call, arguments, cause):
    Path("mine.md").write_text("mine")
    assert cause in call("hunt", *arguments).error
    assert os.listdir() == ["mine.md"] and Path("mine.md").read_text() == "mine"


def test_an_earlier_hunt_is_never_overwritten(call):
    for word in "one", "two":
        call("hunt", "--", "echo", word)
    assert "earlier hunt" in call("hunt", "-o", "hunt-1", "--", "echo", "three").error
    assert [Path(f"hunt-{n}/1-a.log").read_text() for n in (1, 2)] == ["one\n", "two\n"]


def test_a_failing_command_shows_the_end_of_its_log(call):
    script = 'seq 100; printf "\\033[31m$TRACETUI_RUN$TRACETUI_SIDE broke\\n" >&2; exit 7'
    outcome = call("hunt", "--", "sh", "-c", script)
    assert (outcome.code, outcome.out) == (2, "")
    assert "several times" in outcome.err.splitlines()[0]
    assert "1a broke" in outcome.err and "| 100" in outcome.err and "| 50" not in outcome.err
    assert "exit code 7" in outcome.err.splitlines()[-1] and "\x1b" not in outcome.err


def test_a_command_that_trains_elsewhere_is_pointed_to_the_plan(call):
    outcome = call("hunt", "--", "true")
    assert outcome.code == 2 and "--plan" in outcome.err.splitlines()[-1]


def test_the_plan_runs_and_writes_nothing(call):
    outcome = call("hunt", "--plan", "--versus", "cd b && srun x", "--", "srun", "a file.py")
    assert (outcome.code, os.listdir()) == (0, [])
    assert outcome.out.count("-- srun 'a file.py'") == 3
    assert outcome.out.count("-- sh -c 'cd b && srun x'") == 3


@pytest.mark.parametrize(
    ("plain", "deterministic", "expected"),
    [
        ([9.0, *[0.1] * 8], [0.15] * 20, "+50%: 150 ms with it and 100 ms without (medians of 9"),
        ([0.2] * 8, [0.1] * 8, "too small to see"),
        ([1.0, 2.0] * 5, [1.1, 2.1] * 5, "within the noise"),
        ([0.1] * 2, [0.1] * 20, "too few steps"),
    ],
)
def test_the_cost_comes_from_the_median_of_the_same_steps(plain, deterministic, expected):
    assert expected in step_cost(plain, deterministic)
