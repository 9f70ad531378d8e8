"""`tracetui record` as a wrapper. These commands do not train, so none imports torch."""

import json
import os
import sys
from pathlib import Path

import pytest

from tracetui.job.traces import open_trace

PRINT_OPTIONS = ("sh", "-c", 'echo "$TRACETUI_RECORD"')

# Writes what the recorder would: argv is the number of steps, then how each run ends.
WRITE_TRACE = """
import json, os, pathlib, sys
from tracetui.job.launchers import current_job_context, place
from tracetui.trace.metadata import Ending, EndKind, Header
from tracetui.job.paths import claim
from tracetui.trace.records import Level
from tracetui.store.writing.writer import StepEnd
options = json.loads(os.environ["TRACETUI_RECORD"])
header = Header(options["run_id"], Level.LAYER, *place(os.environ), keep=tuple(options["keep"]))
launch = current_job_context(id_is_local=options["id_is_local"], receipts=options["receipts"])
for ending in sys.argv[2:]:
    writer = claim(pathlib.Path(options["path"]), header, force=options["force"], launch=launch)
    for step in range(int(sys.argv[1])):
        writer.write(step, Level.LAYER, (), [], StepEnd.COMPLETE)
    writer.close(Ending(EndKind(ending), "disk full"))
"""


def script(name, text):
    Path(name).write_text(text)
    Path(name).chmod(0o755)
    return f"./{name}"


@pytest.mark.parametrize(("command", "code"), [("exit 0", 0), ("exit 7", 7), ("kill -9 $$", 137)])
def test_the_exit_code_is_the_commands(spawn, command, code):
    assert spawn("record", "-o", "a", "--", "sh", "-c", command).code == code


def test_streams_descriptors_and_arguments_belong_to_the_command(spawn):
    with open("side", "w") as side:
        code = f"import os, sys; print(input(), sys.argv[1:]); os.write({side.fileno()}, b'kept')"
        command = [sys.executable, "-c", code, "--", "--help", ""]
        outcome = spawn("record", "-o", "a", "--", *command, input="hi", pass_fds=[side.fileno()])
    assert outcome.out == "hi ['--', '--help', '']\n"
    assert Path("side").read_text() == "kept"


def test_options_reach_the_command_with_a_fresh_run_id(spawn, tmp_path):
    options = "--level kernel --steps 4: --only a* --only b --first-step 2 --max-steps 9"
    options += " --stats --keep c* --keep d"
    first = json.loads(spawn("record", "-o", "new/a", *options.split(), "--", *PRINT_OPTIONS).out)
    second = json.loads(spawn("record", "-o", "b", "--", *PRINT_OPTIONS).out)
    assert first.pop("run_id") != second["run_id"]
    expected = {
        "path": str(tmp_path / "new" / "a"),
        "level": "kernel",
        "steps": [4, None],
        "only": ["a*", "b"],
        "first_step": 2,
        "max_steps": 9,
        "stats": True,
        "keep": ["c*", "d"],
        "replay": False,
    }
    assert {key: first[key] for key in expected} == expected
    assert second["level"] == "layer"


def test_replay_implies_kernel_level(spawn):
    options = json.loads(spawn("record", "-o", "a", "--replay", "--", *PRINT_OPTIONS).out)
    assert (options["level"], options["replay"]) == ("kernel", True)
    assert open_trace("a").ranks[0].header.replay


@pytest.mark.parametrize(
    ("unstable", "expected"),
    [
        (None, "no op was replayed"),
        (0, "0 ops disagreed with themselves in 40 replayed calls; a rare race may need more"),
        (1, "1 op disagreed with itself: run `tracetui 'a b'` to see it, and `tracetui repro"),
        (2, "2 ops disagreed with themselves: run `tracetui 'a b'` to see them"),
    ],
)
def test_a_replay_run_closes_with_what_it_caught(spawn, unstable, expected):
    report = f"""
    from tracetui.trace.records import Phase
    from tracetui.trace.metadata import Replays, UnstableOp
    rest = Phase.FORWARD, None, None, None, 2, 1, 0, "0", None, dict(op="x")
    writer.replays(Replays(40, tuple(UnstableOp(str(n), *rest) for n in range({unstable})), ()))
    writer.close("""
    code = WRITE_TRACE if unstable is None else WRITE_TRACE.replace("    writer.close(", report)
    command = sys.executable, "-c", code, 2, "finished"
    assert expected in spawn("record", "-o", "a b", "--replay", "--", *command).err.splitlines()[1]


def test_a_keep_that_stored_nothing_is_warned_of(spawn):
    command = sys.executable, "-c", WRITE_TRACE, 2, "finished"
    assert "--keep stored no" in spawn("record", "-o", "a", "--keep", "x", "--", *command).err


def test_an_existing_output_is_refused_before_the_command_starts(call, write_trace):
    assert "--force" in call("record", "-o", write_trace("a"), "--", "touch", "ran").error
    assert not Path("ran").exists()


def test_force_replaces_the_output(spawn, write_trace):
    assert spawn("record", "-o", write_trace("a"), "--force", "--", "true").code == 0
    assert len(open_trace("a").ranks[0].index) == 0


def test_force_keeps_the_old_trace_if_the_command_fails_before_a_step(spawn, write_trace):
    before = write_trace("a").read_bytes()
    outcome = spawn("record", "-o", "a", "--force", "--", "false")
    assert "a still holds what another run wrote" in outcome.err
    assert (outcome.code, Path("a").read_bytes()) == (1, before)


def test_the_command_is_handed_on_for_the_fingerprint(spawn):
    command = ["sh", "-c", 'printf %s "$TRACETUI_COMMAND"', "a b"]
    assert json.loads(spawn("record", "-o", "a", "--", *command).out) == command
    long = json.loads(spawn("record", "-o", "b", "--", *command, *["x" * 999] * 200).out)
    assert (long[:4], long[-1]) == (command, "...")


@pytest.mark.parametrize("options", [["--force"], ["--force", "--run-id", "new"]])
def test_each_task_replaces_and_reports_only_its_own_rank(spawn, write_trace, options):
    for rank in (0, 1):
        write_trace("a", steps=1, rank=rank, world_size=2)
    command = sys.executable, "-c", WRITE_TRACE, 3, "finished"
    for rank in "10":
        task = {"OMPI_COMM_WORLD_RANK": rank, "OMPI_COMM_WORLD_SIZE": "2"}
        said = spawn("record", "-o", "a", *options, "--", *command, env=task).err
        assert said.startswith(f"tracetui: recorded 3 steps of rank {rank} (of 2) at layer level")
    assert [len(rank.index) for rank in open_trace("a").ranks.values()] == [3, 3]


def test_a_task_that_never_trains_leaves_the_path_to_the_others(spawn):
    said = spawn("record", "-o", "a", "--", "true", env={"RANK": "1", "WORLD_SIZE": "2"}).err
    assert "by task 1 of 2" in said and not Path("a").exists()


def test_only_the_same_scheduler_job_adds_an_attempt(spawn):
    arguments = "record", "-o", "a", "--", sys.executable, "-c", WRITE_TRACE, 1, "finished"
    allocation = {"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}
    codes = [spawn(*arguments, env={**allocation, "SLURM_JOB_ID": job}).code for job in "778"]
    assert (codes, sorted(os.listdir())) == ([0, 0, 2], ["a", "a@2"])
    assert Path("a").is_file()


def test_ranks_that_the_run_lacks_are_warned_of(spawn):
    command = sys.executable, "-c", WRITE_TRACE, 2, "finished"
    said = spawn("record", "-o", "a", "--ranks", "0,8", "--", *command).err
    assert "--ranks names rank 8, and the run has only 1 rank" in said


def test_force_spares_a_folder_that_is_not_a_trace(call):
    Path("runs").mkdir()
    Path("runs/model.pt").touch()
    assert "model.pt" in call("record", "-o", "runs", "--force", "--", "true").error
    assert os.listdir("runs") == ["model.pt"]


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        ("no-such-program", "command not found"),
        ("train.py", "write 'python train.py'"),
        ("orphan", "write './orphan'"),
        ("./orphan", "'/no/such/python' is not found"),
        ("./dos", r"'sh\r' is not found"),
        ("SEED=1", "write 'env SEED=1 ...'"),
        ("python train.py", "without quotes"),
    ],
)
def test_a_command_that_cannot_start_costs_no_trace(call, write_trace, program, expected):
    Path("train.py").touch()
    script("orphan", "#!/no/such/python\n")
    script("dos", "#!/usr/bin/env sh\r\n")
    before = write_trace("a").read_bytes()
    assert expected in call("record", "-o", "a", "--force", "--", program).error
    assert Path("a").read_bytes() == before


def test_a_script_with_no_interpreter_line_runs_as_in_a_shell(spawn):
    assert spawn("record", "-o", "a", "--", script("plain", 'echo "$1"'), "x y").out == "x y\n"


def test_a_command_that_never_trains_is_explained_and_never_identical(spawn, call):
    for name in "ab":
        outcome = spawn("record", "-o", name, "--", "true")
    assert (outcome.code, outcome.out) == (0, "")
    for words in ("no step was recorded", "optimizer.step()", "run.step()", "-I", "container"):
        assert words in outcome.err
    assert call("a", "b").code == 3


def test_a_command_that_fails_at_once_leaves_nothing_in_the_way(spawn):
    assert "no step was recorded" in spawn("record", "-o", "a", "--", "false").err
    assert not Path("a").exists()


@pytest.mark.parametrize(
    ("options", "run", "expected"),
    [
        ("", "5 finished", ["recorded 5 steps of 1 rank at layer level in a ("]),
        ("--steps 4:9", "5 finished", ["at layer level"]),
        ("--steps 5:9", "5 finished", ["at step level", "5:9 was never reached"]),
        ("", "1 recorder-failed", ["the recorder stopped early (disk full)"]),
        ("", "0 recorder-failed", ["no step was recorded in a: the recorder stopped early"]),
        ("", "2 finished finished", ["that is attempt 2, and a@N names"]),
    ],
)
def test_what_was_recorded_is_said_afterwards(spawn, options, run, expected):
    command = [sys.executable, "-c", WRITE_TRACE, *run.split()]
    outcome = spawn("record", "-o", "a", *options.split(), "--", *command)
    assert (outcome.code, outcome.out) == (0, "")
    for line, words in zip(outcome.err.splitlines(), expected, strict=True):
        assert words in line


def test_an_unreadable_result_does_not_replace_the_exit_code(spawn):
    outcome = spawn("record", "-o", "a", "--", "sh", "-c", "echo rubbish > a; exit 5")
    assert (outcome.code, outcome.err.count("\n")) == (5, 1)
