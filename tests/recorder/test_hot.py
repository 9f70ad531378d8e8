"""The C functions for tensors and records give what the Python ones give."""

import importlib.util
import sys
from unittest import mock

import pytest
import torch

from recorder.buffer import records
from recorder.buffer.records import OpenRecord
from recorder.tensors import slots
from recorder.tensors.digest import deferred
from tracetui.trace.records import Kind, Launch, Level, Phase, Placement, Role

pytest.importorskip("recorder._hot", reason="built without a compiler")
has_exchange = pytest.mark.skipif(
    not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"), reason="this torch has no DLPack C API"
)


def without_c(module):
    spec = importlib.util.find_spec(module.__name__)
    copy = importlib.util.module_from_spec(spec)
    with mock.patch.dict(sys.modules, {"recorder._hot": None}):
        spec.loader.exec_module(copy)
    return copy


@pytest.fixture
def python_slots():
    plain = torch.ones(1)
    for _ in range(2000):  # an earlier test's tensor may have been refused
        slots.is_dense(plain)
    return without_c(slots)


def lookalikes():
    """Dense tensors of which each differs from another in one respect."""
    square, freed = torch.randn(4, 4), torch.randn(5, 4)
    after_freeing = [freed[:4], freed[1:]]
    freed.untyped_storage().resize_(0)
    complex_square = torch.randn(4, 4, dtype=torch.complex64)
    small = torch.randint(16, (4, 4), dtype=torch.uint8)
    return [
        *(square, square + 1, square.t(), square[0].expand(4, 4), square.view(16), square[0, 0]),
        *(square.view(torch.int32), square.half(), square.bfloat16(), square.double()),
        *(small, small.view(torch.uint4), small.view(torch.int8), small.bool()),
        *(small.view(torch.float8_e4m3fn), small.view(torch.float8_e5m2)),
        *(complex_square, complex_square.conj(), complex_square.imag, complex_square.conj().imag),
        *(*after_freeing, torch._efficientzerotensor(4, 4), square[:0], torch.nn.Parameter(square)),
        *(square.view(1, 1, 1, 2, 2, 4), square.view(1, 1, 1, 2, 4, 2)),
    ]


def seen(slot):
    digest = deferred.collect([slot.digest])()[0]
    return slot.site, digest, slot.writer, slot.seen, slot.payload, slot.tensor


@pytest.mark.parametrize("is_deferred", [False, True])
def test_a_remembered_site_is_never_given_to_another_tensor(python_slots, is_deferred, request):
    deferred.defer_on_host(is_deferred)
    request.addfinalizer(lambda: deferred.defer_on_host(False))
    for tensor in lookalikes() * 2:
        assert slots.is_dense(tensor)
        for name, role in ("a", Role.TENSOR), ("b", Role.TENSOR), ("a", Role.HELD):
            expected = seen(python_slots.read_dense(name, tensor, role))
            assert seen(slots.read_dense(name, tensor, role)) == expected
            assert seen(slots.describe(name, tensor)) == seen(python_slots.describe(name, tensor))


def test_a_shard_and_a_replica_are_read_at_their_places(python_slots):
    tensor = torch.randn(2, 4)
    shards = Placement((4, 4), (0, 0), "0-1"), Placement((4, 4), (2, 0), "0-1")
    for placement in None, Placement((2, 4), (0, 0), "0-1"), *shards, None:
        for _ in range(2):
            arguments = "a", tensor, Role.TENSOR, placement
            assert seen(slots.read_dense(*arguments)) == seen(python_slots.read_dense(*arguments))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "given",
    [
        lambda check, x: check(x.to_sparse()),
        lambda check, x: check(x.to_mkldnn()),
        lambda check, x: check(x.to("meta")),
        lambda check, x: check(torch.nested.nested_tensor([x, x])),
        lambda check, x: check(torch.quantize_per_tensor(x, 1.0, 0, torch.qint8)),
        lambda check, x: torch.vmap(check)(x),
        lambda check, x: torch.func.grad(lambda y: check(y).sum())(x),
        lambda check, x: torch.func.functionalize(lambda y: check(y[1]))(x),
    ],
)
def test_other_tensors_are_told_from_dense_ones(python_slots, given):
    def check(tensor):
        assert slots.is_dense(tensor) == python_slots.is_dense(tensor)
        return tensor

    given(check, torch.randn(4, 4))


@has_exchange
def test_a_known_tensor_is_not_described_again(python_slots):
    first = slots.read_dense("known", torch.ones(3), Role.TENSOR)
    with mock.patch.object(slots, "_site", side_effect=AssertionError):
        second = slots.read_dense("known", torch.zeros(3), Role.TENSOR)
    assert (second.site, second.digest) == (first.site, 0)
    assert second.id > first.id


def test_more_sites_than_the_tables_hold(python_slots):
    tensor, in_c, in_python = torch.ones(1), [[] for _ in range(10)], [[] for _ in range(10)]
    append = without_c(records).append
    for at in [*range(20_000), *range(0, 20_000, 7)]:
        record = OpenRecord(Kind.OP, Phase.DATA, Level.KERNEL, "op", None, str(at // 2))
        record.kernels = (Launch("kernel"),) * (at % 2)
        record.inputs = [slots.describe(str(at), tensor)]
        record.outputs = [record.inputs[0].copy()] * (at % 3)
        assert record.inputs[0].site.name == str(at)
        records.append(record, tuple(in_c))
        append(record, tuple(in_python))
    assert in_c == in_python
