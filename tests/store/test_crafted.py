"""Files whose checksums are right and whose content no writer of this release makes."""

import random
import struct
import tracemalloc

import pytest

from tests.store.bombs import BOMBS
from tests.store.building import FINISHED, HEADER, facts, op, put, rank_of, step
from tests.store.crafting import rewrite
from tracetui.store.writing.writer import TraceWriter
from tracetui.trace import limits
from tracetui.trace.errors import DamagedStep, TraceError
from tracetui.trace.metadata import Caveat, CaveatKind
from tracetui.trace.records import Kind, Level, Phase, Role

STEP = step(0, [op("a"), op("b")])


@pytest.fixture
def file(tmp_path):
    writer = TraceWriter(tmp_path / "a.trace", HEADER)
    writer.fingerprint({"threads": 1})
    writer.caveat(Caveat(CaveatKind.UNSEEN, "a graph"))
    put(writer, STEP)
    writer.close(FINISHED)
    return writer.file


def setting(wanted, path, value):
    def edit(kind, payload):
        if kind == wanted:
            *outer, last = path.split(".")
            for name in outer:
                payload = payload[name]
            payload[last] = value(payload[last]) if callable(value) else value

    return edit


def cells(*values):
    return struct.pack(f"<{len(values)}I", *values)


def test_unknown_chunks_keys_and_columns_are_skipped(file):
    def extend(kind, payload):
        for table in ("records", "slots", "parts", "rows"):
            payload.get(table, {})["kernels"] = b"new"
        payload["later"] = {"nested": [1, 2]}

    rewrite(file, extend, extra=[(b"BEAT", {"phase": "forward"})])
    rank = rank_of(file)
    rank.verify()
    assert (facts(rank.read(0)), rank.ending, rank.damage) == (facts(STEP), FINISHED, [])


@pytest.mark.parametrize(
    "edit",
    [
        setting(b"HEAD", "level", 3),
        setting(b"CAVE", "kind", "novel"),
        setting(b"FOOT", "kind", "novel"),
        setting(b"PAGE", "rows.level", b"\3"),
        setting(b"LAYO", "records.level", cells(2, 3)),
        setting(b"LAYO", "texts.bytes", lambda texts: texts.replace(b"forward", b"sideway")),
    ],
)
def test_unknown_values_ask_for_an_upgrade(file, edit):
    rewrite(file, edit)
    with pytest.raises(TraceError, match=r"a\.trace: written by a newer release \(unknown"):
        rank_of(file).read(0)


@pytest.mark.parametrize(
    "edit",
    [
        setting(b"LAYO", "slots.writer", cells(0, 0, 3, 0)),
        setting(b"LAYO", "slots.seen", cells(1, 0, 0, 0)),
        setting(b"LAYO", "slots.shape", cells(0, 0, 0, 99)),
        setting(b"LAYO", "records.name", cells(0, 0)),
        setting(b"LAYO", "records.live", cells(1)),
        setting(b"LAYO", "records.inputs", cells(1 << 31, 1 << 31)),
        setting(b"LAYO", "texts.bytes", lambda texts: b"\xff" * len(texts)),
        setting(b"STEP", "digests", bytes(24)),
        setting(b"STEP", "parts.records", cells(3)),
        setting(b"STEP", "parts.records", cells(limits.STEP_ITEMS)),
        setting(b"STEP", "parts.number", cells(1)),
        setting(b"STEP", "parts.layout", b"\xff" * 8),
        setting(b"STEP", "parts.everything", bytes(8)),
    ],
)
def test_a_step_that_does_not_fit_together_is_damaged(file, edit):
    rewrite(file, edit)
    with pytest.raises(DamagedStep):
        rank_of(file).read(0)


@pytest.mark.parametrize(
    "edit",
    [
        setting(b"FOOT", "steps", 1 << 60),
        setting(b"FOOT", "steps", 2),
        setting(b"FOOT", "page", -1),
        setting(b"PAGE", "previous", 28),
    ],
)
def test_an_index_that_does_not_fit_together_is_rebuilt(file, edit):
    rewrite(file, edit)
    rank = rank_of(file)
    assert facts(rank.read(0)) == facts(STEP)
    assert rank.damage == ["The index is damaged, and was rebuilt from the steps."]


@pytest.mark.parametrize("bomb", BOMBS)
@pytest.mark.parametrize("target", [b"HEAD", b"LAYO"])
def test_a_bomb_is_refused_in_little_memory(file, bomb, target):
    rewrite(file, lambda kind, _: BOMBS[bomb]() if kind == target else None)
    tracemalloc.start()
    try:
        with pytest.raises(TraceError, match=r"damaged .*(allows|limits|too many|too deeply)"):
            rank_of(file).read(0)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2 * limits.FRAME_BYTES


def test_fuzzed_content_gives_a_trace_error_or_a_well_formed_step(file):
    original, generator = file.read_bytes(), random.Random(0)
    junk = [None, -1, 0, 1 << 63, 0.5, True, "", "x", b"", b"\xff" * 8, [], [[]], {}, {"a": {}}]

    def mutate(kind, payload):
        if generator.random() > 0.25:
            return
        key = generator.choice(list(payload))
        while isinstance(payload[key], dict) and generator.random() < 0.9:
            payload = payload[key]
            key = generator.choice(list(payload))
        if isinstance(payload[key], bytes) and payload[key] and generator.random() < 0.7:
            payload[key] = changed = bytearray(payload[key])
            changed[generator.randrange(len(changed))] = generator.choice([0, 1, 2, 9, 255])
        else:
            payload[key] = generator.choice(junk)

    read = refused = 0
    for _ in range(600):
        file.write_bytes(original)
        rewrite(file, mutate)
        try:
            rank = rank_of(file)
            rank.verify()
            steps = [rank.read(number) for number in rank.index["step"].tolist()]
        except TraceError:
            refused += 1
            continue
        for found in steps:
            read += 1
            slots = [slot for each in found.records for slot in each.inputs + each.outputs]
            assert len(slots) == len(found.digests)
            for position, slot in enumerate(slots):
                assert isinstance(slot.role, Role)
                assert max(slot.writer, slot.seen) <= position
            for each in found.records:
                assert tuple(map(type, each[:4])) == (Kind, Phase, Level, str)
    assert min(read, refused) > 50
