"""Digests on a real GPU."""

import pytest
import torch

from recorder.tensors.digest import launch
from recorder.tensors.digest.deferred import batched, collect, defer
from recorder.tensors.slots import read_tensor
from tests.gpu import layouts
from tracetui.trace.records import Role

BUSY_CYCLES = 200_000_000  # long enough for the host to run far ahead


@pytest.fixture(params=["triton", "torch"], autouse=True)
def backend(request, has_device, cuda_only, monkeypatch):
    device = torch.device("cuda", torch.cuda.current_device())
    if request.param == "triton":
        pytest.importorskip("triton")
    monkeypatch.setattr(launch, "_failed", {device} if request.param == "torch" else set())
    yield
    assert launch.uses_triton(device) == (request.param == "triton")


@pytest.mark.parametrize("check", layouts.CHECKS)
def test_the_gpu_agrees_with_the_cpu(check):
    check("cuda")


def test_more_than_two_billion_elements():
    count, tail = 2**32 + 5003, 5003
    if torch.cuda.mem_get_info()[0] < 2 * count:
        pytest.skip("needs 9 GB of free GPU memory")
    huge = torch.zeros(count, dtype=torch.uint8, device="cuda")
    ending = huge[-tail:].copy_(layouts.random_bits((tail,), torch.uint8))
    found = collect([defer(huge), defer(huge[1:]), defer(huge[::2])])().tolist()
    assert found == [
        layouts.reference(ending, 2**32),
        layouts.reference(ending, 2**32 - 1),
        layouts.reference(ending[::2], 2**31),
    ]


def test_nothing_synchronises(no_synchronising):
    block = layouts.random_bits((300, 700), torch.bfloat16, "cuda")
    tensors = [block, block.t(), block[1:], block[7]]
    with no_synchronising():
        digests = [defer(tensor) for tensor in tensors]
        with batched():
            digests += [defer(tensor) for tensor in tensors]
        wait = collect(digests)
    assert wait().tolist() == [layouts.reference(tensor) for tensor in tensors] * 2


def test_busy_side_streams_are_waited_for():
    tensors = [torch.zeros(100_000, device="cuda") for _ in range(3)]
    collect([defer(tensors[0])])()
    torch.cuda.synchronize()
    digests = []
    for at, tensor in enumerate(tensors):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(BUSY_CYCLES)
            digests.append(defer(tensor.fill_(at + 1)))
            tensor.zero_()
    expected = [layouts.reference(torch.full((100_000,), at + 1.0)) for at in range(3)]
    assert collect(digests)().tolist() == expected


def test_autograds_thread_digests_on_the_stream_of_the_forward_pass():
    digests = []
    with torch.cuda.stream(torch.cuda.Stream()):
        leaf = torch.ones(100_000, device="cuda", requires_grad=True)
        leaf.register_hook(lambda gradient: digests.append(defer(gradient)))
        loss = (leaf * 3).sum()
        torch.cuda._sleep(BUSY_CYCLES)
    loss.backward()
    assert collect(digests)().tolist() == [layouts.reference(torch.full((100_000,), 3.0))]


def test_a_graph_capture_is_left_alone():
    tensor, graph = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
    before = defer(tensor)
    with torch.cuda.graph(graph):
        doubled = tensor * 2
        (slot,) = read_tensor("x", doubled, Role.TENSOR, pytest.fail)
        wait = collect([before])
    graph.replay()
    assert slot.role is Role.UNREAD
    assert doubled.tolist() == [2] * 8
    assert wait().tolist() == [layouts.reference(tensor)]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_devices():
    tensors = [layouts.random_bits((5000 + at,), torch.float32, f"cuda:{at}") for at in (0, 1)]
    with batched():
        digests = [defer(tensor) for tensor in tensors]
    layouts.assert_right(tensors, digests)
