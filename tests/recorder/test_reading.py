"""Every way to compute the digest agrees, and every kind of tensor is read."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from recorder.tensors.digest import host, launch
from recorder.tensors.slots import read_tensor, read_value
from tests.gpu.layouts import DTYPES, random_bits, reference
from tracetui.trace.records import Role


def every_digest(tensor):
    strides = () if tensor.is_contiguous() else tensor.stride()
    memory = tensor.data_ptr(), tensor.element_size(), tuple(tensor.shape), strides
    on_device = launch.digest_on_device(tensor).item() % 2**64
    return {host.digest_memory(*memory), host.numpy_digest(*memory), on_device}


def slots(tensor):
    found = read_tensor("x", tensor, Role.TENSOR, pytest.fail)
    return [(*each.site[:4], each.digest) for each in found]


def test_the_published_value():
    assert every_digest(torch.arange(5000.0)) == {0x95FEE1747A568000}


def test_the_c_loop_is_the_one_in_use():
    native = pytest.importorskip(
        "recorder.tensors.digest._native", reason="built without a compiler"
    )
    assert host.digest_memory is native.digest


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(DTYPES), st.lists(st.integers(1, 23), min_size=1, max_size=3), st.data())
def test_any_layout_digests_as_its_row_major_copy(dtype, shape, data):
    tensor = random_bits(shape, dtype).permute(data.draw(st.permutations(range(len(shape)))))
    tensor = tensor[data.draw(st.integers(0, 2)) :: data.draw(st.integers(1, 3))]
    if data.draw(st.booleans()):
        tensor = tensor.expand(3, *tensor.shape)
    assert every_digest(tensor) == {reference(tensor)}


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.complex128])
def test_a_batch_of_transposed_matrices_digests_as_its_row_major_copy(dtype):
    tensor = random_bits((3, 70, 133), dtype).transpose(1, 2)[:, 2:, :69]
    assert every_digest(tensor) == {reference(tensor)}


@pytest.mark.parametrize("size", [(64 << 10) - 1, 64 << 10, (1 << 20) + 45])
def test_long_unaligned_memory_digests_alike_in_the_widest_loop(size):
    tensor = random_bits((size + 1,), torch.uint8)[1:]
    assert every_digest(tensor) == {reference(tensor)}


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32, torch.int64])
def test_chunks_add_up(monkeypatch, dtype):
    monkeypatch.setattr(host, "CHUNK_ELEMENTS", 1000)
    monkeypatch.setattr(launch, "CHUNK_WORDS", 1024)
    tensor = random_bits((131, 77), dtype).t()
    assert every_digest(tensor) == {reference(tensor)}
    assert launch.digest_on_device(tensor, 4099).item() % 2**64 == reference(tensor, 4099)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        torch.Tensor.to_sparse_csc,
        lambda dense: dense.to_sparse_bsr((2, 2)),
        lambda dense: torch.nested.nested_tensor([dense[0], dense[1, :2]]),
        lambda dense: torch.nested.nested_tensor([dense[0], dense[1, :2]], layout=torch.jagged),
        lambda dense: torch.quantize_per_tensor(dense, 0.5, 0, torch.qint8),
        lambda dense: dense.as_subclass(type("Subclass", (torch.Tensor,), {})),
        lambda dense: (dense * 1j).conj(),
    ],
)
def test_a_change_shows_in_every_layout(convert):
    changed = torch.eye(4)
    changed[0, 0] = 2
    assert slots(convert(torch.eye(4))) == slots(convert(torch.eye(4)))
    assert slots(convert(torch.eye(4))) != slots(convert(changed))


def test_a_lazy_conjugate_is_read_as_its_value():
    numbers = torch.tensor([1 + 2j])
    assert slots(numbers.conj()) == slots(torch.tensor([1 - 2j]))


def test_tensors_without_bits_keep_their_type():
    freed = torch.ones(4)[1:]
    freed.untyped_storage().resize_(0)
    assert slots(torch.empty(0, 3)) == [("x", Role.TENSOR, "float32", (0, 3), 0)]
    for tensor in torch.empty(3, device="meta"), freed:
        assert slots(tensor) == [("x", Role.UNREAD, "float32", (3,), 0)]


def test_values_differ_by_their_bits_and_never_by_their_address():
    def bits(value):
        slot = read_value("x", value)
        return slot.site.dtype, slot.site.text, slot.digest

    values = [0.0, -0.0, 0, False, 2**70, "0", b"0", [0], None, "long " * 99, "long " * 98]
    assert len({bits(value) for value in values}) == len(values)
    assert bits(object()) == bits(object())
    assert [bits(each)[1] for each in ((1, -2), [1, True], [2**64], [])] == [
        "[1, -2]",
        "[1, True]",
        "[0x10000000000000000]",
        "[]",
    ]
