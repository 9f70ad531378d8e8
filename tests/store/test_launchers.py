"""What the environment says of a job, and how ranks with no id tell their files from others'."""

import os

import pytest

from tests.store.building import FINISHED, put, step
from tracetui.job.launchers import JobContext, current_job_context, job_id, place
from tracetui.job.paths import check_free, claim
from tracetui.job.traces import open_trace
from tracetui.trace.errors import TraceExists
from tracetui.trace.metadata import Header
from tracetui.trace.records import Level

NO_ID = JobContext(id_is_local=True)


def variables(text):
    return dict(each.split("=") for each in text.split())


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("MASTER_PORT", "29500")
    return tmp_path / "a.trace"


def record(path, ranks, *, at, world=2, launch=NO_ID, force=False, steps=1):
    """Each rank has made up an id of its own. Its step is numbered by its start time."""
    for rank in ranks:
        run_id = os.urandom(4).hex() if launch.id_is_local else "job"
        header = Header(run_id, Level.STEP, rank, world, started=float(at))
        writer = claim(path, header, force=force, launch=launch)
        for _ in range(steps):
            put(writer, step(at))
        writer.close(FINISHED)


def times(path):
    return {number: rank.index["step"][0] for number, rank in open_trace(path).ranks.items()}


@pytest.mark.parametrize(
    ("environment", "command", "expected"),
    [
        ("", "python train.py", None),
        ("SLURM_JOB_ID=7 TORCHELASTIC_RUN_ID=x", "torchrun --rdzv-id y", "7"),
        ("PBS_JOBID=7.head", "", "7.head"),
        ("LSB_JOBID=7 LSB_JOBINDEX=0", "", "7"),
        ("LSB_JOBID=7 LSB_JOBINDEX=3", "", "7_3"),
        ("TORCHELASTIC_RUN_ID=x", "", "x"),
        ("TORCHELASTIC_RUN_ID=none SLURM_JOB_ID=", "", None),
        ("", "torchrun --rdzv-id y train.py", "y"),
        ("", "torchrun --rdzv_id=y train.py", "y"),
        ("", "torchrun --standalone --rdzv-id y train.py", None),
        ("", "torchrun --rdzv-id", None),
    ],
)
def test_the_job_id_is_the_schedulers(environment, command, expected):
    assert job_id(variables(environment), command.split()) == expected


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ("", (0, 1)),
        ("RANK=5 WORLD_SIZE=8 SLURM_PROCID=1 SLURM_NTASKS=2", (5, 8)),
        ("RANK=8 WORLD_SIZE=8", (0, 1)),
        ("RANK=-1 WORLD_SIZE=x", (0, 1)),
        ("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=4 SLURM_PROCID=1 SLURM_NTASKS=2", (0, 4)),
        ("PMI_RANK=2 PMI_SIZE=4", (2, 4)),
        ("SLURM_PROCID=3 SLURM_NTASKS=4", (3, 4)),
        ("SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_STEP_ID=0", (0, 4)),
        ("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_STEP_ID=1 SLURM_STEP_NUM_TASKS=1", (0, 1)),
        ("SLURM_PROCID=0 SLURM_NTASKS=4", (0, 1)),  # the batch script itself
        ("SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_STEP_ID=4294967290", (0, 1)),  # salloc's shell
        ("SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_STEP_ID=0 SLURM_PTY_PORT=1", (0, 1)),
    ],
)
def test_the_place_is_the_innermost_launchers(environment, expected):
    assert place(variables(environment)) == expected


def test_ranks_with_no_id_agree_on_one_even_on_separate_disks(path):
    record(path, [0], at=1)
    record(path.with_name("node"), [1], at=1)
    path.with_name("node").joinpath("rank-00001.trace").rename(path / "rank-00001.trace")
    assert (times(path), open_trace(path).damage) == ({0: 1, 1: 1}, [])


def test_a_directory_that_another_rank_makes_during_the_check_is_no_obstacle(path, monkeypatch):
    lexists = os.path.lexists
    monkeypatch.setattr(os.path, "lexists", lambda each: path.mkdir(exist_ok=True) or lexists(each))
    check_free(path, run_id="job", place=(1, 2))
    assert path.is_dir()


def test_a_second_job_with_the_same_port_and_size_is_refused_on_every_rank(path):
    record(path, [0, 1], at=1)
    for rank in (0, 1):
        with pytest.raises(TraceExists, match="another job"):
            check_free(path, run_id="x", place=(rank, 2), launch=NO_ID)
        with pytest.raises(TraceExists, match="another job"):
            record(path, [rank], at=2)
    assert times(path) == {0: 1, 1: 1}


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_force_spares_a_siblings_file_and_never_mixes_two_jobs(path, order):
    record(path, order, at=1)
    for at in (2, 3):
        record(path, order[:1], at=at, force=True)
        assert times(path) == {order[0]: at}
        record(path, order[1:], at=at, force=True)
        assert (times(path), open_trace(path).damage) == ({0: at, 1: at}, [])


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize("force", [False, True])
def test_workers_that_one_agent_restarts_keep_their_id(path, monkeypatch, world, force):
    record(path, range(world), at=10, world=world)
    monkeypatch.setenv("MASTER_PORT", "41000")
    with pytest.raises(TraceExists):
        record(path, [0], at=20, world=world, launch=JobContext(True, since=15, restarted=19))
    launch = JobContext(True, since=5, restarted=19)
    record(path, range(world), at=20, world=world, launch=launch, force=force)
    assert [set(times(f"{path}@{n}").values()) for n in (1, 2)] == [{10}, {20}]


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_rank_that_died_before_it_wrote_does_not_join_that_attempt(path, order):
    record(path, [0], at=10, launch=JobContext())
    record(path, order, at=20, launch=JobContext(restarted=19))
    assert (times(f"{path}@1"), times(path)) == ({0: 10}, {0: 20, 1: 20})


def test_a_requeue_onto_fresh_disks_does_not_reuse_the_first_attempts_names(path, monkeypatch):
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    record(path, [0, 1], at=1, launch=current_job_context(id_is_local=False))
    assert sorted(os.listdir(path)) == ["rank-00000.trace@2", "rank-00001.trace@2"]
    assert times(path) == {0: 1, 1: 1}


def test_ranks_take_the_place_of_their_commands_stepless_helper(path, tmp_path):
    (tmp_path / "receipts").touch()
    launch = JobContext(True, receipts=tmp_path / "receipts")
    record(path, [0], at=1, world=1, launch=launch, steps=0)
    record(path, [0, 1], at=2, launch=launch)
    with pytest.raises(TraceExists):
        record(path, [0], at=3, world=1, launch=launch, force=True)
    assert times(path) == {0: 2, 1: 2}
