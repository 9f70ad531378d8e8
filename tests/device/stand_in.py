"""A stand-in for one CUDA device, whose work is not done when a call returns.

- Work on a stream runs as late as its ordering allows: at a synchronisation, or while the main
  thread sleeps. Fresh memory is poisoned.
- Two uses of the same bytes that nothing orders, one of them a write, are noted in `gpu.faults`.
  So are a wait that could never end, and whatever would fail a graph capture, which raises too.
- Autograd runs backward on a thread of its own, as for any device.

Its tensors are plain tensors of PyTorch's Python backend, which say that they are on `cuda:0`.
`install` cannot be undone, so `worker.py` gives it a process of its own.
"""

import contextlib
import ctypes
import sys
import threading
import time
from collections import Counter, deque
from functools import partial
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

DEVICE = torch.device("cuda", 0)
POISON = 0xFF
_BACKEND = torch.device("privateuseone", 0)
_KEYS = "PrivateUse1", "CUDA"  # of its tensors, and of a call that names `DEVICE`
_ON_CPU = torch.DispatchKeySet(torch.DispatchKey.CPU)
_aten, _sleep = torch.ops.aten, time.sleep
_lock = threading.RLock()
_memories = {}  # by address; none is ever freed
_pinned = {}
_kept = []


class Gpu:
    def reset(self, *, is_eager=False):
        self.is_eager = is_eager  # like CUDA_LAUNCH_BLOCKING=1, which gives the right answers
        self.runs_freely = False  # whenever any thread sleeps
        self.faults = []
        self.error = None  # what every call raises, as after a device-side assert
        self.host_waits = 0
        self.clock = Counter()  # how much of each stream's work the host has waited for
        self.streams = []
        self.default = Stream()
        self.current = {}  # by thread
        self.graph = None  # that is being captured
        for memory in _memories.values():
            memory.uses.clear()

    def fail(self, text):
        self.faults.append(text)
        raise RuntimeError(f"CUDA error: {text}")

    def check(self):
        if self.error:
            raise torch.AcceleratorError(f"CUDA error: {self.error}\nSearch for it in the manual")

    def forbid_in_capture(self, what):
        self.check()
        if self.graph is not None:
            self.fail(f"{what} during a capture")


gpu = Gpu()


def locked(function):
    def call(*args, **kwargs):
        with _lock, torch._C._DisableTorchDispatch(), torch.no_grad():
            return function(*args, **kwargs)

    return call


@contextlib.contextmanager
def capture(graph):
    """What `torch.cuda.graph` does."""
    synchronize()
    with on_stream(Stream()):
        graph.capture_begin()
        yield
        graph.capture_end()


class Stream:
    device, device_index = DEVICE, 0

    def __init__(self, device=None, priority=0):
        self.queue = deque()  # each returns False while it cannot run
        self.clock = Counter()  # how much of each stream's work comes before its next
        self.done = 0
        self.cuda_stream = self.stream_id = len(gpu.streams)
        gpu.streams.append(self)

    @property
    def is_capturing(self):
        return gpu.graph is not None and gpu.graph.stream is self

    @locked
    def launch(self, name, work, reads=(), writes=()):
        gpu.check()
        if self.is_capturing:
            gpu.graph.launches.append((name, work, reads, writes))
            return
        self.clock |= gpu.clock
        self.clock[self] += 1
        for tensors, is_write in (reads, False), (writes, True):
            for tensor in tensors:
                if memory := _memories.get(tensor.untyped_storage().data_ptr()):
                    memory.use(name, tensor, self, is_write)
        self.queue.append(work)
        if gpu.is_eager:
            self.run()

    def block_until(self, is_ready):
        self.launch("a wait for a peer", is_ready)

    @locked
    def run(self, count=None):
        """Returns whether so much of its work is done."""
        while self.queue and (count is None or self.done < count):
            if gpu.error or self.queue[0]() is False:
                return False
            self.queue.popleft()
            self.done += 1
        return True

    def record_event(self, event=None):
        (event := event or Event()).record(self)
        return event

    @locked
    def wait_event(self, event):
        if self.is_capturing != event.is_captured:
            gpu.fail("a wait across the edge of a capture")
        self.clock |= event.clock
        self.launch("a wait", partial(event.stream.run, event.clock[event.stream]))

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def query(self):
        return self.record_event().query()

    def synchronize(self):
        self.record_event().synchronize()


class Event:
    def __init__(self, **_):
        self.stream, self.clock, self.is_captured = gpu.default, Counter(), False

    @locked
    def record(self, stream=None):
        gpu.check()
        self.stream = stream or current_stream()
        self.clock, self.is_captured = self.stream.clock.copy(), self.stream.is_capturing

    @locked
    def query(self):
        gpu.forbid_in_capture("a query")
        return self.stream.done >= self.clock[self.stream]

    @locked
    def synchronize(self):
        gpu.forbid_in_capture("a synchronisation")
        gpu.host_waits += 1
        if not self.stream.run(self.clock[self.stream]):
            gpu.fail("a synchronisation that never ends")
        gpu.clock |= self.clock


class Graph:
    def capture_begin(self, *_, **__):
        self.stream, self.launches, self.memories = current_stream(), [], []
        gpu.graph = self

    def capture_end(self):
        gpu.graph = None
        _kept.append(self)

    def replay(self):
        for launch in self.launches:
            current_stream().launch(*launch)

    def pool(self):
        return 0, id(self)


def memory_snapshot():
    return [
        {"address": each.data_ptr(), "total_size": each.nbytes(), "segment_pool_id": graph.pool()}
        for graph in _kept
        if isinstance(graph, Graph)
        for each in graph.memories
    ]


def current_stream(device=None):
    """Autograd's thread takes the stream on which backward was called."""
    in_backward = torch._C._current_graph_task_id() != -1
    callers = gpu.current.get(threading.main_thread().ident) if in_backward else None
    return gpu.current.get(threading.get_ident()) or callers or gpu.default


@contextlib.contextmanager
def on_stream(stream):
    thread = threading.get_ident()
    before, gpu.current[thread] = gpu.current.get(thread), stream
    try:
        yield
    finally:
        gpu.current[thread] = before


def synchronize(device=None):
    for stream in gpu.streams:
        stream.synchronize()


def sleep(seconds):
    is_main = threading.current_thread() is threading.main_thread()
    gpu.host_waits += is_main
    if is_main or gpu.runs_freely:
        for stream in list(gpu.streams):
            stream.run()
    _sleep(seconds)


class Memory:
    def __init__(self, size):
        self.bytes = torch.full((max(size, 1),), POISON, dtype=torch.uint8).untyped_storage()
        self.uses = {}  # by stream, then by bytes and kind: the latest, with its name

    def use(self, name, tensor, stream, is_write):
        first, item = tensor.storage_offset(), tensor.element_size()
        start, stop = first * item, (first + _span(tensor.shape, tensor.stride())) * item
        for other in self.uses.keys() - {stream}:
            for (begin, end, wrote), (count, earlier) in self.uses[other].items():
                is_shared = begin < stop and start < end and (wrote or is_write)
                if is_shared and count > stream.clock[other]:
                    gpu.faults.append(f"{name} is not ordered after {earlier}")
        self.uses.setdefault(stream, {})[start, stop, is_write] = stream.clock[stream], name


def _span(shape, strides):
    return 0 if 0 in shape else 1 + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))


def _allocate(shape, strides, dtype, into=None):
    if not current_stream().is_capturing:
        gpu.forbid_in_capture("an allocation")
    memory = Memory(size := _span(shape, strides) * dtype.itemsize)
    _memories[address := memory.bytes.data_ptr()] = memory
    if gpu.graph is not None:
        gpu.graph.memories.append(memory.bytes)
    storage = torch._C._construct_storage_from_data_pointer(address, _BACKEND, size)
    tensor = torch._C._acc.create_empty_tensor((0,), dtype) if into is None else into
    return _aten.set_.source_Storage_storage_offset.redispatch(
        _ON_CPU, tensor, storage, 0, shape, strides
    )


def _allocate_like(tensor, into=None):
    return _allocate(tensor.shape, tensor.stride(), tensor.dtype, into)


def bytes_of(tensor):
    """A host tensor over the same memory, for the work on a stream."""
    if tensor.is_cpu:
        return tensor.detach()
    memory = _memories[tensor.untyped_storage().data_ptr()].bytes
    where = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype).set_(memory, *where)


def pin(tensor):
    gpu.forbid_in_capture("a pinned allocation")
    _pinned[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
    return tensor


def _is_pinned(tensor):
    return tensor.untyped_storage().data_ptr() in _pinned


def _pinning(factory):
    def make(*args, pin_memory=False, **kwargs):
        made = factory(*args, **kwargs)
        return pin(made) if pin_memory else made

    return make


@locked
def _copy(target, source, non_blocking=False):
    to, given = bytes_of(target), bytes_of(source)
    if source.is_cpu and not _is_pinned(source):
        given = given.clone()
    current_stream().launch("copy_", partial(to.copy_, given), [given], [to])
    if target.is_cpu and not (non_blocking and _is_pinned(target)):
        current_stream().synchronize()
    return target


@locked
def _to_copy(source, *, dtype=None, device=None, non_blocking=False, **_):
    like = torch.empty_like(bytes_of(source), dtype=dtype)
    if device is None or device.type != "cpu":
        return _copy(_allocate_like(like), source)
    ctypes.memset(like.data_ptr(), POISON, like.nbytes)
    return _copy(pin(like) if non_blocking else like, source, non_blocking)


@locked
def _run(op, *args, **kwargs):
    """Any other op. A run on zeros gives the shapes of its results."""
    name = op.overloadpacket.__name__
    if op.is_view or name == "set_":
        return op.redispatch(_ON_CPU, *args, **kwargs)
    if name == "resize_":
        like = torch.empty(args[1], dtype=args[0].dtype)
        return args[0] if like.shape == args[0].shape else _allocate_like(like, args[0])
    if "device" in kwargs:
        kwargs["device"] = "cpu"
    if name in ("empty", "empty_strided"):
        return _allocate_like(op(*args, **kwargs))
    args = [*map(_as_tensor, op._schema.arguments, args)]
    given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
    changed = [
        each for each in op._schema.arguments if each.alias_info and each.alias_info.is_write
    ]
    written = tree_leaves([given[each.name] for each in changed])
    is_unsized = any(each.is_out and not given[each.name].numel() for each in changed)
    needs_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags)
    if needs_values:
        current_stream().synchronize()
    result = (written[0] if len(written) == 1 else tuple(written)) if op._schema.returns else None
    if is_unsized or not written:
        trial = bytes_of if needs_values else lambda each: torch.zeros_like(bytes_of(each))
        trial_args, trial_kwargs = tree_map_only(torch.Tensor, trial, (args, kwargs))
        shaped = op(*trial_args, **trial_kwargs)
        for tensor, like in zip(written, tree_leaves(shaped), strict=False):
            _allocate_like(like, tensor)
        result = result if written else tree_map_only(torch.Tensor, _allocate_like, shaped)
    args, kwargs = tree_map_only(torch.Tensor, bytes_of, (args, kwargs))
    args = tree_map_only(torch.Tensor, _by_value, args)
    outputs = [bytes_of(each) for each in written or _tensors(result)]

    reads = _tensors((args, kwargs))
    # A CPU kernel may resize its `out` on the way.
    fresh = {each.name: kwargs[each.name].dtype for each in changed if each.is_out}

    def work():
        outs = {key: torch.empty(0, dtype=dtype) for key, dtype in fresh.items()}
        values = _tensors(op(*args, **kwargs | outs))
        for output, value in zip(outputs, values, strict=True) if fresh or not written else ():
            output.copy_(value)

    current_stream().launch(name, work, reads, outputs)
    return result


def as_kernel(name, function):
    """One launch for a function from a tensor to an int64 scalar."""

    @locked
    def launch(tensor, *args):
        if tensor.is_cpu:
            return function(tensor, *args)
        result = _allocate((), (), torch.int64)
        given, to = bytes_of(tensor), bytes_of(result)
        current_stream().launch(name, lambda: to.copy_(function(given, *args)), [given], [to])
        return result

    return launch


def _as_tensor(argument, value):
    """A number that C++ had wrapped in a tensor reaches Python bare."""
    is_bare = str(argument.type) == "Tensor" and isinstance(value, int | float)
    return (
        torch.as_tensor(value, dtype=torch.float64 if type(value) is float else None)
        if is_bare
        else value
    )


def _by_value(tensor):
    """A kernel takes a host scalar as it is at the launch."""
    return tensor if tensor.untyped_storage().data_ptr() in _memories else tensor.clone()


def _tensors(value):
    return [each for each in tree_leaves(value) if isinstance(each, torch.Tensor)]


def install():
    _setup_privateuseone_for_python_backend("stand_in")
    gpu.reset()
    _kept.append(library := torch.library.Library("aten", "IMPL"))
    # Op by op: under a dispatch mode, PyTorch cannot find a fallback that is written in Python.
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("CPU"):
        packet, _, overload = name.removeprefix("aten::").partition(".")
        is_lacking = not torch._C._dispatch_has_computed_kernel_for_dispatch_key(name, _KEYS[0])
        if name.startswith("aten::") and is_lacking:
            op = getattr(getattr(_aten, packet), overload or "default")
            for key in _KEYS:
                library.impl(name, partial(_run, op), key)
    for key in _KEYS:
        library.impl("copy_", _copy, key)
        library.impl("_to_copy", _to_copy, key)
    real_device = torch._C.TensorBase.device.__get__
    torch.Tensor.is_cuda = property(lambda tensor: real_device(tensor).type == "stand_in")
    torch.Tensor.device = property(lambda tensor: DEVICE if tensor.is_cuda else real_device(tensor))
    torch.Tensor.record_stream = lambda *_: None  # no memory is ever reused
    torch.Tensor.is_pinned = _is_pinned
    torch.Tensor.pin_memory = lambda tensor: pin(tensor.clone())
    torch.zeros, torch.tensor = _pinning(torch.zeros), _pinning(torch.tensor)
    time.sleep = sleep
    sys.modules["triton"] = None
    vars(torch.cuda).update(
        Stream=Stream,
        Event=Event,
        CUDAGraph=Graph,
        graph=capture,
        stream=on_stream,
        current_stream=current_stream,
        default_stream=lambda device=None: gpu.default,
        synchronize=synchronize,
        is_current_stream_capturing=lambda: current_stream().is_capturing,
        memory_snapshot=memory_snapshot,
        memory_reserved=lambda device=None: 1,
        device=contextlib.nullcontext,
        current_device=lambda: 0,
        device_count=lambda: 1,
        is_initialized=lambda: True,
        _lazy_init=lambda: None,
        default_generators=(torch.Generator(),),
        get_device_properties=lambda device=None: SimpleNamespace(name="stand-in"),
    )
