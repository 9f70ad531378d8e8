"""Records the loss, and the gradients that cross each module's edge.

Hooks go on the graph's nodes for one backward pass and return nothing. A module's full backward
hook would add nodes to the graph, and with them change the order of gradient sums.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from tracetui.trace.records import Kind, Level, Phase
from tracetui.trace.vocabulary import RecordName, SlotName, loss_name, share_name

from ..buffer.records import OpenRecord, OpenSlot
from ..core.listeners import Listener
from ..core.loop import ModuleCall, OuterPass
from ..core.patches import Function
from ..core.plain_loop import PlainLoop
from ..core.session import Session, guarded
from ..sources import source_line
from ..state.flat_parameters import parameter_at
from ..tensors.slots import read_value
from ..torch_compat import eager as private
from ..torch_compat.entries import engine_inputs, plain_tensor
from ..torch_compat.features import BACKWARD
from .ops.mode_effects import MAY_BE_SENSITIVE
from .ops.probe import OpCapture
from .transforms import TransformCapture

_MOST_NODES_FREED_RECURSIVELY = 10_000
_NEXT_NODES = "tracetui next nodes"


@dataclass
class _ModuleGradient:
    """A gradient entering or leaving one module call."""

    kind: Kind
    call: ModuleCall
    index: int  # among the node's gradients
    name: str = ""


@dataclass
class _HookedPass:
    outer: OuterPass
    handles: list[Any] = field(default_factory=list)
    accumulated: list[tuple[torch.Tensor, OpenSlot]] = field(default_factory=list)
    has_returned: bool = False


class BackwardCapture(Listener):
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

    def _hook_graph(self, roots: Any, started: _HookedPass) -> None:
        session, handles = self.session, started.handles
        owners, ops = session.state.owners(), self._ops if session.reader.follows_ops else None
        timelines = session.loop.follow_graph(owners)
        entering: dict[Any, list[_ModuleGradient]] = defaultdict(list)
        leaving: dict[Any, list[_ModuleGradient]] = defaultdict(list)
        chains: dict[Any, list[ModuleCall]] = {None: []}
        for node, index, target, position in _edges(roots):
            owner = owners.get(id(parameter := parameter_at(target)))
            if target not in chains:
                call = timelines.calls.at(target)
                chains[target] = call.chain() if call else []
                if owner is not None and session.wants(owner[1], Level.LAYER):
                    hook = partial(self._at_parameter, started, owner, parameter)
                    handles.append(target.register_prehook(hook))
                if ops is not None and type(target).__name__ in MAY_BE_SENSITIVE:
                    handles += ops.mode.divert_node(target)
            outer, inner = chains[node], chains[target]
            if owner is not None:
                # A tied weight's gradient has a share from each module that uses it.
                if outer and (outer[0].model, outer[0].module) != owner[:2]:
                    leaving[node].append(_ModuleGradient(Kind.GRAD_INPUT, outer[0], index))
                continue
            if outer[:1] == inner[:1]:
                continue
            for call in outer:
                if call not in inner:
                    leaving[node].append(_ModuleGradient(Kind.GRAD_INPUT, call, index))
            known = {(each.call, each.index) for each in entering[target]}
            for call in reversed(inner):
                if call not in outer and (call, position) not in known:
                    entering[target].append(_ModuleGradient(Kind.GRAD_OUTPUT, call, position))

        for by_node, register in (entering, "register_prehook"), (leaving, "register_hook"):
            _name_shares([each for found in by_node.values() for each in found])
            for node, found in by_node.items():
                wanted = [each for each in found if session.wants(each.call.module, Level.LAYER)]
                if wanted:
                    handles.append(getattr(node, register)(partial(self._at_module, wanted)))

    @guarded
    def _at_module(self, wanted: list[_ModuleGradient], gradients: Any, *_: object) -> None:
        session = self.session
        previous: dict[int, list[OpenSlot]] = {}
        for each in wanted:
            if each.index >= len(gradients) or (gradient := gradients[each.index]) is None:
                continue
            same = previous.get(each.index, [])
            if len(same) == 1:  # one edge may cross several nested modules
                slots = [session.reader.repeat(same[0], each.name, gradient)]
            else:
                slots = session.reader.read(each.name, gradient, at_boundary=True)
            previous[each.index] = slots
            record = each.call.record(each.kind, Phase.BACKWARD, Level.LAYER)
            if each.kind is Kind.GRAD_OUTPUT:
                record.caller = each.call.parent.module if each.call.parent else None
                record.inputs = slots
            else:
                record.outputs = slots
            session.add(record)

    @guarded
    def _at_parameter(
        self, started: _HookedPass, owner: tuple[str, str, str], parameter: Any, gradients: Any
    ) -> None:
        model, module, name = owner
        record = OpenRecord(Kind.GRAD_PARAMETER, Phase.BACKWARD, Level.LAYER, name, model, module)
        record.nested = True
        record.outputs = self.session.reader.read(SlotName.GRADIENT, gradients[0])
        record.inputs = [read_value(SlotName.ADDS_TO_EARLIER, parameter.grad is not None)]
        if parameter.grad is None and record.outputs:
            started.accumulated.append((parameter, record.outputs[0]))
            for listener in self.session.listeners:
                listener.gradient_computed(parameter, gradients[0], record.outputs[0])
        self.session.add(record)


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
                    pending += [target] if parameter_at(target) is None else []
                yield node, index, target, position
    if len(seen) > _MOST_NODES_FREED_RECURSIVELY:
        _free_without_recursion(seen)


def _free_without_recursion(nodes: set[Any]) -> None:
    """Nodes that Python has seen free one another recursively, which overflows the C stack.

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


def _name_shares(module_gradients: list[_ModuleGradient]) -> None:
    """Shares of a gradient can be compared only where both graphs split it the same way."""
    totals = Counter(each.call for each in module_gradients)
    counts: Counter[ModuleCall] = Counter()
    for each in module_gradients:
        counts[each.call] += 1
        is_output = each.kind is Kind.GRAD_OUTPUT
        stem = SlotName.OUTPUT_GRADIENT if is_output else SlotName.INPUT_GRADIENT
        each.name = share_name(stem, counts[each.call], totals[each.call])
