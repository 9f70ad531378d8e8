import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.store.building import FINISHED, put, rank_of, step
from tracetui.job.paths import check_free, claim, remove_trace
from tracetui.job.traces import open_trace
from tracetui.trace.errors import TraceError, TraceExists
from tracetui.trace.metadata import Header
from tracetui.trace.records import Level


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new runs" / "é.trace"


def record(path, run_id="job", *, world=1, ranks=None, mark=0, force=False):
    """Record one step, numbered `mark`, which also serves as the start time."""
    for rank in range(world) if ranks is None else ranks:
        header = Header(run_id, Level.STEP, rank, world, started=float(mark))
        writer = claim(path, header, force=force)
        put(writer, step(mark))
        writer.close(FINISHED)


def marks(path):
    return {number: rank.index["step"][0] for number, rank in open_trace(path).ranks.items()}


def names(directory):
    return sorted(os.listdir(directory))


def test_one_process_writes_a_file_and_several_a_directory(path):
    record(path / "one")
    record(path / "many", world=2)
    assert (path / "one").is_file()
    assert names(path / "many") == ["rank-00000.trace", "rank-00001.trace"]
    trace = open_trace(f"{path}/many/")
    assert (trace.path, list(trace.ranks), trace.world_size) == (f"{path}/many/", [0, 1], 2)
    assert list(open_trace(path / "many" / "rank-00001.trace").ranks) == [1]
    assert marks(f"{path}/one/") == {0: 0}


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize("run_id", ["job", "\x1b\udcff" + "x" * 5000], ids=["plain", "odd"])
def test_a_restart_adds_an_attempt(path, world, run_id):
    for mark in (1, 2, 3):
        check_free(path, run_id=run_id)
        record(path, run_id, world=world, mark=mark, force=mark == 3)
    for suffix, attempt in {"": 3, "@1": 1, "@2": 2, "@3/": 3}.items():
        trace = open_trace(f"{path}{suffix}")
        assert (trace.attempt, trace.attempts, trace.damage) == (attempt, 3, [])
        assert marks(f"{path}{suffix}") == dict.fromkeys(range(world), attempt)
    with pytest.raises(TraceError, match="no attempt 4; the trace has 1, 2, 3"):
        open_trace(f"{path}@4")


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0)])
def test_a_rank_that_joins_on_a_restart_joins_that_attempt(path, order):
    record(path, world=2, mark=1)
    record(path, world=3, ranks=order, mark=2)
    assert (marks(f"{path}@1"), marks(path)) == ({0: 1, 1: 1}, {0: 2, 1: 2, 2: 2})


def test_a_rank_missing_from_the_latest_attempt_is_not_taken_from_another(path):
    record(path, world=2, mark=1)
    record(path, world=2, ranks=[1], mark=2)
    assert marks(path) == {1: 2}


@pytest.mark.parametrize("run_id", ["job", "other"])
def test_attempts_left_by_a_deleted_trace_are_not_read(path, run_id):
    record(path, mark=1)
    record(path, mark=2)
    path.unlink()
    record(path, run_id, mark=3)
    assert (marks(path), marks(f"{path}@2")) == ({0: 3}, {0: 2})


def test_an_unreadable_later_attempt_is_reported(path):
    record(path)
    path.with_name(f"{path.name}@2").touch()
    assert open_trace(path).damage == [f"{path}@2: the file is empty."]


@pytest.mark.parametrize("old_world", [1, 3])
@pytest.mark.parametrize("new_world", [1, 2, 4])
def test_another_jobs_trace_is_replaced_only_by_force(path, old_world, new_world):
    for mark in (1, 2):
        record(path, "old", world=old_world, mark=mark)
    for run_id in (None, "new"):
        with pytest.raises(TraceExists, match=r"another job's trace; use --force"):
            check_free(path, run_id=run_id)
    for rank in range(new_world):
        with pytest.raises(TraceExists, match="--force"):
            record(path, "new", world=new_world, ranks=[rank])
    assert marks(path) == dict.fromkeys(range(old_world), 2)
    record(path, "new", world=new_world, mark=3, force=True)
    assert marks(path) == dict.fromkeys(range(new_world), 3)
    assert sum(file.is_file() for file in path.parent.rglob("*")) == new_world


def test_force_leaves_other_ranks_files_which_are_then_not_mixed_in(path):
    record(path, "old", world=3, mark=1)
    record(path, "new", world=2, ranks=[1], mark=2, force=True)
    assert (len(names(path)), marks(path)) == (3, {1: 2})
    assert ["another job" in line for line in open_trace(path).damage] == [True, True]


@pytest.mark.parametrize("before", ["nothing", "same job", "file", "directory"])
def test_ranks_may_claim_at_once(path, before):
    if before != "nothing":
        record(path, "job" if before == "same job" else "old", world=1 if before == "file" else 12)
    force = before in ("file", "directory")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: record(path, world=8, ranks=[n], mark=1, force=force), range(8)))
    assert (marks(path), open_trace(path).damage) == (dict.fromkeys(range(8), 1), [])


def test_a_bad_rank_file_costs_only_that_rank(path):
    record(path, world=3)
    (path / "rank-00001.trace").write_bytes((path / "rank-00002.trace").read_bytes())
    (path / "rank-00002.trace").write_text("junk")
    trace = open_trace(path)
    assert (list(trace.ranks), trace.world_size) == ([0], 3)
    assert trace.damage == [
        f"{path}/rank-00001.trace: holds rank 2 of 3, not rank 1 of 3.",
        f"{path}/rank-00002.trace: not a tracetui trace.",
    ]


@pytest.mark.parametrize("world", [1, 2])
def test_an_empty_directory_is_free(path, world):
    path.mkdir(parents=True)
    check_free(path)
    record(path, world=world)
    assert len(marks(path)) == world


@pytest.mark.parametrize("world", [1, 2])
def test_other_files_and_directories_are_in_the_way(tmp_path, world):
    (tmp_path / "notes.txt").write_text("mine")
    for taken in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(TraceExists, match="--force"):
            check_free(taken, run_id="job")
        with pytest.raises(TraceExists, match="--force"):
            record(taken, world=world)
    with pytest.raises(TraceError, match=r"cannot be written: .*not a directory"):
        check_free(tmp_path / "notes.txt" / "a.trace")
    assert (names(tmp_path), (tmp_path / "notes.txt").read_text()) == (["notes.txt"], "mine")


@pytest.mark.skipif(os.geteuid() == 0, reason="root writes anywhere")
def test_a_read_only_directory_is_refused(tmp_path):
    tmp_path.chmod(0o555)
    for attempt in (check_free, record):
        with pytest.raises(TraceError, match="cannot be written"):
            attempt(tmp_path / "a.trace")
    tmp_path.chmod(0o755)


@pytest.mark.parametrize("world", [1, 2])
def test_removing_takes_every_attempt_and_nothing_else(path, world):
    for _ in range(2):
        record(path, world=world)
    path.with_name(f"{path.name}@7").write_text("mine")
    for _ in range(2):
        remove_trace(path)
    assert names(path.parent) == [f"{path.name}@7"]


def test_removing_refuses_what_is_more_than_a_trace(path):
    record(path, world=2)
    os.mkfifo(path / "pipe")
    with pytest.raises(TraceError, match=r"more than a trace \(pipe\)"):
        remove_trace(path)
    with pytest.raises(TraceError, match="not a regular file"):
        remove_trace(path / "pipe")
    assert len(names(path)) == 3


def test_a_link_is_read_through_and_replaced_without_harm_to_its_target(path):
    record(path, "old", mark=1)
    link = path.with_name("link")
    link.symlink_to(path)
    assert rank_of(link).header.run_id == "old"
    record(link, "new", mark=2, force=True)
    assert (marks(path), marks(link)) == ({0: 1}, {0: 2})
