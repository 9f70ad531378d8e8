"""The way that digests take on a device, with CPU tensors and torch ops."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from recorder.buffer.records import Pending
from recorder.tensors.digest import deferred, pages
from recorder.tensors.digest.deferred import batched, collect, defer
from recorder.tensors.slots import read_tensor
from tests.gpu import layouts
from tests.training import LEVELS, steps_in, train
from tracetui.trace.records import Role


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(pages, "PAGE_CELLS", 32)
    monkeypatch.setattr(pages, "_open_pages", {})
    yield
    deferred.defer_on_host(False)


@pytest.mark.parametrize("check", layouts.CHECKS)
def test_torch_ops_agree_with_the_host(check):
    check("cpu")


@pytest.mark.parametrize("level", LEVELS)
def test_a_trace_is_the_same_either_way(recorded, level):
    direct = steps_in(recorded(lambda _: train(steps=2), level, "a"))
    assert not pages._open_pages
    deferred.defer_on_host(True)
    put_off = steps_in(recorded(lambda _: train(steps=2), level, "b"))
    assert pages._open_pages
    assert [step.digests.tolist() for step in put_off] == [step.digests.tolist() for step in direct]


def test_a_foreach_op_has_one_launch_before_it_and_one_after(recorded, monkeypatch):
    def script(run):
        tensors = [torch.full((3,), float(at)) for at in range(9)]
        torch.nn.Identity()(tensors[0])  # ops before the first forward pass are not kept
        torch._foreach_add_(tensors, 1.0)
        run.step()

    monkeypatch.setattr(pages, "PAGE_CELLS", 1024)
    (direct,), sizes, launch = steps_in(recorded(script, "kernel", "a")), [], deferred.launch
    monkeypatch.setattr(deferred, "launch", lambda *to: (sizes.append(len(to[2])), launch(*to)))
    deferred.defer_on_host(True)
    (put_off,) = steps_in(recorded(script, "kernel", "b"))
    assert put_off.digests.tolist() == direct.digests.tolist()
    assert [size for size in sizes if size > 1] == [9, 9]


def test_a_reading_holds_the_bits_of_its_moment_and_not_the_tensor():
    deferred.defer_on_host(True)
    tensor = torch.ones(5)
    expected, alive = layouts.reference(tensor), weakref.ref(tensor)
    (slot,) = read_tensor("x", tensor, Role.TENSOR, pytest.fail)
    tensor.zero_()
    del tensor
    assert isinstance(slot.digest, Pending)
    assert alive() is None
    assert collect([slot.digest, 2**63, slot.digest])().tolist() == [
        expected,
        2**63,
        expected,
    ]


def test_the_next_steps_digests_outlast_this_steps_collection():
    tensors = [torch.full((3,), float(at)) for at in range(100)]
    digests = [defer(tensor) for tensor in tensors]
    wait = collect(digests[::2])
    layouts.assert_right(tensors[1::2], digests[1::2])
    with ThreadPoolExecutor(1) as writer:
        assert writer.submit(wait).result().tolist() == list(map(layouts.reference, tensors[::2]))


def test_dropped_digests_give_their_memory_back():
    pages = [weakref.ref(defer(torch.ones(1)).page) for _ in range(200)]
    assert len({page() for page in pages} - {None}) == 1


def test_batches_nest_and_belong_to_one_thread(monkeypatch):
    sizes = []
    monkeypatch.setattr(deferred, "launch", lambda page, stream, jobs: sizes.append(len(jobs)))
    with batched(), ThreadPoolExecutor(1) as other:
        defer(torch.ones(1))
        with batched():
            defer(torch.ones(1))
        other.submit(defer, torch.ones(1)).result()
        assert sizes == [1]
    assert sizes == [1, 2]


def test_collecting_inside_a_batch_launches_it():
    with batched():
        layouts.assert_right([torch.ones(3)], [defer(torch.ones(3))])


def test_threads_never_share_a_slot():
    tensors = [torch.full((3,), float(at)) for at in range(200)]
    with ThreadPoolExecutor(4) as threads:
        layouts.assert_right(tensors, list(threads.map(defer, tensors)))


def test_a_page_from_inference_mode_serves_training():
    with torch.inference_mode():
        first = defer(torch.ones(2))
    weight = torch.ones(3, requires_grad=True)
    layouts.assert_right([torch.ones(2), weight.detach()], [first, defer(weight)])
