"""Reading a trace while it grows, from several threads, and with progress."""

import os
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tests.store.building import FINISHED, HEADER, facts, op, put, rank_of, step, write
from tests.store.crafting import chunks_of
from tracetui.job.files import rank_path
from tracetui.job.paths import claim
from tracetui.job.traces import open_trace, refresh
from tracetui.store.encoding.chunks import ChunkSource
from tracetui.store.writing import encoder
from tracetui.store.writing.writer import TraceWriter
from tracetui.trace import limits
from tracetui.trace.errors import HeaderMissing, TraceError

STEPS = [step(number, [op("a"), op(f"b{number % 3}")]) for number in range(40)]


@pytest.fixture
def data(tmp_path, monkeypatch):
    """A run with a chunk a part, two parts a step, and both full and interim pages."""
    monkeypatch.setattr(encoder, "_BATCH_PARTS", 1)
    monkeypatch.setattr(limits, "ROWS", 16)
    monkeypatch.setattr(encoder, "_UNINDEXED_CHUNKS", 3)
    writer = TraceWriter(tmp_path / "whole", HEADER)
    for each in STEPS:
        if each.number % 7 == 0:
            writer.fingerprint({f"key {each.number}": 1})
        put(writer, each, cuts=(1,))
    writer.close(FINISHED)
    return writer.file.read_bytes()


@pytest.fixture
def frames_read(monkeypatch):
    chunks, frame = [], ChunkSource.frame
    monkeypatch.setattr(ChunkSource, "frame", lambda *pair: chunks.append(pair[1]) or frame(*pair))
    return chunks


def seen(rank):
    return rank.index.tobytes(), rank.ending, rank.fingerprint, rank.damage


def append(file, data):
    with file.open("ab") as stream:
        stream.write(data)


def test_a_file_that_grows_by_any_pieces_is_never_damaged(tmp_path, data):
    file, generator = tmp_path / "a", random.Random(0)
    file.write_bytes(data[:400])
    trace, history = open_trace(file, live=True), []
    while (size := file.stat().st_size) < len(data):
        assert (refresh(trace), trace.ranks[0].ending) == (None, None)
        history.append((trace.ranks[0], seen(trace.ranks[0])))
        append(
            file, data[size : size + (generator.randint(1, 200) if len(data) - size > 350 else 1)]
        )
        trace = refresh(trace)
        assert trace.ranks[0].damage == []
        assert seen(trace.ranks[0]) == seen(open_trace(file, live=True).ranks[0])
    assert seen(trace.ranks[0]) == seen(rank_of(tmp_path / "whole"))
    assert [facts(trace.ranks[0].read(each.number)) for each in STEPS] == [*map(facts, STEPS)]
    assert all(seen(rank) == then for rank, then in history)


def test_only_new_bytes_are_read_and_a_torn_end_heals(tmp_path, data, frames_read):
    edges = [offset for offset, _, _ in chunks_of(data)]
    (tmp_path / "a").write_bytes(data[: edges[50] + 30])
    trace = open_trace(tmp_path / "a")
    assert "cut off" in trace.ranks[0].damage[0]
    append(tmp_path / "a", data[edges[50] + 30 : edges[60]])
    frames_read.clear()
    assert refresh(trace).ranks[0].damage == []
    assert {chunk.offset for chunk in frames_read} == {edges[0], *edges[50:60]}


def test_damage_among_new_bytes_is_still_damage(tmp_path, data):
    edges = [offset for offset, _, _ in chunks_of(data)]
    (tmp_path / "a").write_bytes(data[: edges[50]])
    trace = open_trace(tmp_path / "a", live=True)
    append(tmp_path / "a", bytes(edges[51] - edges[50]) + data[edges[51] : edges[60]])
    assert "are damaged" in refresh(trace).ranks[0].damage[0]


def test_a_killed_run_opens_from_its_last_page_as_a_walk_would_find_it(tmp_path, data, frames_read):
    chunks = list(chunks_of(data))
    for at, (offset, _, _) in list(enumerate(chunks))[1:-1]:
        (tmp_path / "a").write_bytes(data[:offset])
        frames_read.clear()
        rank = rank_of(tmp_path / "a")
        assert sum(chunk.kind == b"STEP" for chunk in frames_read) <= 6
        ended = sum(each["parts"]["last"][0] for _, kind, each in chunks[:at] if kind == b"STEP")
        assert rank.index["step"][rank.index["complete"]].tolist() == list(range(ended))
        assert len(rank.fingerprint) == sum(kind == b"FING" for _, kind, _ in chunks[:at])


def test_a_closed_run_opens_from_its_full_pages_alone(tmp_path, data, frames_read):
    rank_of(tmp_path / "whole")
    assert sum(chunk.kind == b"PAGE" for chunk in frames_read) == 3


def test_ranks_come_in_as_they_start(tmp_path):
    def add(rank):
        write(rank_path(tmp_path, rank), STEPS[:2], replace(HEADER, rank=rank, world_size=2))

    with pytest.raises(HeaderMissing):
        open_trace(tmp_path, live=True)
    add(0)
    first = open_trace(tmp_path, live=True)
    rank_path(tmp_path, 1).touch()
    assert refresh(first) is None
    rank_path(tmp_path, 1).unlink()
    add(1)
    both = refresh(first)
    assert (list(first.ranks), list(both.ranks), both.damage) == ([0], [0, 1], [])
    assert both.ranks[0] is first.ranks[0]


def test_a_restart_a_replacement_and_a_removal_are_followed(tmp_path):
    trace = open_trace(write(tmp_path / "a", STEPS[:1]))
    claim(tmp_path / "a", HEADER, force=False).close(FINISHED)
    trace = refresh(trace)
    assert trace.attempt == 2
    claim(tmp_path / "a", replace(HEADER, run_id="other"), force=True).close(FINISHED)
    trace = refresh(trace)
    assert trace.ranks[0].header.run_id == "other"
    os.unlink(tmp_path / "a")
    with pytest.raises(TraceError, match="no such file"):
        refresh(trace)


def test_threads_read_one_trace_at_once(tmp_path, data):
    rank, numbers = rank_of(tmp_path / "whole"), list(range(len(STEPS))) * 20
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(rank.read, numbers))
    assert [*map(facts, found)] == [facts(STEPS[number]) for number in numbers]


@pytest.mark.parametrize("work", ["ranks", "rebuilding", "verifying"])
def test_long_work_reports_its_progress_and_can_be_cancelled(tmp_path, data, work):
    (tmp_path / "ranks").mkdir()
    for rank in range(4):
        write(rank_path(tmp_path / "ranks", rank), STEPS, replace(HEADER, rank=rank, world_size=4))
    (tmp_path / "cut").write_bytes(data[: data.index(b"CHNKPAGE")])
    run = {
        "ranks": lambda progress: open_trace(tmp_path / "ranks", progress),
        "rebuilding": lambda progress: open_trace(tmp_path / "cut", progress),
        "verifying": rank_of(tmp_path / "whole").verify,
    }[work]
    shares = []
    run(lambda done, total: shares.append(done / total))
    assert shares == sorted(shares) and len(set(shares)) > 3 and shares[-1] <= 1
    with pytest.raises(ZeroDivisionError):
        run(lambda done, total: 1 / 0)
