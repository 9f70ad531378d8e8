import os
import threading
from dataclasses import replace

import pytest

from tests.store.building import FINISHED, HEADER, put, rank_of, step, write
from tests.store.crafting import chunks_of, rewrite
from tests.store.test_writer import wait_for
from tracetui.store.encoding.chunks import ChunkSink
from tracetui.store.writing.writer import TraceWriter
from tracetui.trace import limits
from tracetui.trace.errors import TraceWriteError
from tracetui.trace.metadata import Replays, TensorKey, UnstableOp
from tracetui.trace.records import Phase

KEY, DATA = TensorKey((1 << 64) - 1, "float32", (2, 3)), bytes(range(24))
CALL = {"op": "aten.sum.default", "args": [[{"tensor": {"shape": [2]}}], float("inf"), None]}
RACE = UnstableOp("aten.sum", Phase.FORWARD, "Net", "", None, 9, 2, 0, "0", (KEY, KEY), CALL)
REPLAYS = Replays(40, (RACE, replace(RACE, results=None, call=None)), ("c10d.allreduce_",))


def keeping(file, tensors, *replays):
    writer = TraceWriter(file, HEADER)
    put(writer, step(0))
    for key, data in tensors.items():
        assert writer.keep(key, data)
    for each in replays:
        writer.replays(each)
    writer.close(FINISHED)
    return file


def offsets(file, kind):
    return [offset for offset, found, _ in chunks_of(file.read_bytes()) if found == kind]


def flip(file, offset):
    data = bytearray(file.read_bytes())
    data[offset] ^= 1
    file.write_bytes(data)


def test_a_plain_trace_keeps_nothing(tmp_path):
    rank = rank_of(write(tmp_path / "a", [step(0)]))
    assert (rank.keeps_tensors, rank.tensor(KEY), rank.replays) == (False, None, None)


def test_tensors_round_trip(tmp_path):
    large = limits.FRAME_BYTES + 3
    tensors = {
        KEY: DATA,
        TensorKey(0, "int64", (0, 4)): b"",
        TensorKey(1, "float8_e4m3fn", ()): b"x",
        TensorKey(1, "float4_e2m1fn_x2", (2,)): b"xy",
        TensorKey(2, "uint8", (large,)): (os.urandom(1001) * (large // 1000))[:large],
        **{TensorKey(digest, "bool", ()): b"\1" for digest in range(1500)},
    }
    rank = rank_of(keeping(tmp_path / "a", tensors))
    assert rank.keeps_tensors
    assert all(rank.keeps(key) and rank.tensor(key) == data for key, data in tensors.items())
    assert (rank.tensor(KEY._replace(shape=(3, 2))), rank.damage) == (None, [])


def test_a_tensor_is_stored_once_and_within_the_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "KEPT_TENSORS", 2)
    monkeypatch.setattr(limits, "TENSOR_BYTES", 24)
    writer = TraceWriter(tmp_path / "a", HEADER)
    assert not writer.keep(TensorKey(0, "uint8", (25,)), bytes(25))
    with pytest.raises(TraceWriteError, match=r"3 bytes are not a float32\[2, 3\] tensor"):
        writer.keep(KEY, b"abc")
    kept = [writer.keep(KEY._replace(digest=digest), DATA) for digest in (1, 1, 2, 3, 1)]
    writer.close(FINISHED)
    assert kept == [True, True, True, False, True]
    assert len(offsets(writer.file, b"PIEC")) == 2


def test_a_stalled_disk_holds_a_large_tensor_back(tmp_path, monkeypatch):
    writer = TraceWriter(tmp_path / "a", HEADER)
    resumed, append = threading.Event(), ChunkSink.append
    monkeypatch.setattr(ChunkSink, "append", lambda *each: resumed.wait() and append(*each))
    key = TensorKey(0, "uint8", (64 << 20,))
    caller = threading.Thread(target=writer.keep, args=(key, bytes(64 << 20)), daemon=True)
    caller.start()
    caller.join(0.5)
    assert caller.is_alive()
    resumed.set()
    caller.join()
    writer.close(FINISHED)
    assert rank_of(writer.file).keeps(key)


def test_tensors_and_replays_are_found_without_a_footer(tmp_path):
    writer = TraceWriter(tmp_path / "a", HEADER)
    writer.replays(Replays(1, (), ()))
    writer.replays(REPLAYS)
    writer.keep(KEY, DATA)
    wait_for(lambda: rank_of(writer.file).keeps_tensors)
    rank = rank_of(writer.file)
    writer.close(FINISHED)
    assert (rank.ending, rank.tensor(KEY), rank.replays, rank.damage) == (None, DATA, REPLAYS, [])


@pytest.mark.parametrize("kind", [b"PIEC", b"KEPT"])
@pytest.mark.parametrize("place", [5, 40])
def test_a_damaged_tensor_is_noted_and_the_steps_stand(tmp_path, kind, place):
    file = keeping(tmp_path / "a", {KEY: DATA})
    flip(file, offsets(file, kind)[0] + place)
    rank = rank_of(file)
    assert rank.tensor(KEY) is rank.tensor(KEY) is None
    assert len(rank.damage) == 1
    assert rank.read(0).number == 0


def test_a_tensor_of_the_wrong_length_is_damage(tmp_path):
    file = keeping(tmp_path / "a", {KEY: DATA})
    rewrite(file, lambda kind, piece: piece.update(bytes=DATA[4:]) if kind == b"PIEC" else None)
    rank = rank_of(file)
    rank.verify()
    assert rank.damage == [
        "The kept tensor float32[2, 3] with digest ffffffffffffffff is damaged and cannot be read."
    ]
    assert rank.tensor(KEY) is None


def test_the_latest_replays_stand_and_stay_out_of_the_index(tmp_path):
    file = keeping(tmp_path / "a", {}, *(Replays(calls, (), ()) for calls in range(50)), REPLAYS)
    assert rank_of(file).replays == REPLAYS
    pages = [page for _, kind, page in chunks_of(file.read_bytes()) if kind == b"PAGE"]
    assert [page["notes"] for page in pages] == [b""]


def test_earlier_replays_stand_in_for_damaged_ones(tmp_path):
    file = keeping(tmp_path / "a", {}, REPLAYS, replace(REPLAYS, calls=80))
    flip(file, offsets(file, b"RPLY")[1] + 40)
    rank = rank_of(file)
    assert rank.replays == REPLAYS
    assert "--replay" in rank.damage[0]


def test_the_text_of_replays_is_cleaned(tmp_path):
    dirty = replace(RACE, op="\x1b", module="\x1b", call={"\x1b": [{"device": "\x1b"}]})
    replays = rank_of(keeping(tmp_path / "a", {}, Replays(1, (dirty,), ("\x1b",)))).replays
    clean = replace(RACE, op=r"\x1b", module=r"\x1b", call={r"\x1b": [{"device": r"\x1b"}]})
    assert replays == Replays(1, (clean,), (r"\x1b",))


@pytest.mark.parametrize("argument", [object(), "x" * 5000, ["x" * 4000] * 2200])
def test_a_call_that_cannot_be_stored_leaves_the_finding(tmp_path, argument):
    replays = Replays(1, (replace(RACE, call={"args": [argument]}),), ())
    (read,) = rank_of(keeping(tmp_path / "a", {}, replays)).replays.unstable
    assert read == replace(RACE, call=None)


@pytest.mark.parametrize(
    "change",
    [
        {"calls": -1},
        {"op": None},
        {"results": [1, 2]},
        {"results": []},
        {"call": b"[]"},
        {"call": b"\xff"},
        {"call": b'{"a":' * 20 + b"1" + b"}" * 20},
        {"call": b"[" * 100_000},
    ],
    ids=range(8),
)
def test_malformed_replays_are_damage(tmp_path, change):
    file = keeping(tmp_path / "a", {}, REPLAYS)
    rewrite(file, lambda kind, its: its["unstable"][0].update(change) if kind == b"RPLY" else None)
    rank = rank_of(file)
    assert (rank.replays, rank.index["step"].tolist()) == (None, [0])
    assert rank.damage[0].endswith("what --replay found is lost.")
