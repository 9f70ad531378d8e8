import struct
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tracetui.trace.digest import digest_bytes, recover

MODULUS = 1 << 64


def mix(z):
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % MODULUS
    z = (z ^ z >> 27) * 0x94D049BB133111EB % MODULUS
    return z ^ z >> 31


def key(j):
    return mix((j + 1) * 0x9E3779B97F4A7C15 % MODULUS) | 1


def stated(data: bytes, wide: bool, offset: int) -> int:
    size = 8 if wide else 4
    words = [int.from_bytes(data[at : at + size], "little") for at in range(0, len(data), size)]
    terms = (
        (mix(word) if wide else word) * key(i % 1024) * key(1024 + i // 1024)
        for i, word in enumerate(words, offset)
    )
    return sum(terms) % MODULUS


def digest_of(array):
    return digest_bytes(array.view(np.uint8), wide=array.itemsize == 8)


def random_bytes(count):
    return np.random.default_rng(count).integers(0, 256, count, dtype=np.uint8)


def test_the_published_vector():
    assert digest_of(np.arange(5000, dtype=np.float32)) == 0x95FEE1747A568000


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    length=st.integers(0, 20) | st.integers(4000, 20_000),
    misalignment=st.integers(0, 7),
    wide=st.booleans(),
    offset=st.sampled_from([0, 1, 1023, 1024, (1 << 20) - 1500, (1 << 40) + 5]),
)
def test_it_matches_the_definition(length, misalignment, wide, offset):
    data = random_bytes(length + misalignment)[misalignment:]
    with np.errstate(all="raise"):
        assert digest_bytes(data, wide=wide, offset=offset) == stated(data.tobytes(), wide, offset)


@pytest.mark.parametrize("wide", [False, True])
def test_pieces_at_their_offsets_add_up(wide):
    data, size = random_bytes(9 << 20), 8 if wide else 4
    pieces = (
        digest_bytes(data[start * size : (start + 50_001) * size], wide=wide, offset=start)
        for start in range(0, len(data) // size, 50_001)
    )
    assert sum(pieces) % MODULUS == digest_bytes(data, wide=wide)


@pytest.mark.parametrize("wide", [False, True])
def test_temporary_memory_does_not_follow_the_size(wide):
    data = np.ones(32 << 20, np.uint8)[1:-7]
    tracemalloc.start()
    digest_bytes(data, wide=wide)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 4 << 20


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_swaps_paired_sign_flips_and_signed_zeros_show(dtype):
    variants = [[1, 2, 0.0], [2, 1, 0.0], [-1, -2, 0.0], [1, 2, -0.0]]
    assert len({digest_of(np.array(values, dtype)) for values in variants}) == len(variants)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        *((f"float{bits}", value) for bits in (16, 32, 64) for value in (-2.375, 0.0, np.inf)),
        *((f"int{bits}", -(1 << bits - 1)) for bits in (8, 16, 32, 64)),
        *((f"uint{bits}", (1 << bits) - 1) for bits in (8, 16, 32, 64)),
        ("bool", True),
        ("bool", False),
    ],
)
def test_one_element_is_recovered(dtype, value):
    recovered = recover(digest_of(np.array([value], dtype)), dtype, (1, 1))
    assert recovered == value
    assert type(recovered) is type(value)


def test_bfloat16_is_recovered():
    data = np.frombuffer(struct.pack("<f", -1.5)[2:], np.uint8)
    assert recover(np.uint64(digest_bytes(data)), "bfloat16", ()) == -1.5


@pytest.mark.parametrize(
    ("digest", "dtype", "shape"),
    [(0, "float32", (2,)), (0, "float32", (0,)), (0, "complex64", ()), (12345, "float32", ())],
)
def test_nothing_else_is_recovered(digest, dtype, shape):
    assert recover(digest, dtype, shape) is None
