"""Each rank's own gradient of a parameter, and that gradient once it has been reduced."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from tracetui.trace.records import Kind, Level, Phase
from tracetui.trace.vocabulary import SlotName

from ...buffer.records import OpenRecord, OpenSlot, text_slot
from ...core.session import Session, guarded
from ...state import flat_parameters
from ...state.state_reader import Parameter, gradient_of, main_gradient
from ...tensors.digest.deferred import batched
from ...tensors.in_flight import extent
from ...tensors.slots import is_dense
from ...torch_compat import eager as private
from ...torch_compat.c10d import accumulation_hooks
from .collective_calls import REDUCING, CollectiveCall


@dataclass
class _WatchedPass:
    """The parameters that one outermost backward pass may reach, by id."""

    watched: dict[int, Parameter]
    held: dict[int, Parameter]  # with those that get no gradient from autograd
    handles: list[Any] = field(default_factory=list)
    # Gradients on their way into an empty `.grad`: each one's slot id, and its `_memory`.
    incoming: dict[int, tuple[int, tuple[int, int]]] = field(default_factory=dict)
    read_early: set[int] = field(default_factory=set)
    reached: dict[int, None] = field(default_factory=dict)  # in backward order
    unread_main_grads: dict[int, list[Parameter]] = field(default_factory=lambda: defaultdict(list))


class GradientRecorder:
    """Records gradients as they are accumulated, and tells which collectives reduce them."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.on_accumulated: Callable[[torch.Tensor], None] = lambda parameter: None
        self._pass: _WatchedPass | None = None
        self._latest: dict[tuple[str, str | None, str], OpenSlot] = {}
        self._storages: weakref.WeakSet[Any] = weakref.WeakSet()
        self._elements = 0

    def begin(self) -> None:
        # The hooks last one pass, so that they come after the script's own.
        state = self.session.state
        sharded = {id(original) for original in state.reader.originals().values()}
        held = state.held_parameters()
        watched = {
            key: each
            for key, each in held.items()
            if key not in sharded and each.tensor.requires_grad and each.tensor.is_leaf
            if not torch.nn.parameter.is_lazy(each.tensor)
        }
        self._pass = started = _WatchedPass(watched, held)
        for parameter in watched.values():
            hook = parameter.tensor.register_post_accumulate_grad_hook(self._accumulated)  # type: ignore[no-untyped-call]
            started.handles.append(hook)
            if (main := main_gradient(parameter.tensor)) is not None:
                started.unread_main_grads[extent(main).storage].append(parameter)
                self._note_memory(main)

    def note_incoming(self, leaf: torch.Tensor, gradient: torch.Tensor, slot: OpenSlot) -> None:
        if self._pass is not None:
            self._pass.incoming[id(leaf)] = slot.id, _memory(gradient)

    @guarded
    def _accumulated(self, tensor: torch.Tensor) -> None:
        current, key = self._pass, id(tensor)
        if current is None or key not in current.watched:
            return
        current.reached[key] = None
        if key in current.read_early:
            current.read_early.remove(key)
        else:
            self._read_accumulated(current, current.watched[key])
        self.on_accumulated(tensor)

    def _read_accumulated(self, current: _WatchedPass, parameter: Parameter) -> None:
        tensor = parameter.tensor
        seen, memory = current.incoming.pop(id(tensor), (0, None))
        if tensor.grad is None or main_gradient(tensor) is not None:
            return
        if seen and accumulation_hooks(tensor) != 1 and memory != _memory(tensor.grad):
            seen = 0  # a hook of the script's has run ops on it since
        self._record_local(parameter, tensor.grad, seen)

    def record_local(self, gradients: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
        """Record parameters' gradients that a library has accumulated in its own memory."""
        if self.session.steps.is_loss_only:
            return
        held = self.session.state.held_parameters() if self._pass is None else self._pass.held
        with batched():
            for parameter, gradient in gradients:
                if id(parameter) in held:
                    self._record_local(held[id(parameter)], gradient)

    def _record_local(self, parameter: Parameter, gradient: torch.Tensor, seen: int = 0) -> None:
        if self.session.steps.is_loss_only:
            return
        model, module, name, _ = parameter
        record = OpenRecord(Kind.LOCAL_GRADIENT, Phase.BACKWARD, Level.STEP, name, model, module)
        record.nested = True
        record.outputs = self.session.reader.read(SlotName.GRADIENT, gradient, at_boundary=True)
        for slot in record.outputs:
            # Not the last boundary: `.data` may have been added to, which leaves no mark.
            slot.seen = seen if len(record.outputs) == 1 else 0
        self.session.add(record)
        if record.outputs:
            self._latest[model, module, name] = record.outputs[-1]
        self._note_memory(gradient)

    def _note_memory(self, gradient: torch.Tensor) -> None:
        if is_dense(local := private.local_tensor(gradient)):
            self._storages.add(local.untyped_storage())

    def is_reduced_by(self, call: CollectiveCall) -> bool:
        """Whether the collective reduces gradients.

        Also reads the local gradients that this collective is about to overwrite.
        """
        if call.name not in REDUCING:
            return False
        tensors = [each for each in call.inputs if is_dense(each)]
        if self._pass is not None:
            self._read_ahead(self._pass, tensors)
        elif self.session.loop.phase is not Phase.OPTIMIZER:
            return False
        elif sum(each.numel() for each in tensors) == self._elements > 1:
            return True  # all of them, flattened into one
        return any(each.untyped_storage() in self._storages for each in tensors)

    def read_early(self, key: int) -> None:
        """Read this parameter's gradient from within a hook that runs before ours."""
        current = self._pass
        if current is None or key not in current.watched:
            return
        if key not in current.reached and key not in current.read_early:
            current.read_early.add(key)
            self._read_accumulated(current, current.watched[key])

    def _read_ahead(self, current: _WatchedPass, tensors: list[torch.Tensor]) -> None:
        # A hook of the script's reduces while backward is still running.
        self.read_early(id(getattr(private.current_node(), "variable", None)))
        for reduced in map(extent, tensors):
            waiting = current.unread_main_grads.get(reduced.storage, [])
            due = {id(each): each for each in waiting if reduced.overlaps(extent(_main_grad(each)))}
            waiting[:] = [each for each in waiting if id(each) not in due]
            self._read_main_grads(current, list(due.values()))

    def _read_main_grads(self, current: _WatchedPass, parameters: list[Parameter]) -> None:
        order = {key: at for at, key in enumerate(current.reached)} if parameters else {}
        parameters.reverse()  # the likely order of those whose hooks never fired
        with batched():
            for each in sorted(parameters, key=lambda p: order.get(id(p.tensor), len(order))):
                self._record_local(each, _main_grad(each))

    def end(self, *, accumulated: bool) -> None:
        current = self._pass
        self.unhook()
        if current is None or not accumulated:
            return
        unread = {id(each) for found in current.unread_main_grads.values() for each in found}
        # One that the script's hook has only just made was not there when the pass began.
        due = [
            each
            for key, each in current.watched.items()
            if (main := main_gradient(each.tensor)) is not None
            if id(each) in unread or extent(main).storage not in current.unread_main_grads
        ]
        self._read_main_grads(current, due)
        held = (each.tensor for each in current.watched.values())
        self._elements = sum(t.numel() for t in held if gradient_of(t) is not None)

    def unhook(self) -> None:
        current, self._pass = self._pass, None
        for handle in current.handles if current else ():
            handle.remove()

    def record_reduced(self, tensors: list[torch.Tensor], group: str, *, in_place: bool) -> None:
        """Record these parameters' gradients after a reduce.

        `in_place` says that no recorded op or collective wrote the results.
        """
        session, reader = self.session, self.session.reader
        if session.steps.is_loss_only:
            return
        owners = session.state.owners()
        written = []
        with batched():
            for tensor in tensors:
                owner, piece = owners.get(id(tensor)), flat_parameters.gradient_of(tensor)
                gradient = tensor.grad if piece is None else piece
                if owner is None or gradient is None:
                    continue
                model, module, name = owner
                record = OpenRecord(Kind.REDUCTION, Phase.REDUCE, Level.STEP, name, model, module)
                record.inputs = [text_slot(SlotName.GROUP, group)]
                local = self._latest.pop(owner, None)
                if local is not None and session.buffer.holds_slot(local.id):
                    record.inputs.append(local.copy(SlotName.LOCAL_GRADIENT))
                    record.inputs[-1].seen = local.id
                record.outputs = reader.read(SlotName.GRADIENT, gradient, at_boundary=True)
                for slot in record.outputs:
                    slot.seen = 0
                    slot.writer = 0 if in_place else slot.writer
                session.add(record)
                if isinstance(gradient, torch.Tensor):
                    written += [(gradient, slot) for slot in record.outputs[:1]]
        if in_place and reader.follows_ops:
            for gradient, _ in written:
                reader.writers.wrote(gradient, None)
            for gradient, slot in written:  # as views: they may share a bucket
                reader.writers.wrote_part(gradient, slot)


def _main_grad(parameter: Parameter) -> torch.Tensor:
    found = main_gradient(parameter.tensor)
    return parameter.tensor if found is None else found


def _memory(tensor: torch.Tensor) -> tuple[int, int]:
    """Its address and version."""
    local = private.local_tensor(tensor)
    return local.data_ptr() if is_dense(local) else id(local), private.version(tensor)
