"""Each kind of change, applied to a real training script, and whole hunts that prove a cause."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

import tracetui
from tracetui.commands.hunt.runs import HuntRequest, PairRunner
from tracetui.commands.hunt.suspects import suspects
from tracetui.commands.launch import recording_environment
from tracetui.job.traces import open_trace
from tracetui.trace.changes import EXPERIMENT_KEY, EXPERIMENT_VARIABLE, Change, ChangeKind
from tracetui.trace.options import RecordingOptions

SCRIPT = Path(__file__).parents[2] / "scripts" / "suspected.py"
TRAIN = ("python", str(SCRIPT))
TORCHRUN = ("python", "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
TORCHRUN += ("--nproc-per-node=2",)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("programs_on_path")]


def line_of(text):
    lines = enumerate(SCRIPT.read_text().splitlines(), 1)
    return f"{SCRIPT.name}:{next(number for number, line in lines if text in line)}"


def runner(fault, a=(), b=()):
    Path("h").mkdir()
    commands = (("env", *variables, *TRAIN, fault) for variables in (a, b))
    return PairRunner(HuntRequest(*commands, None, None, None, None, False), Path("h"))


@pytest.fixture
def shards(monkeypatch):
    """Two copies of a folder. tmpfs lists files by their age."""
    if not os.path.isdir("/dev/shm"):
        pytest.skip("there is no tmpfs")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        for side, names in ("a", "1234"), ("b", "4213"):
            Path(folder, side).mkdir()
            for name in names:
                Path(folder, side, name).touch()
        if os.listdir(f"{folder}/a") == os.listdir(f"{folder}/b"):
            pytest.skip("this file system lists both copies alike")
        monkeypatch.setenv("SHARDS", folder)
        yield


@pytest.mark.parametrize(
    ("fault", "kind", "targets", "a", "b"),
    [
        ("generators", "seed-generator", [line_of("SystemRandom")], (), ()),
        ("unseeded", "seed-global", ["numpy", "python", "torch"], (), ()),
        ("threads", "copy-setting", ["torch.num_threads"], (), ()),
        ("flag", "copy-setting", ["mkldnn.enabled"], (), ()),
        (
            "",
            "set-variable",
            ["TORCH_SCALE"],
            (),
            ["TORCH_SCALE=1"],
        ),
        (
            "resume",
            "restore-generator",
            [line_of("default_rng"), line_of("noise ="), "torch"],
            (),
            (),
        ),
        ("draw", "follow-generator", ["torch"], (), ()),
    ],
)
def test_a_suspect_is_found_and_its_change_makes_the_runs_agree(fault, kind, targets, a, b):
    pairs = runner(fault, a, b)
    plain = pairs.run()
    pairs.offset = plain.summary.compared.offset
    changes = [each for each in suspects(plain.comparison, plain.summary) if each.kind == kind]
    changes = [each for each in changes if each.target != "PYTHONHASHSEED"]  # a fork has none
    assert sorted(each.target for each in changes) == targets
    changed = pairs.run(changes=changes).summary
    assert changed.verdict == "identical"
    assert "changed-by-experiment" in [note.code for note in changed.note_details]
    assert "changed-by-experiment" not in [note.code for note in plain.summary.note_details]


def test_each_rank_and_each_worker_gets_its_change():
    Path("h").mkdir()
    command = (*TORCHRUN, str(SCRIPT.with_name("suspected_ranks.py")))
    pairs = PairRunner(HuntRequest(command, command, None, None, None, None, False), Path("h"))
    plain = pairs.run()
    pairs.offset = plain.summary.compared.offset
    kinds = ChangeKind.SEED_GENERATOR, ChangeKind.RESTORE_GENERATOR
    changes = [each for each in suspects(plain.comparison, plain.summary) if each.kind in kinds]
    assert sorted(each.kind for each in changes) == [kinds[1], kinds[1], kinds[0]]
    changed = pairs.run(changes=changes).summary
    assert (changed.verdict, changed.compared.ranks) == ("identical", 2)


def test_the_hash_seed_is_set_although_the_command_sets_its_own():
    pairs = runner("hash", ["PYTHONHASHSEED=1"], ["PYTHONHASHSEED=2"])
    pair = pairs.run(changes=[Change(ChangeKind.SET_VARIABLE, "PYTHONHASHSEED", "7")])
    assert pair.summary.verdict == "identical"
    assert pair.b.first_rank.fingerprint["env.PYTHONHASHSEED"] == "7"


def test_one_op_is_made_deterministic_and_the_flag_stays_off():
    pairs = runner("race")
    pair = pairs.run(changes=[Change(ChangeKind.DETERMINISTIC_OP, "aten.index_put")])
    assert pair.summary.verdict == "identical"
    assert pair.a.first_rank.fingerprint["torch.deterministic_algorithms"] is False
    whole = pairs.run(changes=[Change(ChangeKind.DETERMINISTIC_ALGORITHMS)])
    assert whole.a.first_rank.fingerprint["torch.deterministic_algorithms"] is True
    assert tracetui.compare(pair.a.path, whole.b.path)["verdict"] == "identical"


def test_an_inherited_experiment_leaves_another_recording_alone():
    experiment = {"recording": "{}", "side": "b", "offset": 0, "text": "x", "states": "."}
    experiment["changes"] = [Change(ChangeKind.COPY_SETTING, "torch.num_threads", 2)]
    inherited = {**os.environ, EXPERIMENT_VARIABLE: json.dumps(experiment)}
    environment = recording_environment(RecordingOptions(Path("t").absolute()), inherited)
    subprocess.run(TRAIN, env=environment, check=True, timeout=300)
    fingerprint = open_trace("t").first_rank.fingerprint
    assert fingerprint["torch.num_threads"] == 1 and EXPERIMENT_KEY not in fingerprint


def test_a_hunt_proves_two_independent_faults(call, shards, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "0")
    outcome = call(
        "hunt", "-o", "h", "--export", "s.json", "--", *TRAIN, "listing", "generator", "idle"
    )
    proof = json.loads(Path("s.json").read_text())["cause"]["proof"]
    assert [(each["code"], each["data"]["target"]) for each in proof["changes"]] == [
        ("sort-listing", line_of(".glob(")),
        ("seed-generator", line_of("default_rng")),
    ]
    assert proof["ruled_out"][0]["data"]["target"] == line_of("idle =")
    assert (outcome.code, proof["pairs"], proof["steps"]) == (1, 3, 8)
    assert proof["text"] in " ".join(outcome.out.split())
    assert "up to 50 times" in outcome.err.splitlines()[0]
    assert tracetui.compare(*proof["traces"])["verdict"] == "identical"


def test_a_hunt_keeps_to_its_budget(call):
    call("hunt", "-o", "h", "--export", "s.json", "--experiments", 1, "--", *TRAIN, "generator")
    summary = json.loads(Path("s.json").read_text())
    (note,) = (each for each in summary["note_details"] if each["code"] == "hunt-not-proven")
    assert summary["cause"]["proof"] is None and note["data"]["out_of_budget"]
    assert len(list(Path("h").glob("*.trace"))) == 8
