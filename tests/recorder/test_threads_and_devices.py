"""What differs on GPUs: backward has a thread for each, and the current one may not be in use."""

import gc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.profiler import profile

from recorder.fingerprint import context, machine
from recorder.probes.kernel_names import Profiler
from recorder.tensors.cuda import streams
from recorder.tensors.digest import pages
from recorder.tensors.digest.deferred import defer
from recorder.torch_compat import eager as private
from recorder.torch_compat import profiler
from tests.gpu import layouts
from tests.training import mlp, records_in, steps_in, train
from tracetui.trace.records import Kind
from tracetui.trace.vocabulary import RecordName


@pytest.fixture
def two_ranks():
    """This process as the first of two. Its collectives do nothing."""
    fake = pytest.importorskip("torch.testing._internal.distributed.fake_pg")
    dist.init_process_group("fake", rank=0, world_size=2, store=fake.FakeStore())
    yield
    dist.destroy_process_group()


class Reduce(torch.autograd.Function):
    forward = staticmethod(lambda _, tensor: tensor.clone())

    @staticmethod
    def backward(_, gradient):
        dist.all_reduce(gradient := gradient.clone())
        return gradient


class ReducesInBackward(nn.Module):
    forward = staticmethod(Reduce.apply)


def test_a_collective_on_autograds_thread_has_its_module(two_ranks, recorded, monkeypatch):
    engine = getattr(torch.autograd, private.ENGINE_ENTRY)
    with ThreadPoolExecutor(1) as thread:

        def elsewhere(*args, **kwargs):
            return thread.submit(engine, *args, **kwargs).result()

        monkeypatch.setattr(torch.autograd, private.ENGINE_ENTRY, elsewhere)
        model = mlp(one=ReducesInBackward(), two=ReducesInBackward())
        path = recorded(lambda _: train(model, steps=2))
    modules = [[r.module for r in records_in(step, Kind.COLLECTIVE)] for step in steps_in(path)]
    assert modules == [["two", "one"]] * 2


@pytest.mark.parametrize("level", ["step", "kernel"])
def test_ddps_buckets_are_learnt_without_a_copy(two_ranks, recorded, level):
    model = nn.parallel.DistributedDataParallel(mlp(), bucket_cap_mb=1e-4)
    model.register_comm_hook(None, noop_hook)  # these collectives return no result
    with profile(profile_memory=True) as memory:
        path = recorded(lambda _: train(model, steps=2), level)

    def in_ddp(event):
        return event and ("DistributedDataParallel" in event.name or in_ddp(event.cpu_parent))

    events = [each for each in memory.events() if in_ddp(each)]
    assert events and not sum(e.cpu_memory_usage for e in events if e.name == "aten::zeros_like")
    for step in steps_in(path):
        assert RecordName.BUCKETS in [each.name for each in records_in(step, Kind.CONTEXT)]


@pytest.fixture
def gpus(monkeypatch):
    """Four GPUs, of which the first is current. The script holds memory on those in `used`."""
    found = SimpleNamespace(used={2}, waited=[], generators=[torch.Generator() for _ in range(4)])
    monkeypatch.setattr(machine, "_gpus", set(), raising=False)
    for name, value in {
        "is_initialized": lambda: True,
        "is_current_stream_capturing": lambda: False,
        "device_count": lambda: 4,
        "current_device": lambda: 0,
        "memory_reserved": lambda at: int(at in found.used),
        "get_device_properties": lambda at: SimpleNamespace(uuid=f"GPU-{at}"),
        "default_generators": found.generators,
    }.items():
        monkeypatch.setattr(torch.cuda, name, value)
    return found


def test_the_gpu_that_is_described_is_the_one_in_use(gpus):
    gpus.used = set()
    assert machine.machine().get("gpu.uuid") is None, "the first step will tell"
    gpus.used = {2}
    assert machine.machine()["gpu.uuid"] == "GPU-2"


@pytest.mark.parametrize("used", [{2}, {0, 3}])
def test_the_generators_that_are_hashed_are_those_of_the_gpus_in_use(gpus, used):
    gpus.used = used
    for at, generator in enumerate(gpus.generators):
        before = context.rng_states()[0].digest
        torch.rand(1, generator=generator)
        assert (context.rng_states()[0].digest != before) == (at in used)


def test_naming_kernels_makes_no_context_on_an_unused_gpu(gpus, monkeypatch):
    monkeypatch.setattr(profiler, "start", lambda on_device: None)
    monkeypatch.setattr(profiler, "stop", lambda: lambda to: Path(to).write_text(empty))
    empty, names = '{"traceEvents": []}', Profiler(before_script=pytest.fail)
    default = [
        Mock(device=torch.device("cuda", at), query=lambda at=at: not gpus.waited.append(at))
        for at in range(4)
    ]
    for name in "current_stream", "default_stream":
        monkeypatch.setattr(torch.cuda, name, lambda device: default[device.index])
    streams.forget()
    streams.note_digest(default[2])
    names.start()
    names.stop()
    streams.forget()
    assert gpus.waited == [2]


def test_a_collection_while_a_page_is_opened_may_digest_too(monkeypatch):
    class Model:
        def __del__(self):
            digests.append(defer(tensors[0]))

    def zeros(*args, **kwargs):
        gc.collect()
        return real_zeros(*args, **kwargs)

    tensors, digests, real_zeros = [torch.ones(2), torch.ones(3)], [], torch.zeros
    monkeypatch.setattr(pages, "_open_pages", {})
    monkeypatch.setattr(torch, "zeros", zeros)
    cycle = Model()
    cycle.itself = cycle
    del cycle
    digests.append(defer(tensors[1]))
    monkeypatch.setattr(torch, "zeros", real_zeros)
    layouts.assert_right(tensors, digests)
