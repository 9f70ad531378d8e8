"""Whole hunts of a real training script."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tracetui.job.traces import open_trace
from tracetui.trace.records import Level

SCRIPT = str(Path(__file__).parents[2] / "scripts" / "hunted.py")
TRAIN = ["python", SCRIPT]
TORCHRUN = ["python", "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("programs_on_path")]


@pytest.fixture
def hunt(call):
    def hunt(*arguments, command=TRAIN, options=(), experiments=0):
        options = [*options, "--experiments", experiments]
        outcome = call(
            "hunt", "-o", "h", "--export", "s.json", *options, "--", *command, *arguments
        )
        outcome.words = " ".join(outcome.out.split())
        if Path("s.json").exists():
            outcome.summary = json.loads(Path("s.json").read_text())
        return outcome

    return hunt


def traces():
    return sorted(path.name for path in Path("h").glob("*.trace"))


def kernel_steps(name):
    index = open_trace(f"h/{name}").ranks[0].index
    return index["step"][index["level"] == Level.KERNEL].tolist()


def test_identical_runs_take_two_runs_whose_output_goes_to_logs(hunt):
    outcome = hunt(options=["--max-steps", "5"])
    assert (outcome.code, outcome.summary["compared"]["steps"]) == (0, 5)
    assert traces() == ["1-a.trace", "2-b.trace"]
    assert "this is run 2 of side b" in Path("h/2-b.log").read_text()
    assert "this is run" not in outcome.out + outcome.err
    assert all(f"[{number}/5]" in outcome.err for number in range(1, 6))


def test_it_stops_where_the_runs_part_and_looks_closer_only_there(hunt, monkeypatch):
    token = "hf_" + "aB3dE6gH9" * 4
    monkeypatch.setenv("HF_TOKEN", token[::-1])
    monkeypatch.setenv("PYTHONHASHSEED", "0")  # or an experiment would start Python anew
    outcome = hunt("--api-token", token, "--flip", "2:6", "4:6", experiments=20)
    assert outcome.summary["cause"]["proof"] is None and "may be luck" in outcome.words
    first = outcome.summary["first"]
    assert (outcome.code, first["step"], first["module"], first["op"]) == (
        1,
        6,
        "fc1",
        "aten.addmm",
    )
    assert open_trace("h/2-b.trace").ranks[0].index["step"][-1] == 6
    assert kernel_steps("3-a.trace") == kernel_steps("4-b.trace") == [5, 6, 7]
    assert "Deterministic mode fixes it" in outcome.words and "ms with it" in outcome.words
    assert any("Deterministic mode fixes it" in note for note in outcome.summary["notes"])
    written = b"".join(path.read_bytes() for path in [Path("s.json"), *Path("h").iterdir()])
    assert token.encode() not in written and token[::-1].encode() not in written


def test_a_divergence_that_moves_is_followed(hunt):
    outcome = hunt("--steps", "40", "--flip", "2:3", "6:30", "8:27", "10:2")
    first = outcome.summary["first"]
    assert (outcome.code, first["step"], first["op"]) == (1, 27, "aten.addmm")
    assert "parted at steps 3, 30, 27" in outcome.words
    assert "Deterministic mode does not fix it" in outcome.words


def test_a_divergence_seen_once_exits_3(hunt):
    outcome = hunt("--flip", "2:3")
    assert (outcome.code, outcome.summary["first"]["step"], len(traces())) == (3, 3, 8)
    assert "not reproduced" in outcome.words and "fixes it" not in outcome.words


def test_a_start_that_only_the_first_run_had_is_not_called_fixed(hunt):
    outcome = hunt("--cache", "split.pt")
    assert (outcome.code, outcome.summary["first"]["phase"], len(traces())) == (3, "init", 4)
    assert "fills a cache" in outcome.words and "fixes it" not in outcome.words


def test_the_fix_names_the_variable_that_no_call_can_set(hunt, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    outcome = hunt("--unseeded", command=[sys.executable, SCRIPT])  # a fork has no hash seed to set
    assert (outcome.code, outcome.summary["cause"]["kind"]) == (1, "init")
    assert "fixes it" in outcome.words and "PYTHONHASHSEED=0" in outcome.words
    assert "hunt-deterministic-fixes" in [each["code"] for each in outcome.summary["note_details"]]


def test_an_op_with_no_deterministic_kernel_is_named(hunt):
    outcome = hunt("--no-deterministic-kernel", "--flip", "2:1", "4:1")
    assert outcome.code == 1
    assert "Deterministic mode raises: put_ does not have" in outcome.words


def test_a_resume_is_looked_at_in_its_own_step_numbers(hunt):
    versus = shlex.join([*TRAIN, "--resume", "c.pt", "--extra-draw", "7"])
    outcome = hunt("--save", "c.pt", "4", options=["--versus", versus])
    summary = outcome.summary
    assert (outcome.code, summary["guarantee"], summary["cause"]["kind"]) == (1, "resume", "rng")
    assert (summary["first"]["step"], summary["compared"]["level"]) == (7, "kernel")
    assert (kernel_steps("3-a.trace"), kernel_steps("4-b.trace")) == ([6, 7, 8], [2, 3, 4])


def test_a_faithful_resume_is_identical_up_to_max_steps(hunt):
    versus = shlex.join([*TRAIN, "--resume", "c.pt"])
    outcome = hunt("--save", "c.pt", "4", options=["--versus", versus, "--max-steps", "7"])
    compared = outcome.summary["compared"]
    assert (outcome.code, compared["first_step"], compared["last_step"]) == (0, 4, 6)


@pytest.mark.parametrize("saved_at", ["5", "12"])
def test_a_run_that_picks_up_an_earlier_runs_checkpoint_is_noticed(hunt, saved_at):
    outcome = hunt("--save", "c.pt", saved_at, "--resume", "c.pt")
    assert outcome.code == 3
    assert "picked up" in outcome.err and "TRACETUI_RUN" in outcome.err.splitlines()[-1]


def test_a_later_failure_keeps_what_was_found(hunt):
    outcome = hunt("--flip", "2:3", "--fail", "3")
    assert (outcome.code, outcome.summary["first"]["module"]) == (2, "fc1")
    assert "OSError: the dataset is gone" in outcome.err


def test_torchrun_gives_directories_and_names_the_rank(hunt):
    outcome = hunt("--flip", "2:3", "4:3", command=[*TORCHRUN, SCRIPT])
    first = outcome.summary["first"]
    assert (outcome.code, first["step"], first["rank"], first["op"]) == (1, 3, 1, "aten.addmm")
    assert len(open_trace("h/3-a.trace").ranks) == 2
    assert "Deterministic mode fixes it" in outcome.words


def test_the_plan_runs_as_a_script(call):
    versus = shlex.join([*TRAIN, "--resume", "c.pt", "--flip", "2:7", "4:7"])
    plan = call(
        "hunt", "--plan", "-o", "a b", "--versus", versus, "--", *TRAIN, "--save", "c.pt", 4
    )
    done = subprocess.run(["sh"], input=plan.out, text=True, capture_output=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert "aten.addmm" in done.stdout and "IDENTICAL" in done.stdout
