"""Records each launch that bypasses the dispatcher as one op."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import starmap
from typing import Any

import torch

from tracetui.trace.records import Kind, Level, Role
from tracetui.trace.vocabulary import SlotName, numbered

from ...buffer.records import OpenRecord, OpenSlot
from ...core.patches import Function
from ...core.session import Session, guarded
from ...sources import source_line
from ...tensors.leaves import leaves
from ...tensors.op_facts import OpFacts
from ...tensors.provenance import Owner
from ...tensors.slots import describe, is_dense, read_value
from ...torch_compat import eager as private
from ..ops.probe import OpCapture


@dataclass(frozen=True)
class KernelArgument:
    """One argument of a kernel, and whether the kernel reads and writes it."""

    name: str
    value: object
    is_read: bool = True
    is_written: bool = False

    def tensors(self) -> list[tuple[str, torch.Tensor]]:
        found = leaves(self.name, self.value)
        return [(name, leaf) for name, leaf in found if isinstance(leaf, torch.Tensor)]


@dataclass
class KernelCall:
    """What is about to be launched."""

    name: str
    arguments: list[KernelArgument]
    owner: Owner | None = None
    source: str | None = None
    returns_results: bool = False
    is_pure: bool = False  # it does nothing but write its arguments, so --replay may run it twice
    launch_settings: Callable[[], dict[str, object]] = field(default=dict)  # asked afterwards


Describe = Callable[[], KernelCall | None]  # called only if the launch is recorded


@dataclass
class _RunningKernel:
    launch: KernelCall
    record: OpenRecord | None
    scope: contextlib.ExitStack
    check_replay: Callable[[OpenRecord], None] | None


class GraphOutputs:
    """Links a tensor to the graph that made it, also at the level where ops are not followed."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._made: weakref.WeakKeyDictionary[object, dict[tuple[int, int, int], int]]
        self._made = weakref.WeakKeyDictionary()
        self._unreadable: weakref.WeakSet[object] = weakref.WeakSet()

    def add(self, outputs: list[tuple[torch.Tensor, OpenSlot]], *, is_opaque: bool) -> None:
        # Where the graph's kernels were recorded, they remain the writers.
        reader = self._session.reader
        outputs = [(tensor, slot) for tensor, slot in outputs if is_dense(tensor)]
        for tensor, _ in outputs:
            self._made.pop(tensor.untyped_storage(), None)
            self._unreadable.discard(tensor.untyped_storage())
        for tensor, slot in outputs:
            storage, is_unread = tensor.untyped_storage(), slot.site.role is Role.UNREAD
            if is_unread:
                self._unreadable.add(storage)
            if reader.follows_ops:
                if is_opaque:
                    reader.writers.wrote(tensor, slot, scratch=is_unread)
            elif not is_unread and not tensor.is_inference():  # which has no version
                self._made.setdefault(storage, {})[_identity(tensor)] = slot.id
        reader.find_writer = self._writer

    def is_unreadable(self, tensor: torch.Tensor) -> bool:
        return is_dense(tensor) and tensor.untyped_storage() in self._unreadable

    def _writer(self, tensor: torch.Tensor) -> int:
        return self._made.get(tensor.untyped_storage(), {}).get(_identity(tensor), 0)


def _identity(tensor: torch.Tensor) -> tuple[int, int, int]:
    # An op that changes the tensor afterwards is not seen, but it changes the version.
    return private.version(tensor), int(tensor.storage_offset()), tensor.numel()


class KernelRecorder:
    """Runs a kernel between a read of its inputs and a read of what it wrote."""

    def __init__(self, session: Session, ops: OpCapture | None) -> None:
        self.session = session
        self.graph_depth = 0  # of compiled graphs, whose own CUDA graphs are not the user's
        self.graph_outputs = GraphOutputs(session)
        self._ops = ops
        self._forward = session.loop.timelines.here()  # a GPU's backward pass has its own threads

    def call(
        self, describe_call: Describe, kernel: Function, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        started = self._begin(describe_call, partial(kernel, **kwargs), args)
        if started is None:
            return kernel(*args, **kwargs)
        try:
            result = kernel(*args, **kwargs)
        finally:
            self.leave(started.scope)
        self._end(started, result)
        return result

    private.hide_from_dynamo(call.__code__, callees_too=False)

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        """Record no ops or kernels inside."""
        loop = self.session.loop
        if loop.ops_muted or not loop.on_training_thread():
            yield
            return
        loop.mute_ops(True)
        try:
            yield
        finally:
            loop.mute_ops(False)

    def profiled(self, record: OpenRecord | None) -> contextlib.AbstractContextManager[None]:
        """A block whose device kernels belong to this record."""
        if self._ops is None or record is None:
            return contextlib.nullcontext()
        return self._ops.launches.around(record)

    def locate(self, name: str, level: Level) -> OpenRecord:
        """An op of the module that is running, or whose backward pass is."""
        loop, call = self.session.loop, self.session.loop.call
        record = OpenRecord(Kind.OP, loop.phase, level, name, nested=loop.is_nested)
        if not loop.backward_depth:
            self._forward = loop.timelines.here()
        elif call is None and (node := private.current_node()) is not None:
            call = self._forward.calls.at(node)
        if call is not None:
            record.model, record.module = call.model, call.module
        record.source = source_line()
        return record

    @guarded
    def _begin(self, describe_call: Describe, kernel: Function, args: Any) -> _RunningKernel | None:
        session, loop = self.session, self.session.loop
        # Ops are muted during another launch, whose inside belongs to it.
        if not session.reader.follows_ops or loop.ops_muted or not loop.on_training_thread():
            return None
        if private.is_tracing() or (launch := describe_call()) is None:
            return None
        record = self.locate(launch.name, Level.KERNEL)
        # `only` follows the module that runs, as it does for the ops around this one.
        is_wanted = session.wants(record.module, Level.KERNEL)
        record.model, record.module = launch.owner or (record.model, record.module)
        record.source = launch.source or record.source
        if is_wanted:
            self._read_inputs(launch, record)
        with contextlib.ExitStack() as scope:
            scope.enter_context(self.muted())
            if not is_wanted:
                return _RunningKernel(launch, None, scope.pop_all(), None)
            check = self._run_on_copies(launch, kernel, args)
            scope.enter_context(self.profiled(record))
            return _RunningKernel(launch, record, scope.pop_all(), check)

    def _run_on_copies(
        self, launch: KernelCall, kernel: Function, args: Any
    ) -> Callable[[OpenRecord], None] | None:
        """Under --replay, run the kernel on copies. Returns what compares the real results."""
        replayer = self._ops.replayer if self._ops else None
        if replayer is None or self.session.steps.in_setup:
            return None
        tensors = {id(each.value): each for each in launch.arguments if each.tensors()}
        written = {id(each.value) for each in launch.arguments if each.is_written}
        named = [(tensors[id(each)].name if id(each) in tensors else "", each) for each in args]
        targets = frozenset(name for name, value in named if name and id(value) in written)
        facts = OpFacts(launch.name, written=targets)
        first_run = None
        # Memory behind a descriptor would not be copied, and so would be written twice.
        if launch.is_pure and tensors.keys() <= set(map(id, args)):
            first_run = replayer.run_on_copies(
                None, lambda copies, _: kernel(*copies), facts, named, len(named)
            )
        if first_run is None:
            replayer.skip(launch.name)
            return None
        return lambda record: replayer.check(first_run, record, facts, named, None)

    def _read_inputs(self, launch: KernelCall, record: OpenRecord) -> None:
        reader = self.session.reader
        for argument in launch.arguments:
            tensors = argument.tensors()
            if not tensors and argument.value is not None:
                record.inputs.append(read_value(argument.name, argument.value))
            for name, tensor in tensors:
                if argument.is_read and not reader.writers.is_scratch(tensor):
                    record.inputs += reader.tensor(name, tensor)
                elif not argument.is_written:
                    record.inputs.append(describe(name, tensor))
                    record.inputs[-1].writer = reader.writers.last(tensor)

    def leave(self, scope: contextlib.ExitStack) -> None:
        # Not `guarded`: the scope must close even if recording has stopped inside it.
        try:
            scope.close()
        except Exception as error:
            self.session.fail(error)

    private.hide_from_dynamo(leave.__code__, callees_too=True)

    @guarded
    def _end(self, started: _RunningKernel, result: object) -> None:
        launch, record, reader = started.launch, started.record, self.session.reader
        results = result if isinstance(result, tuple | list) else (result,)
        returned = enumerate(results if launch.returns_results else ())
        written = [KernelArgument(numbered(SlotName.OUTPUT, at), each) for at, each in returned]
        written += [argument for argument in launch.arguments if argument.is_written]
        done = set()
        for name, tensor in (each for argument in written for each in argument.tensors()):
            if id(tensor) in done:
                continue
            done.add(id(tensor))
            slots = [] if record is None else reader.unlinked(name, tensor)
            if is_dense(tensor):
                reader.writers.wrote(tensor, slots[0] if slots else None)
            if record is not None:
                record.outputs += slots
        if record is not None:
            record.inputs += starmap(read_value, launch.launch_settings().items())
            if started.check_replay:
                started.check_replay(record)
            self.session.add(record)
