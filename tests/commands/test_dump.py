import json
import signal
import struct
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.commands.replayed import ONES, caught, key_of, write_replayed
from tracetui.job.paths import claim
from tracetui.store.writing.writer import StepEnd
from tracetui.trace.digest import digest_bytes
from tracetui.trace.metadata import (
    Caveat,
    CaveatKind,
    Ending,
    EndKind,
    Guarantee,
    Header,
    LastPosition,
)
from tracetui.trace.records import Kind, Launch, Level, Phase, Placement, Record, Role, Slot


def parse(text):
    return [json.loads(line, parse_constant=pytest.fail) for line in text.splitlines()]


def steps_of(outcome):
    return [line["step"] for line in parse(outcome.out) if line["type"] == "record"]


def bits(value):
    return struct.unpack("<Q", struct.pack("<d", value))[0]


def test_what_a_trace_says_about_its_run_is_printed_in_order(call):
    writer = claim(Path("a"), Header("job", Level.KERNEL, steps=(2, None)), force=False)
    writer.fingerprint({"threads": 4, "clip": float("inf")})
    writer.caveat(Caveat(CaveatKind.UNSEEN, "a compiled graph"))
    writer.close(Ending(EndKind.EXCEPTION, "ValueError"))
    outcome = call("dump", "a")
    header, fingerprint, caveat, ending = parse(outcome.out)
    assert (outcome.code, outcome.err) == (0, "")
    assert (header["type"], header["level"], header["steps"]) == ("header", "kernel", [2, None])
    assert fingerprint["settings"] == {"threads": 4, "clip": "inf"}
    assert caveat == {"type": "caveat", "rank": 0, "kind": "unseen", "text": "a compiled graph"}
    assert ending == {"type": "ending", "rank": 0, "kind": "exception", "detail": "ValueError"}


def test_a_terminated_run_shows_its_guarantee_shards_and_whereabouts(call):
    shard = Slot("weight", Role.TENSOR, "float32", (2,), placement=Placement((4,), (2,), "0-1"))
    record = Record(Kind.STATE, Phase.INIT, Level.STEP, "weight", outputs=(shard,))
    writer = claim(Path("a"), Header("job", Level.STEP, guarantee=Guarantee.RESHARD), force=False)
    writer.write(0, Level.STEP, (record,), np.ones(1, np.uint64), StepEnd.PARTIAL)
    writer.last_position(LastPosition(0, Phase.REDUCE, None, "all_reduce", "0-1", 3))
    writer.close(Ending(EndKind.SIGNAL, "SIGTERM"))
    header, _, state, place, ending = parse(call("dump", "a").out)
    assert header["guarantee"] == "reshard"
    assert state["outputs"][0]["placement"] == {"whole": [4], "offsets": [2], "group": "0-1"}
    assert [*place.values()] == ["whereabouts", 0, 0, "reduce", None, "all_reduce", "0-1", 3]
    assert (ending["kind"], ending["detail"]) == ("signal", "SIGTERM")


def test_a_record_shows_its_digests_and_the_values_that_are_known(call, write_trace):
    loss = digest_bytes(np.array([2.5], np.float32).view(np.uint8))
    slots = [
        (Slot("self", Role.TENSOR, "float32", (2, 3), "cpu"), 255, None),
        (Slot("out", Role.UNREAD, "float32", (), "cpu"), 0, None),
        (Slot("alpha", Role.VALUE, "float"), bits(-0.25), -0.25),
        (Slot("fill", Role.VALUE, "float"), bits(float("nan")), "nan"),
        (Slot("dim", Role.VALUE, "int"), 2**64 - 1, -1),
        (Slot("keepdim", Role.VALUE, "bool"), 1, True),
        (Slot("mode", Role.VALUE, "text", text="floor"), 7, "floor"),
        (Slot("generator", Role.VALUE, "hash"), 9, None),
        (Slot("output", Role.TENSOR, "float32", (), "cpu"), loss, 2.5),
    ]
    kinds, digests, values = zip(*slots, strict=True)
    place = {"name": "aten.sum", "model": "Net", "module": "head", "source": "train.py:9"}
    op = Record(Kind.OP, Phase.FORWARD, Level.STEP, **place, inputs=kinds[:-1], outputs=kinds[-1:])
    record = parse(call("dump", write_trace("a", 1, (op,), digests)).out)[2]
    assert record.items() >= {**place, "step": 0, "phase": "forward", "kind": "op"}.items()
    assert tuple(slot.get("value") for slot in record["inputs"] + record["outputs"]) == values
    assert record["inputs"][0] == {
        "name": "self",
        "role": "tensor",
        "dtype": "float32",
        "shape": [2, 3],
        "device": "cpu",
        "digest": "0x00000000000000ff",
    }
    assert record["inputs"][1]["digest"] is None


def test_a_record_shows_its_kernels_statistics_and_what_is_kept(call):
    slot = Slot("x", Role.TENSOR, "float32", ONES.shape, "cuda:0")
    kernels = (Launch("gemm", (2, 1, 1), (128, 1, 1), 7),)
    op = Record(Kind.OP, Phase.FORWARD, Level.KERNEL, "mm", outputs=(slot, slot), kernels=kernels)
    digests = np.array([key_of(ONES).digest, 5], np.uint64)
    stats = np.array([[np.inf, 1, 0, 2], [np.nan] * 4])
    writer = claim(Path("a"), Header("job", Level.KERNEL), force=False)
    writer.keep(key_of(ONES), ONES.tobytes())
    writer.write(0, Level.KERNEL, (op,), digests, StepEnd.COMPLETE, stats)
    writer.close(Ending(EndKind.FINISHED))
    record = parse(call("dump", "a").out)[2]
    first, second = record["outputs"]
    assert record["kernels"] == [
        {"name": "gemm", "grid": [2, 1, 1], "block": [128, 1, 1], "stream": 7}
    ]
    assert first["stats"] == {"norm": "inf", "largest": 1, "nans": 0, "infs": 2}
    assert (first["kept"], second["kept"], "stats" in second) == (True, False, False)


def test_what_replay_found_is_one_line(call):
    op = replace(caught("aten.mul.Scalar", [float("nan")]), results=(key_of(ONES),) * 2)
    line = parse(call("dump", write_replayed([op])).out)[-2]
    assert (line["type"], line["calls"], line["skipped"]) == ("replays", 40, [])
    (unstable,) = line["unstable"]
    assert unstable.items() >= {"op": "aten.mul", "phase": "forward", "mismatches": 3}.items()
    assert unstable["results"][0]["digest"] == f"0x{key_of(ONES).digest:016x}"
    assert unstable["call"]["args"] == ["nan"]


def test_steps_narrow_the_records(call, write_trace):
    assert steps_of(call("dump", write_trace("a", 9), "--steps", "2:4")) == [2, 3]
    assert "none of the steps" in call("dump", "a", "--steps", "20:").err


def test_a_cut_trace_is_printed_as_far_as_it_is_sound(call, write_trace):
    trace = write_trace("a")
    trace.write_bytes(trace.read_bytes()[:-40])
    outcome = call("dump", trace)
    assert (outcome.code, steps_of(outcome)) == (3, [0, 1, 2])
    assert "cut off" in outcome.err


def test_a_damaged_step_is_stated(call, pair):
    trace = Path(pair("bit-flip")[0])
    data = bytearray(trace.read_bytes())
    data[len(data) * 3 // 4] ^= 1
    trace.write_bytes(data)
    outcome = call("dump", trace)
    assert (outcome.code, parse(outcome.out)[-1]["type"]) == (3, "ending")
    assert "damaged" in outcome.err


def test_every_rank_is_printed_and_a_missing_one_is_stated(call, write_trace):
    for rank in (0, 2):
        write_trace("a", 1, rank=rank, world_size=3)
    outcome = call("dump", "a")
    assert [line["rank"] for line in parse(outcome.out) if line["type"] == "record"] == [0, 2]
    assert (outcome.code, outcome.err) == (3, "tracetui: a holds 2 of 3 ranks.\n")


@pytest.mark.parametrize(("stop", "code"), [("close", 141), ("interrupt", 130)])
def test_a_dump_that_is_stopped_ends_quietly(program, write_trace, monkeypatch, stop, code):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    with subprocess.Popen(
        [*program, "dump", write_trace("a", 5000)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert json.loads(process.stdout.readline())["type"] == "header"
        if stop == "close":
            process.stdout.close()
        else:
            process.send_signal(signal.SIGINT)
        assert (process.wait(120), process.stderr.read()) == (code, b"")
