"""Each run of a graph that Inductor compiled, by what goes in and what comes out."""

import contextlib
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tracetui.trace.metadata import CaveatKind
from tracetui.trace.records import Level, Phase

from ...buffer.entries import Entry, Reading
from ...core.patches import Function
from ...core.session import guarded
from ...fingerprint import context
from ...tensors.reading import describe, read_value
from ...torch_compat import inductor as private
from ...torch_compat.eager import hide_from_dynamo, is_tracing, next_sequence_number
from ...torch_compat.features import GRAPHS
from .generated import GeneratedKernels
from .launcher import Launcher
from .program import Holds, Program
from .results import Results
from .updates import CompiledUpdates

NAME = "compiled graph"
INSIDE = "the inside of compiled graphs, whose kernels `--level kernel` records"
CPP_WRAPPER = "the kernels of graphs compiled with `cpp_wrapper`"
CUDA_GRAPHS = "the kernels of compiled graphs that run as CUDA graphs"

_UNREADABLE = (Holds.NOTHING, Holds.LEFTOVERS, Holds.SCRATCH)


@dataclass
class _Running:
    entry: Entry | None
    program: Program
    mutated: list[tuple[str, object]]
    is_opaque: bool
    scope: contextlib.ExitStack


class GraphCapture:
    def __init__(
        self,
        launcher: Launcher,
        kernels: GeneratedKernels,
        updates: CompiledUpdates,
        results: Results,
    ) -> None:
        self.session = launcher.session
        self._launcher = launcher
        self._kernels = kernels
        self._updates = updates
        self._results = results
        self._programs: dict[str, Program] = {}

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
    def _begin(self, graph: Any, inputs: Sequence[object]) -> _Running | None:
        session = self.session
        if not session.on_training_thread() or session.in_loader or is_tracing():
            return None
        is_loose = session.call is None and not session.backward_depth
        if is_loose and private.saves_for_backward(graph):  # the model is called inside it
            session.work_begins()
            session.phase = Phase.FORWARD
        if session.steps.level is Level.STEP:
            return None

        entry = self._launcher.locate(NAME, Level.LAYER)
        is_wanted = session.wants(entry.module, Level.LAYER)
        program = self._program(graph)
        hidden = self._why_hidden(graph)
        if is_wanted:
            entry.inputs = self._read_inputs(inputs)
            if program.is_random:
                entry.inputs.append(context.generator_state("rng", context.default_generators()))
            if hidden:
                session.sink.caveat(CaveatKind.UNSEEN, hidden)
        if session.observer.follows_ops and private.saves_for_backward(graph):
            # One node stands for the whole backward graph, whose ops have lines of their own.
            session.timelines.here().sources.note(next_sequence_number() - 1, None)
        # The graph frees its inputs as it goes, so only those that it changes are held.
        mutated = [(f"input {at}", inputs[at]) for at in private.mutated_inputs(graph)]
        with contextlib.ExitStack() as scope:
            self._launcher.graph_depth += 1
            scope.callback(self._graph_left)
            if hidden is None:
                scope.enter_context(self._kernels.watching(graph, program, inputs))
            else:
                # A digest made during warm-up would be allocated in the CUDA graph's own pool.
                scope.enter_context(self._launcher.muted())
                if is_wanted:
                    scope.enter_context(session.launches.around(entry))
            wanted = entry if is_wanted else None
            return _Running(wanted, program, mutated, hidden is not None, scope.pop_all())

    def _graph_left(self) -> None:
        self._launcher.graph_depth -= 1

    def _program(self, graph: Any) -> Program:
        key = private.graph_key(graph)
        if key not in self._programs:
            self._programs[key] = Program(private.graph_source(graph), private.stack_traces(graph))
        return self._programs[key]

    def _why_hidden(self, graph: Any) -> str | None:
        if self.session.steps.level < Level.KERNEL:
            return INSIDE
        if private.uses_cuda_graphs(graph):
            return CUDA_GRAPHS
        return CPP_WRAPPER if private.has_cpp_wrapper(graph) else None

    def _read_inputs(self, inputs: Sequence[object]) -> list[Reading]:
        observer = self.session.observer
        readings = []
        for at, value in enumerate(inputs):
            name = f"input {at}"
            if not isinstance(value, torch.Tensor):
                readings.append(read_value(name, value))
            elif self._results.is_unreadable(value):
                readings.append(describe(name, value))
            else:
                readings += observer.tensor(name, value)
        return readings

    def _leave(self, running: _Running | None) -> None:
        try:
            if running is not None:
                running.scope.close()
        except Exception as error:
            self.session.fail(error)

    hide_from_dynamo(_leave.__code__, callees_too=True)

    @guarded
    def _end(self, graph: Any, running: _Running, outputs: Sequence[object]) -> None:
        entry, observer = running.entry, self.session.observer
        saves = private.saves_for_backward(graph)
        holds = running.program.returned
        if len(holds) != len(outputs):  # a saved tensor of unknown making may hold anything
            holds = [Holds.SCRATCH if saves and at else Holds.VALUE for at in range(len(outputs))]
        results = [(f"output {at}", each, holds[at]) for at, each in enumerate(outputs)]
        results += [(name, value, Holds.VALUE) for name, value in running.mutated]
        made = []
        for name, value, held in results:
            if not isinstance(value, torch.Tensor) or held is Holds.INPUT:
                continue
            if entry is None or held in _UNREADABLE or (held is Holds.FOREIGN and saves):
                readings = [describe(name, value)]
            else:
                readings = observer.untraced(name, value)
            made += [(value, reading) for reading in readings[:1]]
            if entry is not None:
                entry.outputs += readings
        if entry is not None:
            self._results.made(made, is_opaque=running.is_opaque)
            self.session.add(entry)
        elif running.is_opaque and observer.follows_ops:
            for tensor, _ in made:
                observer.writers.wrote(tensor, None)
