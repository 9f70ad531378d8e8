"""Records the loss, and the gradients that cross each module's edge.

Hooks go on the graph's nodes for one backward pass and return nothing. A module's full backward
hook would add nodes to the graph, and with them change the order of gradient sums.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from tracetui.trace.records import Kind, Level, Phase
from tracetui.trace.vocabulary import RecordName, SlotName, loss_name

from ..buffer.collector import collector_paused
from ..buffer.records import OpenRecord, OpenSlot, flag_slot
from ..core.listeners import Listener
from ..core.loop import ModuleCall, OuterPass
from ..core.patches import Function
from ..core.plain_loop import PlainLoop
from ..core.session import Session, guarded
from ..sources import source_line
from ..state.flat_parameters import parameter_at
from ..torch_compat import eager as private
from ..torch_compat.entries import engine_inputs, engine_makes_graph, plain_tensor
from ..torch_compat.features import BACKWARD
from .crossings import Crossings, ModuleGradient
from .ops.mode_effects import MAY_BE_SENSITIVE
from .ops.probe import OpCapture
from .transforms import TransformCapture

_MOST_NODES_FREED_RECURSIVELY = 10_000
_NEXT_NODES = "tracetui next nodes"
# An enum's member is slow to look up.
_GRAD_OUTPUT, _BACKWARD, _LAYER = Kind.GRAD_OUTPUT, Phase.BACKWARD, Level.LAYER


@dataclass
class _HookedPass:
    outer: OuterPass
    handles: list[Any] = field(default_factory=list)
    accumulated: list[tuple[torch.Tensor, OpenSlot]] = field(default_factory=list)
    has_returned: bool = False


class BackwardCapture(Listener):
    """Wraps the autograd engine's entry, and hooks the graph of each pass."""

    def __init__(
        self,
        session: Session,
        ops: OpCapture | None,
        plain: PlainLoop,
        transforms: TransformCapture,
    ) -> None:
        self.session = session
        self._plain = plain
        self._transforms = transforms
        self._follows_module = False
        self._ops = ops

    def install(self) -> None:
        def wrap(original: Function) -> Function:
            def run_backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
                if (started := self._begin(roots, args)) is None:
                    return original(roots, *args, **kwargs)
                gradients = None
                try:
                    gradients = original(roots, *args, **kwargs)
                    started.has_returned = True
                    return gradients
                finally:
                    self._end(started, gradients)
                    if engine_makes_graph(args):
                        self._claim_new_nodes(roots, args[0], gradients)

            return run_backward

        if BACKWARD.is_on():
            self.session.patches.wrap(torch.autograd, private.ENGINE_ENTRY, wrap)
            self.session.listen(self)

    def forward_begins(self) -> None:
        self._follows_module = True

    @guarded
    def _begin(self, roots: Any, args: tuple[Any, ...]) -> _HookedPass | None:
        session, loop = self.session, self.session.loop
        loop.adopt_thread()
        if not loop.on_training_thread() or loop.is_suspended:
            return None
        if private.is_tracing():
            if self._transforms.is_running:
                self._transforms.note_leaves(_leaves(roots))
            return None
        if not loop.backward_depth:
            if not session.steps.has_optimizer:
                follows_module, self._follows_module = self._follows_module, False
                self._plain.leaves_reached(
                    _leaves(roots, engine_inputs(args)), follows_module=follows_module
                )
            self._record_loss(roots)
        started = _HookedPass(loop.enter_backward())
        if session.steps.level > Level.STEP:
            self._hook_graph(roots, started)
        for listener in session.listeners:
            listener.backward_begins(roots, outermost=loop.backward_depth == 1)
        return started

    def _record_loss(self, roots: Any) -> None:
        session, loop = self.session, self.session.loop
        if loop.phase is not Phase.FORWARD and loop.call is None:
            session.work_begins()
            session.buffer.relabel_forward()
        record = OpenRecord(Kind.LOSS, Phase.FORWARD, Level.STEP, RecordName.LOSS)
        record.source, record.nested = source_line(), loop.call is not None
        for at, root in enumerate(roots):
            if isinstance(root, torch.Tensor):
                record.outputs += session.reader.read(loss_name(at), root, at_boundary=True)
        session.add(record)

    @guarded
    def _end(self, started: _HookedPass, gradients: object) -> None:
        session, loop = self.session, self.session.loop
        for handle in started.handles:
            handle.remove()
        outermost = loop.backward_depth == 1
        accumulated = started.has_returned and not gradients
        for listener in session.listeners:
            listener.backward_returned(outermost=outermost, accumulated=accumulated)
        # With DDP, .grad holds every rank's gradient by this time, not the one that was read.
        for parameter, slot in started.accumulated if session.sink.is_alone else ():
            if parameter.grad is not None:
                session.reader.boundaries.link(parameter.grad, slot)
        if gradients and not session.steps.is_loss_only:  # torch.autograd.grad returns them
            record = OpenRecord(Kind.GRADIENT, Phase.BACKWARD, Level.STEP, RecordName.AUTOGRAD_GRAD)
            record.source, record.nested = source_line(), True
            record.outputs = session.reader.read(SlotName.GRADIENT, gradients)
            session.add(record)
        loop.leave_backward(started.outer, returned_gradients=bool(gradients))
        for listener in session.listeners if outermost and accumulated else ():
            listener.gradients_accumulated()
        if outermost:
            self._plain.backward_ended(accumulated=accumulated)

    @guarded
    def _claim_new_nodes(self, roots: Any, given: Any, gradients: Any) -> None:
        # With `create_graph`, a device's thread makes nodes. They belong to the calling module.
        loop = self.session.loop
        if self.session.steps.level is Level.STEP or not loop.on_training_thread():
            return
        made = _with_graph(gradients or [each.grad for each in _leaves(roots) if each.is_leaf])
        if not all(each.is_cpu for each in made):
            earlier = {target for _, _, target, _ in _edges([*roots, *_with_graph(given)])}
            found = {target for _, _, target, _ in _edges(made)} - earlier
            nodes = [each for each in found if parameter_at(each) is None]
            loop.timelines.here().calls.claim(nodes, loop.call)
            loop.timelines.here().sources.claim(nodes, source_line())

    @collector_paused()
    def _hook_graph(self, roots: Any, started: _HookedPass) -> None:
        session, handles = self.session, started.handles
        owners, ops = session.state.owners(), self._ops if session.reader.follows_ops else None
        call_at = session.loop.follow_graph(owners).calls.at
        at_parameter, crossings = self._at_parameter, Crossings()
        calls: dict[Any, ModuleCall | None] = {None: None}  # by node
        owned: dict[Any, tuple[str, str, str]] = {}  # the nodes that lead into a parameter
        for node, index, target, position in _edges(roots):
            if target not in calls:
                calls[target] = call_at(target)
                if (owner := owners.get(id(parameter := parameter_at(target)))) is not None:
                    owned[target] = owner
                    if session.wants(owner[1], _LAYER):
                        hook = partial(at_parameter, started, owner, parameter)
                        handles.append(target.register_prehook(hook))
                if ops is not None and type(target).__name__ in MAY_BE_SENSITIVE:
                    handles += ops.mode.bypass_in_node(target)
            outer, inner = calls[node], calls[target]
            if target in owned:
                # A tied weight's gradient has a share from each module that uses it.
                if outer is not None and (outer.model, outer.module) != owned[target][:2]:
                    crossings.leaving[node].append((outer, index))
            elif outer is not inner:
                crossings.add(outer, node, index, inner, target, position)

        at_module = self._at_module
        for node, kind, gradients in crossings.named():
            if wanted := [each for each in gradients if session.wants(each[0].module, _LAYER)]:
                register = node.register_prehook if kind is _GRAD_OUTPUT else node.register_hook
                handles.append(register(partial(at_module, kind, wanted)))

    @guarded
    def _at_module(
        self, kind: Kind, wanted: list[ModuleGradient], gradients: Any, *_: object
    ) -> None:
        reader, steps = self.session.reader, self.session.steps
        previous: dict[int, list[OpenSlot]] = {}
        for call, index, name in wanted:
            if index >= len(gradients) or (gradient := gradients[index]) is None:
                continue
            same = previous.get(index, ())
            if len(same) == 1:  # one edge may cross several nested modules
                slots = [reader.repeat(same[0], name, gradient)]
            else:
                slots = reader.read(name, gradient, at_boundary=True)
            previous[index] = slots
            record = call.record(kind, _BACKWARD, _LAYER)
            if kind is _GRAD_OUTPUT:
                record.caller = call.parent.module if call.parent else None
                record.inputs = slots
            else:
                record.outputs = slots
            steps.add(record)

    @guarded
    def _at_parameter(
        self, started: _HookedPass, owner: tuple[str, str, str], parameter: Any, gradients: Any
    ) -> None:
        model, module, name = owner
        record = OpenRecord(Kind.GRAD_PARAMETER, _BACKWARD, _LAYER, name, model, module)
        record.nested, is_first = True, parameter.grad is None
        record.outputs = self.session.reader.read(SlotName.GRADIENT, gradients[0])
        record.inputs = [flag_slot(SlotName.ADDS_TO_EARLIER, not is_first)]
        if is_first and record.outputs:
            started.accumulated.append((parameter, record.outputs[0]))
            for listener in self.session.listeners:
                listener.gradient_computed(parameter, gradients[0], record.outputs[0])
        self.session.steps.add(record)


def _edges(roots: Any) -> Iterator[tuple[Any, int, Any, int]]:
    """Each edge as (node, its output, the next node, that node's input). Roots come from None."""
    starts = [(r.grad_fn if isinstance(r, torch.Tensor) else r.node, r.output_nr) for r in roots]
    if not any(isinstance(each, torch.Tensor) for each in roots):  # a pipeline's come from a set
        starts.sort(key=lambda start: (private.sequence_number(start[0]), start[1]))
    pending: list[Any] = [None]
    seen: set[Any] = set()
    while pending:
        node = pending.pop()
        for index, (target, position) in enumerate(starts if node is None else node.next_functions):
            if target is not None:
                if target not in seen:
                    seen.add(target)
                    if parameter_at(target) is None:
                        pending.append(target)
                yield node, index, target, position
    if len(seen) > _MOST_NODES_FREED_RECURSIVELY:
        _free_without_recursion(seen)


def _with_graph(values: Any) -> list[torch.Tensor]:
    return [each for each in values if isinstance(each, torch.Tensor) and each.grad_fn is not None]


def _free_without_recursion(nodes: set[Any]) -> None:
    """Let a deep graph be freed in a loop.

    Nodes that Python has seen free one another recursively, which overflows the C stack.
    Python frees nested containers in a loop. So each node also holds the next ones in a tuple,
    which keeps nothing alive that it did not already.
    """
    for node in nodes:
        node.metadata[_NEXT_NODES] = node.next_functions


def _leaves(roots: Any, inputs: Sequence[object] = ()) -> list[torch.Tensor]:
    """The tensors at which the graph ends, in an order that is the same in every run."""
    ends = (getattr(target, "variable", None) for _, _, target, _ in _edges(roots))
    tensors = [plain_tensor(each) for each in ends if isinstance(each, torch.Tensor)]
    # After `w = w - lr * g` with no detach(), the weights are the inner tensors that are asked for.
    inner = [each for each in inputs if isinstance(each, torch.Tensor) and not each.is_leaf]
    if inner and not any(isinstance(each, torch.nn.Parameter) for each in tensors):
        tensors = [plain_tensor(each) for each in inputs if isinstance(each, torch.Tensor)]
    return list({id(each): each for each in tensors}.values())
