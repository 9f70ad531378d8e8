"""Real launchers and real ranks, on the loopback interface."""

import os
import shutil
import socket
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from tests.training import summary_of
from tracetui.job.traces import open_trace
from tracetui.trace.records import Level

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).parents[1] / "scripts" / "launched.py"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
ONE_NODE = [*TORCHRUN, "--nproc-per-node=2", "--local-addr=127.0.0.1", "--master-addr=127.0.0.1"]


def record(*options):
    return [sys.executable, "-m", "tracetui", "record", "-o", *options, "--"]


@pytest.fixture
def port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"--master-port={probe.getsockname()[1]}"


def job(*commands, each=lambda _: {}, **variables):
    """Run the commands side by side, and return each one's exit code and output."""
    store = str(Path(uuid.uuid4().hex).absolute())
    shared = {**os.environ, "STORE": store, "OMP_NUM_THREADS": "1", **variables}
    shared["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    running = [
        subprocess.Popen(command, env=shared | each(at), **pipes)
        for at, command in enumerate(commands)
    ]
    try:
        outputs = [process.communicate(timeout=300)[0] for process in running]
    finally:
        for process in running:
            process.terminate()
    return [(process.returncode, out) for process, out in zip(running, outputs, strict=True)]


def node(number, port):
    place = ["--nnodes=2", f"--node-rank={number}", "--master-addr=127.0.0.1", port]
    return [*TORCHRUN, *place, SCRIPT]


def steps_by_rank(path):
    trace = open_trace(path)
    assert trace.damage == []
    return {number: int(rank.index["complete"].sum()) for number, rank in trace.ranks.items()}


def contents(path):
    return {file.name: file.read_bytes() for file in Path(path).iterdir()}


def test_a_restart_adds_an_attempt_and_ranks_narrows_the_level(port):
    command = [*record("a", "--ranks", "1"), *ONE_NODE, port, "--max-restarts=1", SCRIPT]
    ((code, said),) = job(command, DIE_AT="2")
    assert code == 0, said
    assert "recorded 4 steps of 2 ranks at layer level" in said
    assert "rank 0 at step level; that is attempt 2" in said
    assert steps_by_rank("a") == {0: 4, 1: 4}
    assert steps_by_rank("a@1")[1] == 2
    for rank, level in zip(open_trace("a").ranks.values(), (Level.STEP, Level.LAYER), strict=True):
        assert rank.header.level == max(record.level for record in rank.read(1).records) == level


def test_the_api_survives_a_restart_and_refuses_the_next_job(port):
    command = [*ONE_NODE, port, "--max-restarts=1", SCRIPT, "api", "a"]
    ((code, said),) = job(command, DIE_AT="0")
    assert code == 0, said
    assert (steps_by_rank("a"), open_trace("a").attempt) == ({0: 4, 1: 4}, 2)

    before = contents("a")
    ((code, said),) = job(command)
    assert code != 0 and "holds another job's trace" in said and "stepped" not in said
    assert contents("a") == before


def test_spawned_ranks_agree_before_they_know_their_ranks():
    ((code, said),) = job([sys.executable, SCRIPT, "spawn", "a"])
    assert code == 0, said
    ((code, said),) = job([*record("b"), sys.executable, SCRIPT, "spawn"])
    assert code == 0, said
    summary = summary_of("a", "b")
    assert (summary.verdict, summary.compared.ranks, summary.compared.steps) == ("identical", 2, 4)
    ((code, said),) = job([sys.executable, SCRIPT, "spawn", "a"])
    assert code != 0 and "holds another job's trace" in said and "stepped" not in said


def test_two_nodes_share_a_directory_or_copy_theirs_together(port):
    for number, (code, said) in enumerate(
        job(*([*record(f"b{n}"), *node(n, port)] for n in (0, 1)))
    ):
        assert code == 0, said
        assert f"recorded 4 steps of rank {number} (of 2) at layer level in b{number}" in said
        for name in "ab":
            shutil.copytree(f"b{number}", name, dirs_exist_ok=True)

    for code, said in job(*([*record("a"), *node(n, port)] for n in (0, 1))):
        assert code == 2 and "holds another job's trace" in said
    for code, said in job(*([*record("a", "--force"), *node(n, port)] for n in (0, 1))):
        assert code == 0, said
    assert not set(contents("a").values()) & set(contents("b").values())
    assert steps_by_rank("a") == {0: 4, 1: 4}
    assert summary_of("a", "b").verdict == "identical"


def test_slurm_tasks_share_a_directory_across_a_requeue():
    tasks = [[*record("a", "--force"), sys.executable, SCRIPT]] * 2
    slurm = {"SLURM_JOB_ID": "41", "SLURM_NTASKS": "2", "SLURM_STEP_ID": "0"}
    for restarts in "01":
        slurm["SLURM_RESTART_COUNT"] = restarts
        for code, said in job(*tasks, each=lambda at: {"SLURM_PROCID": str(at)}, **slurm):
            assert code == 0, said
    assert steps_by_rank("a@1") == steps_by_rank("a@2") == {0: 4, 1: 4}
    assert open_trace("a").ranks[1].header.run_id == "41"
