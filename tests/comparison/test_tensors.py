import math
import statistics
import tracemalloc

import numpy as np
import pytest
import torch

from tracetui.comparison import tensors
from tracetui.comparison.tensors import as_matrix, tensor_difference

NARROW_FLOATS = [
    name
    for name in (
        "float16",
        "bfloat16",
        "float8_e5m2",
        "float8_e5m2fnuz",
        "float8_e4m3fn",
        "float8_e4m3fnuz",
        "float8_e8m0fnu",
    )
    if hasattr(torch, name)
]
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


def between(a, b, dtype):
    a, b = np.asarray(a, dtype), np.asarray(b, dtype)
    return tensor_difference(a.tobytes(), b.tobytes(), dtype, a.shape)


@pytest.mark.parametrize("name", NARROW_FLOATS)
def test_ulps_count_the_values_that_torch_has_in_between(name):
    dtype = getattr(torch, name)
    words = np.arange(256**dtype.itemsize).astype(f"<u{dtype.itemsize}")
    values = torch.frombuffer(bytearray(words.tobytes()), dtype=dtype).double().numpy()
    ladder = np.unique(values[~np.isnan(values)])
    rng = np.random.default_rng(0)
    chosen = words if len(words) == 256 else [0, 0x8000, 0x7C00, 0x7F80, *rng.choice(words, 200)]
    for i in chosen:
        j = (int(i) + rng.integers(1, len(words))) % len(words)
        found = tensor_difference(words[i].tobytes(), words[j].tobytes(), name, ())
        np.testing.assert_equal([np.float32(text) for text in found.values], values[[i, j]])
        assert [int(bits.replace(" ", ""), 2) for bits in found.bits] == [i, j]
        low, high = np.searchsorted(ladder, np.sort(values[[i, j]]))
        assert found.most_ulps == (None if np.isnan(values[[i, j]]).any() else high - low)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_each_nextafter_is_one_ulp(dtype):
    info = np.finfo(dtype)
    starts = [*np.random.default_rng(0).normal(size=20), -2 * info.smallest_subnormal, -np.inf]
    for start in np.array(starts, dtype):
        moved = start
        for ulps in range(1, 6):
            moved = np.nextafter(moved, info.max)
            found = between(start, moved, dtype)
            assert (found.most_ulps, found.median_ulps) == (ulps, ulps)
            assert [np.dtype(dtype).type(text) for text in found.values] == [start, moved]


def test_the_widest_float64_gap_does_not_overflow():
    assert between(-math.inf, math.inf, "float64").most_ulps == 2 * 0x7FF0_0000_0000_0000


def test_signed_zeros_differ_in_one_bit_and_no_ulps():
    found = between(0.0, -0.0, "float16")
    assert (found.differing, found.most_ulps, found.values) == (1, 0, ("0.0", "-0.0"))
    assert found.bits == ("0 00000 0000000000", "1 00000 0000000000")


def test_a_nan_differs_from_a_number_by_no_distance_and_equals_itself():
    found = between([math.nan, math.nan, 1], [math.nan, 1, 1 + 2**-22], "float32")
    assert (found.differing, found.first_index, found.values) == (2, (1,), ("nan", "1.0"))
    assert (found.most_ulps, found.median_ulps) == (2, 2)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_match_python_arithmetic_across_chunks(dtype, monkeypatch):
    monkeypatch.setattr(tensors, "CHUNK", 37)
    rng, info = np.random.default_rng(1), np.iinfo(dtype)
    assert between(info.min, info.max, dtype).most_ulps == info.max - info.min
    for share in (0.03, 0.3, 1):
        a, other = rng.integers(info.min, info.max, (2, 4, 9, 5), dtype)
        b = np.where(rng.random(a.shape) < share, other, a)
        where = np.argwhere(a != b)
        gaps = [abs(int(a[tuple(at)]) - int(b[tuple(at)])) for at in where]
        found = between(a, b, dtype)
        assert (found.elements, found.differing) == (a.size, len(where))
        assert found.box == tuple(zip(where.min(0), where.max(0) + 1, strict=True))
        assert found.first_index == tuple(where[0])
        assert found.values == (str(a[found.first_index]), str(b[found.first_index]))
        assert (found.most_ulps, found.median_ulps) == (max(gaps), statistics.median_low(gaps))


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_complex_parts_are_a_last_dimension(dtype):
    found = between([1 + 1j, 2 + 2j, 3j], [1 + 1j, 2 + 4j, 3j], dtype)
    assert (found.shape, found.elements, found.differing) == ((3,), 6, 1)
    assert (found.first_index, found.box) == ((1, 1), ((1, 2), (1, 2)))
    assert found.values == ("2.0", "4.0")


def test_booleans_read_as_words():
    assert between([True, True], [True, False], "bool").values == ("True", "False")


@pytest.mark.parametrize(
    ("a", "b", "dtype", "shape"),
    [
        (b"abcd", b"abcd", "float32", (1,)),
        (b"", b"", "float32", (0, 3)),
        (b"a", b"b", "qint8", (1,)),
        (b"abcd", b"abc", "float32", (1,)),
        (b"abcd", b"abce", "float32", (2,)),
        (b"abcd", b"abce", "float32", (-1, -1)),
    ],
)
def test_nothing_is_said_of_equal_unknown_or_misfitting_bytes(a, b, dtype, shape):
    assert tensor_difference(a, b, dtype, shape) is None


def test_memory_does_not_grow_with_the_tensor():
    size = 32 << 20
    a, b = bytes(size), b"\x01\x00\x00\x00" * (size // 4)
    tracemalloc.start()
    try:
        found = tensor_difference(a, b, "float32", (size // 4096, 1024))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (found.differing, found.median_ulps) == (size // 4, 1)
    assert peak < size / 2


@pytest.mark.parametrize("shape", [(3,), (100,), (1000,), (4, 8), (2, 9, 70), (1, 300, 1)])
def test_the_picture_shades_each_cell_by_its_share_of_differing_elements(shape):
    a = np.zeros(shape, np.float32)
    height, width = as_matrix(a.size, shape)
    for differs in (np.random.default_rng(0).random(a.size) < 0.4, np.ones(a.size, bool)):
        differs[-1] = True
        b = differs.astype(np.float32)
        picture = np.array(tensor_difference(a.tobytes(), b.tobytes(), "float32", shape).picture)
        down, across = -(-height // 8), -(-width // 32)
        cells = {}
        for at, each in enumerate(differs):
            cells.setdefault((at // width // down, at % width // across), []).append(each)
        for cell, held in cells.items():
            assert (picture[cell] > 0, picture[cell] == 4) == (any(held), all(held))
        assert np.count_nonzero(picture) == sum(map(any, cells.values()))
