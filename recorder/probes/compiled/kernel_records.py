"""Record a launch that the dispatcher never sees as one op."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from tracetui.trace.records import Kind, Level
from tracetui.trace.vocabulary import (
    SlotName,
    numbered,
)

from ...buffer.records import OpenRecord
from ...core.patches import Function
from ...core.session import Session, guarded
from ...sources import source_line
from ...tensors.leaves import leaves
from ...tensors.provenance import Owner
from ...tensors.reading import describe, is_dense, read_value
from ...torch_compat import eager as private
from ..ops.op_facts import OpFacts
from ..ops.probe import OpCapture


@dataclass(frozen=True)
class KernelArgument:
    name: str
    value: object
    is_read: bool = True
    is_written: bool = False

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name, leaf in leaves(self.name, self.value):
            if isinstance(leaf, torch.Tensor):
                yield name, leaf


@dataclass
class KernelCall:
    """What is about to be launched."""

    name: str
    arguments: list[KernelArgument]
    owner: Owner | None = None
    source: str | None = None
    returns_results: bool = False
    is_pure: bool = False  # it does nothing but write its arguments, so --replay may run it twice
    launch_settings: Callable[[], dict[str, object]] = field(
        default=dict
    )  # known only after the launch


@dataclass
class _RunningKernel:
    plan: KernelCall
    entry: OpenRecord | None
    running: contextlib.ExitStack
    check_replay: Callable[[OpenRecord], None]


class KernelRecorder:
    """Runs a kernel between a read of its inputs and a read of what it wrote."""

    def __init__(self, session: Session, ops: OpCapture | None) -> None:
        self.session = session
        self.graph_depth = 0  # of compiled graphs, whose own CUDA graphs are not the user's
        self._ops = ops
        self._forward = session.timelines.here()  # a GPU's backward pass has threads of its own

    def call(
        self,
        plan: Callable[[], KernelCall | None],
        kernel: Function,
        args: Any,
        kwargs: dict[str, Any],
    ) -> Any:
        started = self._begin(plan, partial(kernel, **kwargs), args)
        if started is None:
            return kernel(*args, **kwargs)
        try:
            result = kernel(*args, **kwargs)
        finally:
            self._leave(started)
        self._end(started, result)
        return result

    private.hide_from_dynamo(call.__code__, callees_too=False)

    @property
    def is_watching(self) -> bool:
        """Not during another launch, whose inside belongs to it."""
        ops, session = self._ops, self.session
        return (
            ops is not None
            and session.reader.follows_ops
            and not ops.muted
            and session.on_training_thread()
        )

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        if self._ops is None or self._ops.muted or not self.session.on_training_thread():
            yield
            return
        self._ops.muted = True
        try:
            yield
        finally:
            self._ops.muted = False

    def locate(self, name: str, level: Level) -> OpenRecord:
        """An op of the module that is running, or whose backward pass is."""
        session = self.session
        entry = OpenRecord(Kind.OP, session.phase, level, name)
        call = session.call
        entry.nested = call is not None or session.backward_depth > 0
        if not session.backward_depth:
            self._forward = session.timelines.here()
        elif call is None and (node := private.current_node()) is not None:
            call = self._forward.calls.at(node)
        if call is not None:
            entry.model, entry.module = call.model, call.module
        entry.source = source_line()
        return entry

    @guarded
    def _begin(
        self, make_plan: Callable[[], KernelCall | None], kernel: Function, args: Any
    ) -> _RunningKernel | None:
        session = self.session
        if not self.is_watching or private.is_tracing() or (plan := make_plan()) is None:
            return None
        entry = self.locate(plan.name, Level.KERNEL)
        # `only` follows the module that runs, as it does for the ops around this one.
        is_wanted = session.wants(entry.module, Level.KERNEL)
        entry.model, entry.module = plan.owner or (entry.model, entry.module)
        entry.source = plan.source or entry.source
        if is_wanted:
            self._read_inputs(plan, entry)
        with contextlib.ExitStack() as running:
            running.enter_context(self.muted())
            check = self._run_on_copies(plan, kernel, args) if is_wanted else _no_check
            if is_wanted:
                running.enter_context(session.launches.around(entry))
            return _RunningKernel(plan, entry if is_wanted else None, running.pop_all(), check)

    def _run_on_copies(
        self, plan: KernelCall, kernel: Function, args: Any
    ) -> Callable[[OpenRecord], None]:
        """Under --replay, run the kernel on copies. Returns what compares the real results."""
        replayer = self._ops.replayer if self._ops else None
        if replayer is None or self.session.steps.untouched:
            return _no_check
        tensors = {id(each.value): each for each in plan.arguments if list(each.tensors())}
        written = {id(each.value) for each in plan.arguments if each.is_written}
        named = [(tensors[id(each)].name if id(each) in tensors else "", each) for each in args]
        facts = OpFacts(plan.name, written=frozenset(n for n, v in named if n and id(v) in written))
        rehearsal = None
        # Memory behind a descriptor would not be copied, and so would be written twice.
        if plan.is_pure and tensors.keys() <= set(map(id, args)):
            rehearsal = replayer.rehearse(
                None, lambda copies, _: kernel(*copies), facts, named, len(named)
            )
        if rehearsal is None:
            replayer.skip(plan.name)
            return _no_check
        return lambda entry: replayer.check(rehearsal, entry, facts, named, None)

    def _read_inputs(self, plan: KernelCall, entry: OpenRecord) -> None:
        reader = self.session.reader
        for argument in plan.arguments:
            tensors = list(argument.tensors())
            if not tensors and argument.value is not None:
                entry.inputs.append(read_value(argument.name, argument.value))
            for name, tensor in tensors:
                if argument.is_read and not reader.writers.is_scratch(tensor):
                    entry.inputs += reader.tensor(name, tensor)
                elif not argument.is_written:
                    entry.inputs.append(describe(name, tensor))
                    entry.inputs[-1].writer = reader.writers.last(tensor)

    def _leave(self, started: _RunningKernel) -> None:
        try:
            started.running.close()
        except Exception as error:
            self.session.fail(error)

    private.hide_from_dynamo(_leave.__code__, callees_too=True)

    @guarded
    def _end(self, started: _RunningKernel, result: object) -> None:
        plan, entry, reader = started.plan, started.entry, self.session.reader
        results = result if isinstance(result, tuple | list) else (result,)
        written = [
            KernelArgument(numbered(SlotName.OUTPUT, at), each) for at, each in enumerate(results)
        ]
        written = written if plan.returns_results else []
        written += [argument for argument in plan.arguments if argument.is_written]
        done = set()
        for name, tensor in (each for argument in written for each in argument.tensors()):
            if id(tensor) in done:
                continue
            done.add(id(tensor))
            readings = [] if entry is None else reader.unlinked(name, tensor)
            if is_dense(tensor):
                reader.writers.wrote(tensor, readings[0] if readings else None)
            if entry is not None:
                entry.outputs += readings
        if entry is not None:
            entry.inputs += [
                read_value(name, value) for name, value in plan.launch_settings().items()
            ]
            started.check_replay(entry)
            self.session.add(entry)


def _no_check(entry: OpenRecord) -> None:
    """For a launch that was not replayed."""
