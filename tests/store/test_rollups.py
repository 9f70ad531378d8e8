import struct
from dataclasses import replace
from hashlib import blake2b

import pytest

from tests.store.building import TENSOR, op, rank_of, step, write
from tracetui.trace.records import Kind, Level, Phase, Record, Role

ALL = {"step", "layer", "kernel", "state", "everything"}
WEIGHT = Record(Kind.STATE, Phase.OPTIMIZER, Level.STEP, "weight", "Net", "fc", outputs=(TENSOR,))
OUTPUT = Record(Kind.OUTPUT, Phase.FORWARD, Level.LAYER, "Linear", "Net", "fc", outputs=(TENSOR,))


@pytest.fixture
def differing(tmp_path):
    """The names of the hashes that tell two steps apart."""

    def compare(a, b):
        index = rank_of(write(tmp_path / "a", [replace(a, number=0), replace(b, number=1)])).index
        columns = {level.label: index["rollups"][:, level] for level in Level}
        columns.update(state=index["state"], everything=index["everything"])
        return {name for name, (first, second) in columns.items() if first != second}

    return compare


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (WEIGHT, ALL),
        (WEIGHT._replace(phase=Phase.INIT), ALL - {"state"}),
        (WEIGHT._replace(kind=Kind.GRADIENT), ALL - {"state"}),
        (OUTPUT, {"layer", "kernel", "everything"}),
        (op(), {"kernel", "everything"}),
        (op(live=False), {"everything"}),
        (WEIGHT._replace(kind=Kind.CONTEXT), {"everything"}),
        (OUTPUT._replace(outputs=(TENSOR._replace(role=Role.VALUE),)), {"everything"}),
    ],
)
def test_a_digest_counts_where_it_decides(differing, record, expected):
    assert differing(step(0, [record]), step(1, [record])) == expected


@pytest.mark.parametrize(
    "changed",
    [
        WEIGHT._replace(kind=Kind.OPTIMIZER_STATE),
        WEIGHT._replace(phase=Phase.FORWARD),
        *(WEIGHT._replace(**{name: "x"}) for name in ("name", "model", "module")),
        WEIGHT._replace(model="Netf", module="c"),
        *(
            WEIGHT._replace(outputs=(TENSOR._replace(**{name: value}),))
            for name, value in {"name": "x", "dtype": "int32", "shape": (3, 2), "text": "x"}.items()
        ),
    ],
)
def test_identity_counts(differing, changed):
    assert differing(step(0, [WEIGHT]), step(0, [changed])) == ALL


def test_source_device_strides_and_links_never_count(differing):
    moved = TENSOR._replace(device="cuda:1", strides=(1, 2), writer=1, seen=1)
    changed = WEIGHT._replace(source="other.py:1", outputs=(moved,))
    assert differing(step(0, [OUTPUT, WEIGHT]), step(0, [OUTPUT, changed])) == set()


def test_swapped_digests_count(differing):
    original = step(0, [WEIGHT, WEIGHT])
    assert differing(original, replace(original, digests=original.digests[::-1])) == ALL


def test_a_state_record_counts_without_slots(differing):
    assert differing(step(0, []), step(0, [WEIGHT._replace(outputs=())])) == ALL


def test_a_finer_recording_has_the_same_coarse_hashes(differing):
    fine = step(0, [op(), OUTPUT, WEIGHT])
    coarse = replace(fine, level=Level.LAYER, records=(OUTPUT, WEIGHT), digests=fine.digests[2:])
    assert differing(fine, coarse) == {"kernel", "everything"}


def test_the_hash_is_the_one_that_the_format_states(tmp_path):
    def identity(texts, numbers):
        packed = b"".join(struct.pack("<i", len(text)) + text.encode() for text in texts)
        return blake2b(packed + struct.pack(f"<{len(numbers)}q", *numbers), digest_size=8).digest()

    written = step(0, [WEIGHT])
    record = identity(["state", "optimizer", "weight", "Net", "fc"], []) + bytes(8)
    slot = identity(["0", "float32", ""], [1, 2, 3]) + written.digests.astype("<u8").tobytes()
    expected = int.from_bytes(blake2b(record + slot, digest_size=8).digest(), "little")
    assert rank_of(write(tmp_path / "a", [written])).index["state"].tolist() == [expected]
