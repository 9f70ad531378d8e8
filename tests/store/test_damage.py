import os

import pytest

from tests.store.building import FINISHED, HEADER, facts, op, put, rank_of, step, write
from tests.store.crafting import chunks_of, preamble
from tracetui.job.traces import open_trace
from tracetui.store.writing import encoder
from tracetui.store.writing.writer import TraceWriter
from tracetui.trace.errors import DamagedStep, TraceError
from tracetui.trace.metadata import Caveat, CaveatKind

STEPS = [step(0), step(1, [op("a"), op("b")]), step(2), step(3)]
CAVEAT = Caveat(CaveatKind.UNSEEN, "a graph")


@pytest.fixture
def file(tmp_path, monkeypatch):
    """Every kind of chunk; each steps chunk holds one part, and step 1 has two."""
    monkeypatch.setattr(encoder, "_BATCH_PARTS", 1)
    writer = TraceWriter(tmp_path / "a.trace", HEADER)
    writer.fingerprint({"threads": 1})
    writer.caveat(CAVEAT)
    for each in STEPS:
        put(writer, each, cuts=(1,) if each.number == 1 else ())
    writer.close(FINISHED)
    return writer.file


def offsets(file, wanted):
    return [offset for offset, kind, _ in chunks_of(file.read_bytes()) if kind == wanted]


def flip(file, offset, bits=0xFF):
    with file.open("r+b") as stream:
        stream.seek(offset)
        (byte,) = stream.read(1)
        stream.seek(offset)
        stream.write(bytes([byte ^ bits]))


def sound_steps(rank):
    """The steps that can be read whole, after checking that nothing read is wrong."""
    assert rank.header == HEADER
    assert rank.fingerprint in ({}, {"threads": 1})
    assert rank.caveats in ((), (CAVEAT,))
    assert rank.ending in (None, FINISHED)
    numbers = []
    for number in rank.index["step"].tolist():
        try:
            found = rank.read(number)
        except DamagedStep:
            continue
        if found.complete:
            assert facts(found) == facts(STEPS[number])
            numbers.append(number)
        else:
            assert rank.ending is None
            assert facts(found) == facts(step(1, [op("a")], complete=False))
    return numbers


# The stride is prime, so that no field of the framing is always passed over.
every_byte = pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.slow)])


@every_byte
def test_cut_at_every_byte(file, stride):
    edges = [offset for offset, _, _ in chunks_of(file.read_bytes())]
    step_chunks = offsets(file, b"STEP")
    step_ends = [edges[edges.index(step_chunks[last]) + 1] for last in (0, 2, 3, 4)]
    for size in sorted({*range(0, file.stat().st_size, stride), *edges}, reverse=True):
        os.truncate(file, size)
        if size < edges[1]:
            with pytest.raises(TraceError, match="cut off inside its header" if size else "empty"):
                open_trace(file)
            continue
        rank = rank_of(file)
        assert sound_steps(rank) == [number for number, end in enumerate(step_ends) if end <= size]
        assert bool(rank.damage) == (size not in edges)
        assert rank.damage or rank.ending is None


@every_byte
def test_every_byte_flipped(file, stride):
    header_end = offsets(file, b"FING")[0]
    layouts_and_steps = offsets(file, b"LAYO")[0], offsets(file, b"PAGE")[0]
    for offset in range(0, file.stat().st_size, stride):
        bits = 1 << offset % 8
        flip(file, offset, bits)
        if offset < header_end:
            with pytest.raises(TraceError, match=r"not a tracetui trace|header is damaged"):
                open_trace(file)
        else:
            verified, rank = rank_of(file), rank_of(file)
            verified.verify()
            assert verified.damage, offset
            is_whole = sound_steps(rank) == [0, 1, 2, 3]
            assert is_whole == (offset not in range(*layouts_and_steps))
            assert rank.damage
        flip(file, offset, bits)


def test_reading_finds_damage_that_opening_did_not(file):
    flip(file, offsets(file, b"STEP")[3] + 40)
    rank = rank_of(file)
    assert rank.damage == []
    for _ in range(2):
        with pytest.raises(DamagedStep, match=r"a\.trace: step 2 is damaged"):
            rank.read(2)
    assert rank.damage == ["Step 2 is damaged and cannot be read."]


def test_verify_names_the_steps_of_a_lost_layout_once(file):
    flip(file, offsets(file, b"LAYO")[0] + 40)
    rank = rank_of(file)
    rank.verify()
    rank.verify()
    assert rank.damage[1:] == ["3 of the steps from 0 to 3 are damaged and cannot be read."]


def test_a_scan_goes_on_after_a_zeroed_stretch(file):
    start, end = offsets(file, b"STEP")[1], offsets(file, b"STEP")[3]
    data = file.read_bytes()[: offsets(file, b"PAGE")[0]]
    file.write_bytes(data[:start] + bytes(end - start) + data[end:])
    rank = rank_of(file)
    assert sound_steps(rank) == [0, 2, 3]
    assert len(rank.damage) == 1
    assert "after step 0 is lost" in rank.damage[0]


def test_bytes_after_the_end_are_reported_and_cost_nothing(file):
    file.write_bytes(file.read_bytes() * 2)
    rank = rank_of(file)
    assert (sound_steps(rank), rank.ending, len(rank.damage)) == ([0, 1, 2, 3], FINISHED, 1)


def test_a_file_replaced_after_opening_is_never_read_as_the_old_one(tmp_path):
    rank = rank_of(write(tmp_path / "a", [step(0, [op("old")])]))
    write(tmp_path / "b", [step(0, [op("new")])]).replace(tmp_path / "a")
    with pytest.raises(DamagedStep):
        rank.read(0)
    rank.verify()
    assert "The file was replaced after it was opened." in rank.damage


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: None, "no such file"),
        (lambda path: path.symlink_to("gone"), "no such file"),
        (lambda path: path.symlink_to(path), "cannot be read"),
        (lambda path: path.touch(), "empty"),
        (lambda path: path.write_text("loss 0.3\n"), "not a tracetui trace"),
        (lambda path: path.write_bytes(preamble(version=3)), "newer release .format 3"),
        (lambda path: path.mkdir(), "holds no rank"),
        (os.mkfifo, "not a regular file"),
    ],
)
def test_what_is_no_trace_gets_one_line_with_its_cause(tmp_path, make, cause):
    make(tmp_path / "a\n.trace")
    with pytest.raises(TraceError, match=rf"a\\n\.trace: .*{cause}") as raised:
        open_trace(tmp_path / "a\n.trace")
    assert "\n" not in str(raised.value)


@pytest.mark.skipif(os.geteuid() == 0, reason="root reads anything")
def test_a_file_without_read_permission(file):
    file.chmod(0)
    with pytest.raises(TraceError, match="cannot be read: permission denied"):
        open_trace(file)
