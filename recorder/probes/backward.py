"""The loss, and the gradients that cross each module's edge.

Hooks go on the graph's nodes for one backward pass and return nothing. A module's full backward
hook would add nodes to the graph, and with them change the order of gradient sums.
"""

import threading
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from tracetui.trace.records import ADDS_TO_EARLIER, Kind, Level, Phase

from ..buffer.records import OpenRecord, OpenSlot
from ..core.calls import Call, ThreadTimelines
from ..core.patches import Function, patch
from ..core.session import Session, guarded
from ..sources import source_line
from ..tensors.reading import read_value
from ..torch_compat import eager as private
from .ops.mode_effects import MAY_BE_SENSITIVE
from .ops.probe import OpCapture

if TYPE_CHECKING:
    from .distributed import Ranks


@dataclass
class _Crossing:
    """A gradient entering or leaving one module call."""

    kind: Kind
    call: Call
    index: int  # among the node's gradients
    caller: Call | None = None
    name: str = ""


@dataclass
class _Pass:
    outer_timelines: ThreadTimelines | None
    outer_call: Call | None
    handles: list[Any] = field(default_factory=list)
    accumulated: list[tuple[torch.Tensor, OpenSlot]] = field(default_factory=list)
    has_returned: bool = False


class BackwardCapture:
    def __init__(self, session: Session, ops: OpCapture | None, ranks: "Ranks") -> None:
        self.session = session
        self._ranks = ranks
        self._ops = ops

    def install(self) -> None:
        def wrap(original: Function) -> Function:
            def run_backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
                started = self._begin(roots)
                if started is None:
                    return original(roots, *args, **kwargs)
                gradients = None
                try:
                    gradients = original(roots, *args, **kwargs)
                    started.has_returned = True
                    return gradients
                finally:
                    self._end(started, gradients)

            return run_backward

        patch(self.session, torch.autograd, private.ENGINE_ENTRY, wrap)

    @guarded
    def _begin(self, roots: Any) -> _Pass | None:
        session = self.session
        if not session.has_trained and session.call is None:
            session.thread = threading.get_ident()
        if not session.on_training_thread() or private.is_tracing() or session.in_loader:
            return None
        if not session.backward_depth:
            self._record_loss(roots)
        started = _Pass(self._ops.graph if self._ops else None, session.call)
        session.has_trained = True
        session.backward_depth += 1
        session.phase, session.call = Phase.BACKWARD, None
        if session.steps.level > Level.STEP:
            timelines = session.timelines.here()
            if self._ops is not None:
                self._ops.graph = timelines
            self._hook_graph(roots, timelines, started)
        self._ranks.backward_begins(roots, outermost=session.backward_depth == 1)
        return started

    def _record_loss(self, roots: Any) -> None:
        session = self.session
        if session.phase is not Phase.FORWARD and session.call is None:
            session.work_begins()
            session.buffer.relabel_forward()
        entry = OpenRecord(Kind.LOSS, Phase.FORWARD, Level.STEP, "loss", source=source_line())
        entry.nested = session.call is not None
        for at, root in enumerate(roots):
            if isinstance(root, torch.Tensor):
                name = f"loss {at}" if at else "loss"
                entry.outputs += session.reader.read(name, root, at_boundary=True)
        session.add(entry)

    @guarded
    def _end(self, started: _Pass, gradients: object) -> None:
        session = self.session
        for handle in started.handles:
            handle.remove()
        accumulated = started.has_returned and not gradients
        self._ranks.backward_returned(
            outermost=session.backward_depth == 1, accumulated=accumulated
        )
        # With DDP, .grad now holds every rank's gradient, not the one that was read.
        for parameter, reading in started.accumulated if session.sink.is_alone else ():
            if parameter.grad is not None:
                session.reader.boundaries.link(parameter.grad, reading)
        if gradients:  # torch.autograd.grad returns them
            entry = OpenRecord(
                Kind.GRADIENT, Phase.BACKWARD, Level.STEP, "autograd.grad", nested=True
            )
            entry.source = source_line()
            entry.outputs = session.reader.read("gradient", gradients)
            session.add(entry)
        session.backward_depth -= 1
        session.call = started.outer_call
        if self._ops is not None:
            self._ops.graph = started.outer_timelines
        if not session.backward_depth:
            if accumulated:
                self._ranks.record_reduces()
            # What follows autograd.grad is more of the loss, as in a gradient penalty.
            session.phase = Phase.FORWARD if gradients or session.call else Phase.OPTIMIZER

    def _hook_graph(self, roots: Any, timelines: ThreadTimelines, started: _Pass) -> None:
        session, handles = self.session, started.handles
        owners = session.graph_owners = session.state.owners()
        entering: dict[Any, list[_Crossing]] = defaultdict(list)
        leaving: dict[Any, list[_Crossing]] = defaultdict(list)
        chains: dict[Any, list[Call]] = {None: []}
        for node, index, target, position in _edges(roots):
            if target not in chains:
                call = timelines.calls.at(target)
                chains[target] = call.chain() if call else []
                owner = owners.get(id(getattr(target, "variable", None)))
                if owner is not None and session.wants(owner[1], Level.LAYER):
                    hook = partial(self._accumulated, started, owner, target.variable)
                    handles.append(target.register_prehook(hook))
                if self._ops is not None and type(target).__name__ in MAY_BE_SENSITIVE:
                    handles += self._ops.run_outside_mode(target)
            outer, inner = chains[node], chains[target]
            owner = owners.get(id(getattr(target, "variable", None)))
            if owner is not None:
                # A tied weight's gradient has a share from each module that borrows it.
                if outer and (outer[0].model, outer[0].module) != owner[:2]:
                    leaving[node].append(_Crossing(Kind.GRAD_INPUT, outer[0], index))
                continue
            if outer[:1] == inner[:1]:
                continue
            for call in outer:
                if call not in inner:
                    leaving[node].append(_Crossing(Kind.GRAD_INPUT, call, index))
            known = {(each.call, each.index) for each in entering[target]}
            for call in reversed(inner):
                if call not in outer and (call, position) not in known:
                    entering[target].append(
                        _Crossing(Kind.GRAD_OUTPUT, call, position, call.parent)
                    )

        for crossings, register in (entering, "register_prehook"), (leaving, "register_hook"):
            _name([each for found in crossings.values() for each in found])
            for node, found in crossings.items():
                wanted = [each for each in found if session.wants(each.call.module, Level.LAYER)]
                if wanted:
                    handles.append(getattr(node, register)(partial(self._crossed, wanted)))

    @guarded
    def _crossed(self, crossings: list[_Crossing], gradients: Any, *_: object) -> None:
        session = self.session
        previous: dict[int, list[OpenSlot]] = {}
        for crossing in crossings:
            gradient = gradients[crossing.index] if crossing.index < len(gradients) else None
            if gradient is None:
                continue
            same = previous.get(crossing.index, [])
            if len(same) == 1:  # one edge may cross several nested modules
                readings = [session.reader.repeat(same[0], crossing.name, gradient)]
            else:
                readings = session.reader.read(crossing.name, gradient, at_boundary=True)
            previous[crossing.index] = readings
            call = crossing.call
            entry = OpenRecord(
                crossing.kind, Phase.BACKWARD, Level.LAYER, call.class_name, nested=True
            )
            entry.model, entry.module, entry.source = call.model, call.module, call.source
            if crossing.kind is Kind.GRAD_OUTPUT:
                entry.caller = crossing.caller.module if crossing.caller else None
                entry.inputs = readings
            else:
                entry.outputs = readings
            session.add(entry)

    @guarded
    def _accumulated(
        self, started: _Pass, owner: tuple[str, str, str], parameter: torch.Tensor, gradients: Any
    ) -> None:
        model, module, name = owner
        entry = OpenRecord(Kind.GRAD_PARAMETER, Phase.BACKWARD, Level.LAYER, name, model, module)
        entry.nested = True
        entry.outputs = self.session.reader.read("gradient", gradients[0])
        entry.inputs = [read_value(ADDS_TO_EARLIER, parameter.grad is not None)]
        if parameter.grad is None and entry.outputs:
            started.accumulated.append((parameter, entry.outputs[0]))
            self._ranks.gradients.arriving(parameter, gradients[0], entry.outputs[0])
        self.session.add(entry)


def _edges(roots: Any) -> Iterator[tuple[Any, int, Any, int]]:
    """Each edge as (node, its output, the next node, that node's input). Roots come from None."""
    pending: list[Any] = []
    seen: set[Any] = set()

    def follow(node: Any, edges: Any) -> Iterator[tuple[Any, int, Any, int]]:
        for index, (target, position) in enumerate(edges):
            if target is not None:
                if target not in seen:
                    seen.add(target)
                    pending.append(target)
                yield node, index, target, position

    starts = [(r.grad_fn if isinstance(r, torch.Tensor) else r.node, r.output_nr) for r in roots]
    if not any(isinstance(each, torch.Tensor) for each in roots):  # a pipeline's come from a set
        starts.sort(key=lambda start: (private.sequence_number(start[0]), start[1]))
    yield from follow(None, starts)
    while pending:
        node = pending.pop()
        yield from follow(node, node.next_functions)


def _name(crossings: list[_Crossing]) -> None:
    """Shares of a gradient can be compared only where both graphs split it the same way."""
    totals = Counter(each.call for each in crossings)
    counts: Counter[Call] = Counter()
    for each in crossings:
        counts[each.call] += 1
        each.name = "output gradient" if each.kind is Kind.GRAD_OUTPUT else "input gradient"
        if totals[each.call] > 1:
            each.name += f" {counts[each.call]} of {totals[each.call]}"
