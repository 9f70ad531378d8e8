"""The probe for compiled code: each run of a graph, by what goes in and what comes out."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tracetui.trace.metadata import CaveatKind
from tracetui.trace.records import Level
from tracetui.trace.vocabulary import RecordName, SlotName, numbered

from ...buffer.records import OpenRecord, OpenSlot
from ...buffer.step_buffer import StepBuffer
from ...core.listeners import Listener
from ...core.patches import Function
from ...core.session import Session, guarded
from ...core.updates import UpdateRecorder
from ...fingerprint.context import default_generators, generator_state
from ...tensors.slots import describe, read_value
from ...torch_compat import inductor as private
from ...torch_compat.eager import MODES_ALLOW_COMPILING, is_tracing, next_sequence_number
from ...torch_compat.features import GRAPHS
from ..ops.mode_effects import RECOMPILED
from ..ops.probe import OpCapture
from .cuda_graphs import CudaGraphCapture
from .generated_module import BufferContent, GeneratedModule
from .kernel_records import KernelRecorder
from .kernels import CustomKernels, GeneratedKernels
from .updates import CompiledUpdates

INSIDE = "the inside of compiled graphs, whose kernels `--level kernel` records"
CPP_WRAPPER = "the kernels of graphs compiled with `cpp_wrapper`"
CUDA_GRAPHS = "the kernels of compiled graphs that run as CUDA graphs"


@dataclass
class _RunningGraph:
    record: OpenRecord | None
    code: GeneratedModule
    mutated: dict[int, object]  # inputs, by position
    is_opaque: bool
    scope: contextlib.ExitStack


class CompiledCapture(Listener):
    """Records each run of a graph as one op, and installs the kernel hooks that the level needs."""

    def __init__(self, session: Session, updates: UpdateRecorder, ops: OpCapture | None) -> None:
        self.session = session
        self._recorder = KernelRecorder(session, ops)
        self._kernels = GeneratedKernels(self._recorder)
        self._updates = CompiledUpdates(updates)
        self._modules_by_key: dict[str, GeneratedModule] = {}
        self._graph_count = 0

    def install(self) -> None:
        patches = self.session.patches
        # At every level, since a graph may be where a step begins or ends.
        patches.add("check for compiled updates", self._updates.report_if_none_found)
        patches.wrap_on_import(*private.GRAPH, "__call__", self._wrap)

    def install_cuda_graphs(self) -> None:
        CudaGraphCapture(self._recorder).install()

    def install_kernels(self) -> None:
        session, patches = self.session, self.session.patches
        self._graph_count = private.compiled_graphs()
        patches.wrap_on_import(*private.GENERATED_TRITON, "run", self._kernels.wrap_triton)
        CustomKernels(self._recorder).install()
        if not MODES_ALLOW_COMPILING:
            session.listen(self)

    def before_write(self, step: int, part: StepBuffer) -> None:
        # In torch 2.6 a dispatch mode fails Dynamo's guards, and stays on as it recompiles.
        before, self._graph_count = self._graph_count, private.compiled_graphs()
        if (
            self._graph_count > before
            and self.session.steps.schedule.level_at(step) is Level.KERNEL
        ):
            self.session.sink.caveat(CaveatKind.PERTURBED, RECOMPILED)

    def _wrap(self, original: Function) -> Function:
        if not GRAPHS.is_on():
            return original

        def run_graph(graph: Any, inputs: Any) -> Any:
            # The frame is not kept in a local: that cycle would hold the graph's tensors.
            updaters = self._updates.graph_begins(graph, inputs, sys._getframe())
            running = self._begin(graph, inputs)
            try:
                outputs = original(graph, inputs)
            finally:
                if running is not None:
                    self._recorder.leave(running.scope)
            if running is not None:
                self._end(graph, running, outputs)
            if updaters:
                self._updates.graph_ended(updaters, sys._getframe())
            return outputs

        return run_graph

    @guarded
    def _begin(self, graph: Any, inputs: Sequence[object]) -> _RunningGraph | None:
        session, loop = self.session, self.session.loop
        if not loop.on_training_thread() or loop.is_suspended or is_tracing():
            return None
        saves = private.saves_for_backward(graph)
        if saves and not loop.is_nested:  # the model is called inside the graph
            session.work_begins()
            loop.begin_forward()
        if session.steps.level is Level.STEP:
            return None

        record = self._recorder.locate(RecordName.COMPILED_GRAPH, Level.LAYER)
        is_wanted = session.wants(record.module, Level.LAYER)
        code = self._generated_module(graph)
        unrecorded = self._unrecorded_kernels(graph)
        if is_wanted:
            record.inputs = self._read_inputs(inputs)
            if code.is_random:
                record.inputs.append(generator_state(SlotName.RNG, default_generators()))
            if unrecorded:
                session.sink.caveat(CaveatKind.UNSEEN, unrecorded)
        if session.reader.follows_ops and saves:
            # One node stands for the whole backward graph, whose ops have lines of their own.
            loop.timelines.here().sources.note(next_sequence_number() - 1, None)
        # The graph frees its inputs as it goes, so only those that it changes are held.
        mutated = {at: inputs[at] for at in private.mutated_inputs(graph)}
        wanted = record if is_wanted else None
        with contextlib.ExitStack() as scope:
            self._recorder.graph_depth += 1
            scope.callback(self._graph_left)
            if unrecorded is None:
                scope.enter_context(self._kernels.watching(graph, code, inputs))
            else:
                # A digest made during warm-up would be allocated in the CUDA graph's own pool.
                scope.enter_context(self._recorder.muted())
                scope.enter_context(self._recorder.profiled(wanted))
            return _RunningGraph(wanted, code, mutated, unrecorded is not None, scope.pop_all())

    def _graph_left(self) -> None:
        self._recorder.graph_depth -= 1

    def _generated_module(self, graph: Any) -> GeneratedModule:
        key = private.graph_key(graph)
        if key not in self._modules_by_key:
            self._modules_by_key[key] = GeneratedModule(*private.source_and_stacks(graph))
        return self._modules_by_key[key]

    def _unrecorded_kernels(self, graph: Any) -> str | None:
        if self.session.steps.level < Level.KERNEL:
            return INSIDE
        if private.uses_cuda_graphs(graph):
            return CUDA_GRAPHS
        return CPP_WRAPPER if private.has_cpp_wrapper(graph) else None

    def _read_inputs(self, inputs: Sequence[object]) -> list[OpenSlot]:
        reader = self.session.reader
        slots = []
        for at, value in enumerate(inputs):
            name = numbered(SlotName.INPUT, at)
            if not isinstance(value, torch.Tensor):
                slots.append(read_value(name, value))
            elif self._recorder.graph_outputs.is_unreadable(value):
                slots.append(describe(name, value))
            else:
                slots += reader.tensor(name, value)
        return slots

    @guarded
    def _end(self, graph: Any, running: _RunningGraph, outputs: Sequence[object]) -> None:
        record, reader = running.record, self.session.reader
        made = []
        for name, value, is_readable in _results(graph, running, outputs):
            if not isinstance(value, torch.Tensor):
                continue
            is_read = is_readable and record is not None
            slots = reader.unlinked(name, value) if is_read else [describe(name, value)]
            made += [(value, slot) for slot in slots[:1]]
            if record is not None:
                record.outputs += slots
        if record is not None:
            self._recorder.graph_outputs.add(made, is_opaque=running.is_opaque)
            self.session.add(record)
        elif running.is_opaque and reader.follows_ops:
            for tensor, _ in made:
                reader.writers.wrote(tensor, None)


def _results(
    graph: Any, running: _RunningGraph, outputs: Sequence[object]
) -> Iterator[tuple[str, object, bool]]:
    """What the graph made or changed, each with its name and whether all its bytes are defined."""
    saves, contents = private.saves_for_backward(graph), running.code.returned
    for at, output in enumerate(outputs):
        name = numbered(SlotName.OUTPUT, at)
        if len(contents) != len(outputs):  # a saved tensor of unknown origin may hold anything
            yield name, output, not (saves and at)
        elif contents[at] is BufferContent.FROM_CUSTOM_OP:
            yield name, output, not saves
        elif contents[at] is not BufferContent.INPUT:
            yield name, output, contents[at] is BufferContent.VALUE
    for at, value in running.mutated.items():
        yield numbered(SlotName.INPUT, at), value, True
