import io
import os
import tempfile
from pathlib import Path

import msgpack
import numpy as np
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.store.building import FINISHED, HEADER, TENSOR, facts, op, put, rank_of, step, write
from tests.store.crafting import chunks_of
from tracetui.store.encoding.notes import decode_caveat
from tracetui.store.writing.writer import StepEnd, TraceWriter
from tracetui.trace import limits
from tracetui.trace.metadata import Caveat, CaveatCode, CaveatKind, Ending, EndKind, Header
from tracetui.trace.records import Kind, Launch, Level, Phase, Placement, Record, Role, Slot
from tracetui.trace.text import clean

names = st.text("ab.[]/é字 ", max_size=4)
shapes = st.lists(st.integers(0, 1 << 40), max_size=3).map(tuple)
groups = st.sampled_from(["0", "0-7"])
placed = st.builds(Placement, shapes, shapes, groups, st.just(()), st.none())
placed |= st.builds(Placement, shapes, shapes, groups, shapes, st.integers(0, 1 << 40))
placements = st.none() | placed
slots = st.lists(
    st.builds(
        Slot,
        names,
        st.sampled_from(Role),
        names,
        shapes,
        names,
        shapes,
        names,
        *[st.just(0)] * 2,
        placements,
    ),
    max_size=3,
).map(tuple)
kernels = st.builds(Launch, names, shapes, shapes, st.none() | st.integers(-1, 1 << 62))
records = st.builds(
    Record,
    *map(st.sampled_from, (Kind, Phase, Level)),
    names,
    *[st.none() | names] * 4,
    *[st.booleans()] * 2,
    slots,
    slots,
    st.lists(kernels, max_size=2).map(tuple),
)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.lists(records, max_size=4), st.booleans()), max_size=3))
def test_any_steps_come_back_as_written(contents):
    steps = [step(number, each, complete=done) for number, (each, done) in enumerate(contents)]
    with tempfile.TemporaryDirectory() as directory:
        rank = rank_of(write(Path(directory, "a"), steps))
        assert [facts(rank.read(number)) for number in rank.index["step"]] == list(
            map(facts, steps)
        )
        assert rank.index["complete"].tolist() == [each.complete for each in steps]
        rank.verify()
        assert rank.damage == []


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"text": "modules inside compiled code in GPT"}, CaveatCode.COMPILED),
        ({"text": "kernels were not named: a step ended inside compiled code, or elsewhere"}, None),
        ({"text": "of a later release", "code": "unheard-of"}, None),
    ],
)
def test_a_caveat_of_another_release_has_a_code_only_if_one_fits(fields, code):
    assert decode_caveat({"kind": "unseen", **fields}).code is code


def test_the_notes_come_back_as_written(tmp_path):
    header = Header("job", Level.LAYER, 3, 8, 100, (5, None), ("blocks.*",), "node", 1.7e9, "0.1")
    coded = (Caveat(CaveatKind.UNSEEN, "a graph", code) for code in CaveatCode)
    caveats = *coded, Caveat(CaveatKind.PERTURBED, "an op")
    many = {f"package.{number}": number for number in range(3000)}
    writer = TraceWriter(tmp_path / "a", header)
    writer.fingerprint({"threads": 1, "lr": 0.5, "tf32": True, "seed": None, **many})
    writer.fingerprint({"threads": 2, "huge": 1 << 70})
    for caveat in caveats:
        writer.caveat(caveat)
    writer.close(Ending(EndKind.EXCEPTION, "KeyError"))
    rank = rank_of(tmp_path / "a")
    settings = {"threads": 2, "lr": 0.5, "tf32": True, "seed": None, "huge": str(1 << 70), **many}
    assert (rank.header, rank.fingerprint, rank.caveats) == (header, settings, caveats)
    assert rank.ending == Ending(EndKind.EXCEPTION, "KeyError")
    assert len(rank.index) == 0


@pytest.mark.parametrize("cuts", [(1,), (0, 2, 2), (3, 4), (4,)])
def test_parts_read_as_one_step_with_the_same_hashes(tmp_path, cuts):
    linked = op(inputs=(TENSOR._replace(writer=5, seen=6),))
    steps = [step(number, (op("a"), op("b"), op("c"), linked)) for number in range(2)]
    whole = rank_of(write(tmp_path / "whole", steps))
    split = rank_of(write(tmp_path / "split", steps, cuts=cuts))
    assert facts(split.read(1)) == facts(steps[1])
    assert split.read(0).records is split.read(1).records
    for name in ("rollups", "state", "everything"):
        assert split.index[name].tolist() == whole.index[name].tolist()


def test_parts_in_several_chunks_read_as_one_step(tmp_path):
    steps = [step(number, [op(inputs=(TENSOR,) * 9999)] * 10) for number in range(2)]
    file = write(tmp_path / "a", steps, cuts=range(1, 10))
    assert sum(kind == b"STEP" for _, kind, _ in chunks_of(file.read_bytes())) > 4
    assert [facts(rank_of(file).read(number)) for number in range(2)] == list(map(facts, steps))


def test_a_part_past_the_limits_is_split_by_the_writer(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "PART_ITEMS", 10)
    large = step(0, [op(f"op{number}") for number in range(25)])
    assert facts(rank_of(write(tmp_path / "a", [large])).read(0)) == facts(large)


def test_a_step_that_was_never_ended_is_kept_as_incomplete(tmp_path):
    writer = TraceWriter(tmp_path / "a", HEADER)
    for number in range(2):
        writer.write(number, Level.KERNEL, (op(),), step(number).digests, StepEnd.MORE)
    writer.close(FINISHED)
    rank = rank_of(tmp_path / "a")
    assert [facts(rank.read(n)) for n in (0, 1)] == [facts(step(n, complete=False)) for n in (0, 1)]


def test_a_structure_is_stored_once_and_shared(tmp_path):
    steps = [step(number, [op(f"op{number % 100}")]) for number in range(300)]
    file = write(tmp_path / "a", steps)
    assert sum(kind == b"LAYO" for _, kind, _ in chunks_of(file.read_bytes())) == 100
    rank = rank_of(file)
    assert rank.read(7).records is rank.read(207).records


def test_a_long_run_is_indexed_whole_in_under_ten_bytes_a_digest(tmp_path):
    layout = tuple(op(f"op{number}") for number in range(20))
    file = write(tmp_path / "a", (step(number, layout) for number in range(5000)))
    rank = rank_of(file)
    assert rank.index["step"].tolist() == list(range(5000))
    assert facts(rank.read(4500)) == facts(step(4500, layout))
    assert file.stat().st_size < 10 * 40 * 5000


def test_steps_are_sorted_and_the_later_of_two_stands(tmp_path):
    again = step(9, [op("again")])
    rank = rank_of(write(tmp_path / "a", [step(9), step(2), again, step(5)]))
    assert rank.index["step"].tolist() == [2, 5, 9]
    assert facts(rank.read(9)) == facts(again)
    for absent in (0, 3, 10, 1 << 70):
        with pytest.raises(KeyError):
            rank.read(absent)


def test_the_caller_may_reuse_its_digest_array(tmp_path):
    writer = TraceWriter(tmp_path / "a", HEADER)
    digests = np.zeros(2, np.uint64)
    for number in range(50):
        digests[:] = number
        writer.write(number, Level.KERNEL, (op(),), digests, StepEnd.COMPLETE)
    writer.close(FINISHED)
    rank = rank_of(tmp_path / "a")
    assert [rank.read(number).digests[0] for number in range(50)] == list(range(50))


def test_text_is_harmless_on_a_terminal(tmp_path):
    raw, shown = "\x1b[2J\n\x9b\u202e\udcff é", r"\x1b[2J\n\x9b\u202e\udcff é"
    writer = TraceWriter(tmp_path / "a", Header(raw, Level.STEP, only=(raw,), host=raw))
    writer.fingerprint({raw: raw})
    writer.caveat(Caveat(CaveatKind.UNREAD, raw))
    put(writer, step(0, [op(raw, source=raw, outputs=(TENSOR._replace(text=raw),))]))
    writer.close(Ending(EndKind.EXCEPTION, raw))
    rank = rank_of(tmp_path / "a")
    (record,) = rank.read(0).records
    assert {
        *(rank.header.run_id, rank.header.host, *rank.header.only, *rank.fingerprint),
        *(*rank.fingerprint.values(), rank.caveats[0].text, rank.ending.detail),
        *(record.name, record.source, record.outputs[0].text, clean(raw), clean(shown)),
    } == {shown}


def test_overlong_names_are_shortened_and_stay_different(tmp_path):
    long = step(0, [op("字" * 100_000 + end) for end in "ab"])
    first, second = rank_of(write(tmp_path / "a", [long])).read(0).records
    assert len(first.name) == len(second.name) == limits.TEXT_LENGTH
    assert first.name != second.name


def test_a_trace_is_a_zstd_stream_of_msgpack(tmp_path):
    data = write(tmp_path / "a", [step(0)]).read_bytes()
    plain = zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True).readall()
    assert list(msgpack.Unpacker(io.BytesIO(plain))) == [each for _, _, each in chunks_of(data)]


def test_no_descriptor_stays_open_and_the_directory_may_change(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = len(os.listdir("/dev/fd"))
    rank = rank_of(write(Path("a"), [step(0)]))
    monkeypatch.chdir("/")
    assert facts(rank.read(0)) == facts(step(0))
    assert len(os.listdir("/dev/fd")) <= before
