"""Optimizer steps that were compiled: Dynamo traces their hooks away, so the graph stands in."""

import gc
import weakref
from collections.abc import Sequence
from types import FrameType
from typing import Any

import torch

from tracetui.trace.metadata import CaveatKind

from ...core.session import Session, guarded
from ...torch_compat import inductor as private
from ..updates import UpdateCapture

UNCOUNTED = "any optimizer step inside compiled code: none was found, so end steps with run.step()"


class CompiledUpdates(UpdateCapture):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._known: list[weakref.ref[Any]] = []
        self._searched: set[str] = set()
        self._saw_graph = False

    def install(self) -> None:
        super().install()
        self.session.undo.append(self._explain_if_stepless)

    @guarded
    def graph_begins(self, graph: Any, inputs: Sequence[object], frame: FrameType) -> list[Any]:
        """Begins an update if the graph is one. Returns the optimizers that it steps."""
        session = self.session
        self._saw_graph = True
        mutated = private.mutated_inputs(graph)
        if not mutated or not session.on_training_thread():
            return []
        session.forget_failed_update()
        given = set(map(id, inputs))
        updated = {
            id(each)
            for each in (inputs[at] for at in mutated)
            if isinstance(each, torch.Tensor) and each.is_leaf and each.grad is not None
            if id(each.grad) in given
        }
        if not updated or session.in_update:
            return []
        found = self._stepping(updated)
        if not found and private.graph_key(graph) not in self._searched:
            self._searched.add(private.graph_key(graph))
            self._search()
            found = self._stepping(updated)
        for optimizer in found:
            self._before(optimizer, (optimizer,), {}, frame)
        return found

    @guarded
    def graph_ended(self, optimizers: list[Any], frame: FrameType) -> None:
        self._after(frame)
        for optimizer in optimizers[1:]:
            self._begin(optimizer)
            self._finish(optimizer)

    def _stepping(self, updated: set[int]) -> list[Any]:
        """A step may be split into several graphs. The one with its first parameter counts."""
        found: dict[int, Any] = {}
        for optimizer in filter(None, (reference() for reference in self._known)):
            parameters = (each for group in optimizer.param_groups for each in group["params"])
            first = next((id(each) for each in parameters if each.grad is not None), 0)
            if first in updated:
                found.setdefault(first, optimizer)
        return list(found.values())

    def _search(self) -> None:
        # type(), because isinstance() runs the `__class__` property of lazy proxies.
        objects = gc.get_objects()
        kinds = {k for k in set(map(type, objects)) if issubclass(k, torch.optim.Optimizer)}
        found = [each for each in objects if type(each) in kinds and "param_groups" in vars(each)]
        found.sort(key=lambda each: (type(each).__name__, _sizes(each)))  # the same in every run
        self._known = [weakref.ref(each) for each in found]

    def _explain_if_stepless(self) -> None:
        session = self.session
        ran_compiled = self._saw_graph or (session.has_trained and private.compiled_graphs() > 0)
        if ran_compiled and not (self._updates or session.steps.by_hand):
            session.sink.caveat(CaveatKind.UNSEEN, UNCOUNTED)


def _sizes(optimizer: Any) -> list[int]:
    return [each.numel() for group in optimizer.param_groups for each in group["params"]]
