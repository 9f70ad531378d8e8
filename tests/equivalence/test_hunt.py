"""`tracetui hunt --guarantee equivalent`, on real processes."""

import json
import subprocess

import pytest

from tests.equivalence import language_model
from tracetui.cli import main

pytestmark = pytest.mark.slow
SCRIPT = language_model.__file__
HUNT = "hunt", "--guarantee", "equivalent", "-o", "hunt"


@pytest.fixture(autouse=True)
def in_a_folder(programs_on_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def hunt(tmp_path, variables):
    versus = f"{variables} python {SCRIPT}"
    command = ["tracetui", *HUNT, "--export", "s.json", "--versus", versus, "--", "python", SCRIPT]
    done = subprocess.run(command, capture_output=True, text=True)
    traces = sorted(each.name for each in tmp_path.glob("hunt/*.trace"))
    return done.returncode, json.loads((tmp_path / "s.json").read_text()), traces


@pytest.mark.parametrize(
    ("variables", "code", "verdict", "traces"),
    [
        ("PARTS=1", 0, "identical", ["1-a.trace", "2-b.trace"]),
        ("PARTS=2", 0, "equivalent", ["1-a.trace", "2-b.trace", "3-a.trace"]),
        ("PARTS=2 DIVISOR=none", 1, "diverged", ["1-a.trace", "2-b.trace", "3-a.trace"]),
    ],
)
def test_it_takes_three_steps_and_as_few_runs_as_will_do(
    tmp_path, variables, code, verdict, traces
):
    found, summary, recorded = hunt(tmp_path, variables)
    assert (found, summary["verdict"], recorded) == (code, verdict, traces)
    assert summary["compared"]["steps"] == 3


def test_a_near_case_gets_more_noise_runs(tmp_path):
    code, summary, traces = hunt(tmp_path, "GRADIENT_ERROR=5e-6")
    assert (code, summary["first"]["module"]) == (1, "last")
    assert len(summary["equivalence"]["noise"]) == len(traces) - 2 == 3


def test_the_plan_runs_as_a_script(capsys):
    assert (
        main([*HUNT, "--plan", "--versus", f"PARTS=2 python {SCRIPT}", "--", "python", SCRIPT]) == 0
    )
    done = subprocess.run(["sh", "-ec", capsys.readouterr().out], capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()[0]) == (0, "EQUIVALENT"), done.stderr


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--guarantee", "equivalent"], "needs --versus"),
        (["--map", "a=b"], "--map needs --guarantee equivalent"),
        (["--guarantee", "equivalent", "--versus", "true", "--map", "a"], "GLOB_A=GLOB_B"),
    ],
)
def test_a_request_that_cannot_work_is_refused(flags, said):
    done = subprocess.run(
        ["tracetui", "hunt", *flags, "--", "true"], capture_output=True, text=True
    )
    assert done.returncode == 2
    assert said in done.stderr
