import threading
from dataclasses import replace

import numpy as np
import pytest

from tests.store.building import FINISHED, HEADER, facts, op, put, rank_of, step, write
from tests.store.crafting import rewrite
from tests.store.test_writer import wait_for
from tracetui.store.writing.writer import StepEnd, TraceWriter
from tracetui.trace import limits
from tracetui.trace.errors import DamagedStep, TraceWriteError
from tracetui.trace.metadata import Ending, EndKind
from tracetui.trace.records import Launch, Level

GEMM = Launch("gemm", (4, 2, 1), (128, 1, 1), 7)


def stats_of(slots):
    return np.arange(slots * 4.0).reshape(slots, 4)


def test_the_header_says_what_else_was_recorded(tmp_path):
    header = replace(HEADER, stats=True, keep=("blocks.*",), replay=True)
    assert rank_of(write(tmp_path / "a", [], header)).header == header


@pytest.mark.parametrize("most", [3, 100])
def test_kernels_round_trip(tmp_path, monkeypatch, most):
    monkeypatch.setattr(limits, "PART_KERNELS", most)
    several = op(kernels=(GEMM, Launch("memset"), GEMM._replace(stream=0)))
    whole = step(0, [several, op(), op(kernels=(GEMM._replace(stream=1 << 40),))])
    assert facts(rank_of(write(tmp_path / "a", [whole])).read(0)) == facts(whole)


@pytest.mark.parametrize(
    ("other", "same"),
    [
        ((GEMM._replace(stream=9),), True),
        ((GEMM._replace(name="gemv"),), False),
        ((GEMM._replace(grid=(8, 1, 1)),), False),
        ((GEMM._replace(block=(64, 1, 1)),), False),
        ((GEMM._replace(grid=(), block=GEMM.grid + GEMM.block),), False),
        ((), False),
    ],
)
def test_only_the_hash_of_everything_covers_kernels(tmp_path, other, same):
    a, b = (
        rank_of(write(tmp_path / name, [step(0, [op(kernels=kernels), op()])])).index[0]
        for name, kernels in (("a", (GEMM,)), ("b", other))
    )
    assert a["rollups"].tolist() == b["rollups"].tolist()
    assert (a["everything"] == b["everything"]) == same


def test_statistics_round_trip_and_parts_without_them_are_nan(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "PART_ITEMS", 4)
    writer = TraceWriter(tmp_path / "a", HEADER)
    put(writer, step(0))
    two = step(1, [op(), op("aten.add")])
    writer.write(1, Level.KERNEL, (op(),), step(1).digests, StepEnd.MORE)
    writer.write(1, Level.KERNEL, two.records, two.digests, StepEnd.COMPLETE, stats_of(4))
    writer.close(FINISHED)
    rank = rank_of(writer.file)
    assert rank.read(0).stats is None
    np.testing.assert_array_equal(rank.read(1).stats, [*[[np.nan] * 4] * 2, *stats_of(4)])


def test_deferred_results_are_fetched_off_the_callers_thread(tmp_path):
    writer, threads = TraceWriter(tmp_path / "a", HEADER), []

    def digests():
        threads.append(threading.current_thread())
        return step(0).digests

    writer.write(0, Level.KERNEL, (op(),), digests, StepEnd.COMPLETE, lambda: stats_of(2))
    writer.close(FINISHED)
    read = rank_of(writer.file).read(0)
    assert (facts(read), read.stats.tolist()) == (facts(step(0)), stats_of(2).tolist())
    assert [thread.name for thread in threads] == ["tracetui-writer"]


def test_a_hung_device_does_not_hold_back_earlier_steps(tmp_path):
    writer, resumed = TraceWriter(tmp_path / "a", HEADER), threading.Event()

    def digests():
        resumed.wait()
        return step(1).digests

    put(writer, step(0))
    writer.write(1, Level.KERNEL, (op(),), digests, StepEnd.COMPLETE)
    try:
        wait_for(lambda: len(rank_of(writer.file).index) == 1)
    finally:
        resumed.set()
        writer.close(FINISHED)
    assert facts(rank_of(writer.file).read(1)) == facts(step(1))


@pytest.mark.parametrize("kind", [EndKind.FINISHED, EndKind.EXCEPTION])
def test_a_trace_whose_digests_never_arrive_says_how_it_ended(tmp_path, kind):
    writer, given = TraceWriter(tmp_path / "a", HEADER), threading.Event()
    writer.write(0, Level.KERNEL, (op(),), lambda: given.wait() and lost_device(), StepEnd.COMPLETE)
    put(writer, step(1))
    given.set()
    with pytest.raises(TraceWriteError, match="step 0 did not arrive"):
        writer.close(Ending(kind))
    rank = rank_of(writer.file)
    assert len(rank.index) == 0
    assert rank.ending.kind is (EndKind.RECORDER_FAILED if kind is EndKind.FINISHED else kind)


def lost_device():
    raise OSError("the device is gone")


@pytest.mark.parametrize(
    ("digests", "stats", "cause"),
    [
        (lost_device, None, "step 1 did not arrive: the device is gone"),
        (step(1).digests, lost_device, "the device is gone"),
        (step(1).digests, stats_of(3), "2 slots but statistics"),
    ],
)
def test_bad_results_end_the_trace_and_earlier_steps_stay(tmp_path, digests, stats, cause):
    writer = TraceWriter(tmp_path / "a", HEADER)
    put(writer, step(0))
    writer.write(1, Level.KERNEL, (op(),), digests, StepEnd.COMPLETE, stats)
    with pytest.raises(TraceWriteError, match=cause):
        writer.close(FINISHED)
    assert rank_of(writer.file).index["step"].tolist() == [0]


@pytest.mark.parametrize(
    ("kind", "edit"),
    [
        (b"LAYO", lambda layout: layout["records"].update(kernels=b"\xff" * 4)),
        (b"LAYO", lambda layout: layout["kernels"].update(grid=b"\xff" * 4)),
        (b"LAYO", lambda layout: layout.update(kernels=3)),
        (b"STEP", lambda batch: batch.update(stats=batch["stats"][:-32])),
        (b"STEP", lambda batch: batch.update(measured=b"")),
    ],
)
def test_malformed_kernels_and_statistics_are_damage(tmp_path, kind, edit):
    writer = TraceWriter(tmp_path / "a", HEADER)
    records = (op(kernels=(GEMM,)),)
    writer.write(0, Level.KERNEL, records, step(0).digests, StepEnd.COMPLETE, stats_of(2))
    writer.close(FINISHED)
    rewrite(writer.file, lambda found, payload: edit(payload) if found == kind else None)
    with pytest.raises(DamagedStep):
        rank_of(writer.file).read(0)
