"""Optimizer steps that run inside compiled graphs."""

from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch

from tracetui.trace.metadata import CaveatCode, CaveatKind

from ...adapters.torch_optim import live_updaters
from ...core.session import guarded
from ...core.updates import UpdateRecorder
from ...state.updater import Updater
from ...torch_compat import inductor as private

UNCOUNTED = "any optimizer step inside compiled code: none was found, so end steps with run.step()"


class CompiledUpdates:
    """Finds the optimizer steps that were compiled, whose hooks Dynamo traces away.

    A graph is an update if it changes parameters and is given their gradients.
    """

    def __init__(self, updates: UpdateRecorder) -> None:
        self.session = updates.session
        self._updates = updates
        self._known: list[Callable[[], Updater | None]] = []
        self._searched: set[str] = set()
        self._saw_graph = False

    @guarded
    def graph_begins(self, graph: Any, inputs: Sequence[object], frame: FrameType) -> list[Updater]:
        """Begins an update if the graph is one. Returns the optimizers that it steps."""
        session = self.session
        self._saw_graph = True
        mutated = private.mutated_inputs(graph)
        if not mutated or not session.loop.on_training_thread():
            return []
        session.loop.forget_failed_update()
        given = set(map(id, inputs))
        updated = {
            id(each)
            for each in (inputs[at] for at in mutated)
            if isinstance(each, torch.Tensor) and each.is_leaf and each.grad is not None
            if id(each.grad) in given
        }
        if not updated or session.loop.in_update:
            return []
        found = self._stepping(updated)
        if not found and private.graph_key(graph) not in self._searched:
            self._searched.add(private.graph_key(graph))
            self._known = [each.weak() for each in live_updaters()]
            found = self._stepping(updated)
        for updater in found:
            self._updates.begin(updater, frame)
        return found

    @guarded
    def graph_ended(self, updaters: list[Updater], frame: FrameType) -> None:
        self._updates.end(frame)
        for updater in updaters[1:]:
            self._updates.add_unread(updater)

    def _stepping(self, updated: set[int]) -> list[Updater]:
        # A step may be split into several graphs. The one with its first parameter counts.
        found: dict[int, Updater] = {}
        for updater in filter(None, (reference() for reference in self._known)):
            first = next((id(each) for each in updater.parameters() if each.grad is not None), 0)
            if first in updated:
                found.setdefault(first, updater)
        return list(found.values())

    def report_if_none_found(self) -> None:
        session = self.session
        ran_compiled = self._saw_graph or (session.loop.has_trained and private.compiled_graphs())
        steps = session.steps
        # Steps that were found by their changed weights need no note either.
        has_steps = self._updates.count or steps.is_manual or steps.written or steps.held_ends
        if ran_compiled and not has_steps:
            session.sink.caveat(CaveatKind.UNSEEN, UNCOUNTED, CaveatCode.COMPILED)
