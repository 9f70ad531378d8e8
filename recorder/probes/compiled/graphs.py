"""Each run of a graph that Inductor compiled, by what goes in and what comes out."""

import contextlib
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tracetui.trace.metadata import CaveatKind
from tracetui.trace.records import Level, Phase
from tracetui.trace.vocabulary import (
    RecordName,
    SlotName,
    numbered,
)

from ...buffer.records import OpenRecord, OpenSlot
from ...core.patches import Function
from ...core.session import guarded
from ...fingerprint import context
from ...tensors.reading import describe, read_value
from ...torch_compat import inductor as private
from ...torch_compat.eager import hide_from_dynamo, is_tracing, next_sequence_number
from ...torch_compat.features import GRAPHS
from .generated import GeneratedKernels
from .generated_module import BufferContent, GeneratedModule
from .kernel_records import KernelRecorder
from .results import Results
from .updates import CompiledUpdates

INSIDE = "the inside of compiled graphs, whose kernels `--level kernel` records"
CPP_WRAPPER = "the kernels of graphs compiled with `cpp_wrapper`"
CUDA_GRAPHS = "the kernels of compiled graphs that run as CUDA graphs"

_UNREADABLE = (BufferContent.UNINITIALISED, BufferContent.REUSED, BufferContent.SCRATCH)


@dataclass
class _RunningGraph:
    entry: OpenRecord | None
    program: GeneratedModule
    mutated: list[tuple[str, object]]
    is_opaque: bool
    scope: contextlib.ExitStack


class GraphCapture:
    def __init__(
        self,
        kernel_recorder: KernelRecorder,
        kernels: GeneratedKernels,
        updates: CompiledUpdates,
        results: Results,
    ) -> None:
        self.session = kernel_recorder.session
        self._kernel_recorder = kernel_recorder
        self._kernels = kernels
        self._updates = updates
        self._results = results
        self._programs: dict[str, GeneratedModule] = {}

    def wrap(self, original: Function) -> Function:
        if not GRAPHS.is_on():
            return original

        def run_graph(graph: Any, inputs: Any) -> Any:
            # The frame is not kept in a local: that cycle would hold the graph's tensors.
            optimizers = self._updates.graph_begins(graph, inputs, sys._getframe())
            running = self._begin(graph, inputs)
            try:
                outputs = original(graph, inputs)
            finally:
                self._leave(running)
            if running is not None:
                self._end(graph, running, outputs)
            if optimizers:
                self._updates.graph_ended(optimizers, sys._getframe())
            return outputs

        return run_graph

    @guarded
    def _begin(self, graph: Any, inputs: Sequence[object]) -> _RunningGraph | None:
        session = self.session
        if not session.on_training_thread() or session.in_loader or is_tracing():
            return None
        is_outermost = session.call is None and not session.backward_depth
        if is_outermost and private.saves_for_backward(graph):  # the model is called inside it
            session.work_begins()
            session.phase = Phase.FORWARD
        if session.steps.level is Level.STEP:
            return None

        entry = self._kernel_recorder.locate(RecordName.COMPILED_GRAPH, Level.LAYER)
        is_wanted = session.wants(entry.module, Level.LAYER)
        program = self._program(graph)
        hidden = self._why_hidden(graph)
        if is_wanted:
            entry.inputs = self._read_inputs(inputs)
            if program.is_random:
                entry.inputs.append(
                    context.generator_state(SlotName.RNG, context.default_generators())
                )
            if hidden:
                session.sink.caveat(CaveatKind.UNSEEN, hidden)
        if session.reader.follows_ops and private.saves_for_backward(graph):
            # One node stands for the whole backward graph, whose ops have lines of their own.
            session.timelines.here().sources.note(next_sequence_number() - 1, None)
        # The graph frees its inputs as it goes, so only those that it changes are held.
        mutated = [
            (numbered(SlotName.INPUT, at), inputs[at]) for at in private.mutated_inputs(graph)
        ]
        with contextlib.ExitStack() as scope:
            self._kernel_recorder.graph_depth += 1
            scope.callback(self._graph_left)
            if hidden is None:
                scope.enter_context(self._kernels.watching(graph, program, inputs))
            else:
                # A digest made during warm-up would be allocated in the CUDA graph's own pool.
                scope.enter_context(self._kernel_recorder.muted())
                if is_wanted:
                    scope.enter_context(session.launches.around(entry))
            wanted = entry if is_wanted else None
            return _RunningGraph(wanted, program, mutated, hidden is not None, scope.pop_all())

    def _graph_left(self) -> None:
        self._kernel_recorder.graph_depth -= 1

    def _program(self, graph: Any) -> GeneratedModule:
        key = private.graph_key(graph)
        if key not in self._programs:
            self._programs[key] = GeneratedModule(
                private.graph_source(graph), private.stack_traces(graph)
            )
        return self._programs[key]

    def _why_hidden(self, graph: Any) -> str | None:
        if self.session.steps.level < Level.KERNEL:
            return INSIDE
        if private.uses_cuda_graphs(graph):
            return CUDA_GRAPHS
        return CPP_WRAPPER if private.has_cpp_wrapper(graph) else None

    def _read_inputs(self, inputs: Sequence[object]) -> list[OpenSlot]:
        reader = self.session.reader
        readings = []
        for at, value in enumerate(inputs):
            name = numbered(SlotName.INPUT, at)
            if not isinstance(value, torch.Tensor):
                readings.append(read_value(name, value))
            elif self._results.is_unreadable(value):
                readings.append(describe(name, value))
            else:
                readings += reader.tensor(name, value)
        return readings

    def _leave(self, running: _RunningGraph | None) -> None:
        try:
            if running is not None:
                running.scope.close()
        except Exception as error:
            self.session.fail(error)

    hide_from_dynamo(_leave.__code__, callees_too=True)

    @guarded
    def _end(self, graph: Any, running: _RunningGraph, outputs: Sequence[object]) -> None:
        entry, reader = running.entry, self.session.reader
        saves = private.saves_for_backward(graph)
        contents = running.program.returned
        if len(contents) != len(outputs):  # a saved tensor of unknown origin may hold anything
            contents = [
                BufferContent.SCRATCH if saves and at else BufferContent.VALUE
                for at in range(len(outputs))
            ]
        results = [
            (numbered(SlotName.OUTPUT, at), each, contents[at]) for at, each in enumerate(outputs)
        ]
        results += [(name, value, BufferContent.VALUE) for name, value in running.mutated]
        made = []
        for name, value, content in results:
            if not isinstance(value, torch.Tensor) or content is BufferContent.INPUT:
                continue
            if (
                entry is None
                or content in _UNREADABLE
                or (content is BufferContent.FROM_CUSTOM_OP and saves)
            ):
                readings = [describe(name, value)]
            else:
                readings = reader.unlinked(name, value)
            made += [(value, reading) for reading in readings[:1]]
            if entry is not None:
                entry.outputs += readings
        if entry is not None:
            self._results.made(made, is_opaque=running.is_opaque)
            self.session.add(entry)
        elif running.is_opaque and reader.follows_ops:
            for tensor, _ in made:
                reader.writers.wrote(tensor, None)
