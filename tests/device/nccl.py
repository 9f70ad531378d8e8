"""A stand-in for NCCL on the stand-in device: a collective runs on a stream of the backend's own.

`wait` only makes the current stream wait, and a future is done as soon as its work is enqueued.
A barrier is gloo's, which knows nothing of that stream. The peer adds 1 to all that is reduced.
"""

import weakref
from functools import partial

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.device.stand_in import Stream, bytes_of, current_stream, gpu, locked

_Future = torch._C.Future
_c10d = torch._C._distributed_c10d
_events = weakref.WeakKeyDictionary()  # by Work or Future
_libraries = []


@locked
def _launch(name, work, reads, writes):
    gpu.nccl.wait_stream(current_stream())
    gpu.nccl.launch(name, work, reads, writes)
    _events[handle := dist.Work()] = gpu.nccl.record_event()
    return handle


@locked
def _all_reduce(group, tensors, options=None):
    data = bytes_of(*tensors)
    return _launch("all_reduce", partial(data.add_, 1), [], [data])


def _receive(group, tensors, source, tag):
    return _launch("recv", lambda: gpu.has_sent, [], [bytes_of(*tensors)])


def _send(group, tensors, target, tag):
    """The peer answers it."""
    gpu.has_sent = True
    return dist.Work()


def _wait(handle, *_):
    if handle in _events:
        current_stream().wait_event(_events[handle])


def _future(handle, *_):
    (future := _Future([])).set_result(None)
    _events[future] = _events[handle]
    return future


class _Registered(dist.Work):
    def __init__(self, work):
        super().__init__()
        self._event = _events[work]

    def wait(self, *_):
        current_stream().wait_event(self._event)
        return True


def _low_contention_all_gather(tensor, group_name):
    """As PyTorch's: it returns a plain tensor, for which `wait_tensor` has yet to be called."""
    output = tensor.new_empty(2, *tensor.shape)
    given, to = bytes_of(tensor), bytes_of(output)
    work = _launch("all_gather", partial(to.copy_, given), [given], [to])
    _libraries.append(registered := _Registered(work))
    _c10d._register_work(output, registered)
    return output


def install():
    import torch.distributed._symmetric_memory

    group = dist.ProcessGroup
    group.allreduce, group.recv, group.send = _all_reduce, _receive, _send
    group.barrier = lambda *_, **__: dist.Work()
    dist.Work.wait, dist.Work.get_future = _wait, _future
    _Future.wait, _Future.then = _wait, _future
    _libraries.append(library := torch.library.Library("symm_mem", "IMPL"))
    library.impl("_low_contention_all_gather", _low_contention_all_gather, "PrivateUse1")


def start():
    """As the first of two ranks."""
    gpu.nccl, gpu.has_sent = Stream(), False
    if not dist.is_initialized():
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
