import gc
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
from dataclasses import replace
from pathlib import Path

import pytest

from tests.store.building import FINISHED, HEADER, TENSOR, facts, op, put, rank_of, step
from tracetui.store.encoding.chunks import ChunkSink
from tracetui.store.writing import encoder
from tracetui.store.writing.writer import StepEnd, TraceWriter
from tracetui.trace import limits
from tracetui.trace.errors import TraceExists, TraceWriteError
from tracetui.trace.metadata import Ending, EndKind, Header
from tracetui.trace.records import Level

PRELUDE = """
import itertools, os, resource, sys, time
from tests.store.building import *
from tracetui.trace.errors import TraceWriteError
file = Path(sys.argv[1])
"""


def start(script, file):
    command = [sys.executable, "-c", PRELUDE + script, str(file)]
    root = Path(__file__).parents[2]
    return subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, text=True)


def output_of(script, file):
    with start(script, file) as process:
        try:
            output, _ = process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode == 0
    return output


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_an_existing_file_is_left_alone(tmp_path):
    (tmp_path / "a").write_text("mine")
    with pytest.raises(TraceExists):
        TraceWriter(tmp_path / "a", HEADER)
    assert (tmp_path / "a").read_text() == "mine"


def test_a_header_that_could_not_be_read_back_is_refused(tmp_path):
    with pytest.raises(TraceWriteError, match="rank 2 of 2"):
        TraceWriter(tmp_path / "a", Header("job", Level.STEP, rank=2, world_size=2))
    assert not (tmp_path / "a").exists()


def test_only_the_first_close_counts(tmp_path):
    writer = TraceWriter(tmp_path / "a", HEADER)
    writer.close(FINISHED)
    writer.close(Ending(EndKind.EXCEPTION))
    assert rank_of(writer.file).ending == FINISHED
    with pytest.raises(TraceWriteError, match="closed"):
        put(writer, step(0))


def test_steps_reach_the_file_while_the_run_is_idle(tmp_path):
    writer = TraceWriter(tmp_path / "a", HEADER)
    put(writer, step(0))
    writer.write(1, Level.KERNEL, (op(),), step(1).digests, StepEnd.MORE)
    wait_for(lambda: len(rank_of(writer.file).index) == 2)
    rank = rank_of(writer.file)
    writer.close(FINISHED)
    assert (rank.ending, rank.damage) == (None, [])
    assert facts(rank.read(1)) == facts(step(1, complete=False))


def test_a_killed_run_keeps_the_steps_finished_a_second_before(tmp_path):
    script = """
writer = TraceWriter(file, HEADER)
for number in itertools.count():
    put(writer, step(number))
    if number == 50:
        print(flush=True)
    time.sleep(0.002)
"""
    with start(script, tmp_path / "a") as process:
        process.stdout.readline()
        time.sleep(1)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    rank = rank_of(tmp_path / "a")
    assert rank.ending is None
    assert len(rank.index) > 50
    assert all(facts(rank.read(n)) == facts(step(n)) for n in range(len(rank.index)))


def test_a_full_disk_is_raised_and_what_came_before_is_sound(tmp_path):
    script = """
resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
writer = TraceWriter(file, HEADER)
try:
    for number in itertools.count():
        put(writer, step(number))
except TraceWriteError as error:
    print(error)
try:
    writer.close(FINISHED)
except TraceWriteError as error:
    print(error)
writer.close(FINISHED)
"""
    file = tmp_path / "a"
    assert output_of(script, file) == f"{file}: cannot be written: file too large\n" * 2
    rank = rank_of(file)
    assert rank.ending is None
    assert facts(rank.read(len(rank.index) - 1)) == facts(step(len(rank.index) - 1))


def test_a_disk_too_full_for_the_header_leaves_no_file(tmp_path):
    script = """
resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))
try:
    TraceWriter(file, HEADER)
except TraceWriteError as error:
    print(error)
"""
    assert "file too large" in output_of(script, tmp_path / "a")
    assert not (tmp_path / "a").exists()


def test_a_deleted_file_is_reported_at_close(tmp_path):
    writer = TraceWriter(tmp_path / "a", HEADER)
    writer.file.unlink()
    with pytest.raises(TraceWriteError, match="deleted"):
        writer.close(FINISHED)


def test_a_forked_child_never_touches_the_file(tmp_path):
    script = """
writer = TraceWriter(file, HEADER)
for number in range(2):
    put(writer, step(number))
    if not os.fork():
        if number:
            writer.abandon()
        put(writer, step(99))
        writer.close(FINISHED)
        sys.exit()
    assert os.wait()[1] == 0
writer.close(FINISHED)
"""
    output_of(script, tmp_path / "a")
    rank = rank_of(tmp_path / "a")
    rank.verify()
    assert (rank.index["step"].tolist(), rank.damage) == ([0, 1], [])


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (replace(step(1), digests=step(1).digests[:1]), "2 slots but 1 digests"),
        (step(1, [op(inputs=(TENSOR._replace(writer=1),))]), "link"),
    ],
)
def test_a_malformed_step_is_refused_and_earlier_ones_are_kept(tmp_path, bad, cause):
    writer = TraceWriter(tmp_path / "a", HEADER)
    put(writer, step(0))
    put(writer, bad)
    with pytest.raises(TraceWriteError, match=cause):
        writer.close(FINISHED)
    assert rank_of(writer.file).index["step"].tolist() == [0]


@pytest.mark.parametrize("then_fails", [False, True])
def test_a_stalled_disk_holds_the_caller_back(tmp_path, monkeypatch, then_fails):
    writer = TraceWriter(tmp_path / "a", HEADER)
    resumed, append = threading.Event(), ChunkSink.append
    queued, errors = [], []

    def stalled(*arguments):
        resumed.wait()
        if then_fails:
            raise OSError("stale file handle")
        return append(*arguments)

    def train():
        layout = (op(inputs=(TENSOR,) * 10_000),)
        try:
            for number in range(60):
                put(writer, step(number, layout))
                queued.append(number)
            writer.close(FINISHED)
        except TraceWriteError as error:
            errors.append(error)

    monkeypatch.setattr(ChunkSink, "append", stalled)
    training = threading.Thread(target=train, daemon=True)
    training.start()
    wait_for(lambda: len(queued) >= 20)
    training.join(0.2)
    assert len(queued) == 20
    resumed.set()
    training.join(30)
    assert not training.is_alive()
    assert (len(errors), len(rank_of(writer.file).index)) == ((1, 0) if then_fails else (0, 60))


@pytest.mark.slow
def test_memory_is_flat_when_every_step_has_a_new_structure(tmp_path, monkeypatch):
    # Smaller bounds are reached in a few hundred steps instead of many thousands.
    monkeypatch.setattr(limits, "ROWS", 16)
    monkeypatch.setattr(encoder, "_BATCH_PARTS", 10)
    monkeypatch.setattr(encoder, "_KNOWN_LAYOUTS", 16)
    writer = TraceWriter(tmp_path / "a", HEADER)

    def held_after(numbers):
        for number in numbers:
            put(writer, step(number, [op(f"op{number}")]))
        wait_for(lambda: len(rank_of(writer.file).index) == numbers.stop)
        gc.collect()
        ours = tracemalloc.Filter(True, "*/store/*")
        return sum(each.size for each in tracemalloc.take_snapshot().filter_traces([ours]).traces)

    tracemalloc.start()
    try:
        early, late = held_after(range(100)), held_after(range(100, 900))
    finally:
        tracemalloc.stop()
        writer.close(FINISHED)
    assert late - early < 16_000  # an index row a step would be 46,400
