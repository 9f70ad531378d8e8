"""Records module calls: their inputs, weights, buffers and outputs.

`Module.__call__` is wrapped, because a global pre-hook does not see keyword arguments, and a
hook on each module turns off fast paths and breaks pickling.
"""

from typing import Any

import torch
from torch import nn
from torch.utils.data import get_worker_info

from tracetui.trace.metadata import CaveatCode, CaveatKind
from tracetui.trace.records import Kind, Level, Phase, Role
from tracetui.trace.vocabulary import SlotName, numbered

from ..buffer.records import OpenSlot, flag_slot
from ..core.loop import ModuleCall
from ..core.patches import Function
from ..core.plain_loop import PlainLoop
from ..core.session import Session, guarded
from ..sources import source_line
from ..state.registry import ModulePlace, class_name, has_state, parameters_of
from ..tensors.leaves import leaf_tensors
from ..tensors.pieces import Piece
from ..tensors.slots import describe
from ..torch_compat import eager as private
from .frames import RAISED
from .methods import MethodCapture
from .ops.mode_effects import RECOMPILED
from .passes import output_record, rng_state

# An enum's member is slow to look up.
_STEP, _LAYER, _INPUT, _HELD = Level.STEP, Level.LAYER, Kind.INPUT, Role.HELD
_FORWARD, _BACKWARD = Phase.FORWARD, Phase.BACKWARD


class ModuleCapture:
    """Wraps `Module.__call__`, and records the calls that the level wants."""

    def __init__(self, session: Session, plain: PlainLoop, methods: MethodCapture) -> None:
        self.session = session
        self._plain = plain
        self._methods = methods
        self._trials = methods.trials

    def install(self) -> None:
        # Not bound methods: Dynamo cannot trace a closure over one, for a module made on the spot.
        def enter(module: nn.Module, args: Any, kwargs: Any) -> ModuleCall | None:
            if private.CAN_HIDE_CALLEES and self._is_unwanted(module):
                return None
            return self._enter(module, args, kwargs)

        def leave(module: nn.Module, call: ModuleCall, result: object) -> None:
            self._leave(module, call, result)

        for hook in enter, leave:
            private.hide_from_dynamo(hook.__code__, callees_too=True)

        def wrap(original: Function) -> Function:
            def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
                if torch.compiler.is_compiling():
                    return original(module, *args, **kwargs)
                call = enter(module, args, kwargs)
                if call is None:
                    return original(module, *args, **kwargs)
                result = RAISED
                try:
                    result = original(module, *args, **kwargs)
                    return result
                finally:
                    leave(module, call, result)

            return call_module

        self.session.patches.wrap(nn.Module, "__call__", wrap)

    def _is_unwanted(self, module: nn.Module) -> bool:
        # Step level passes over most calls, so this is asked ahead of the guard too.
        session, loop = self.session, self.session.loop
        return (
            session.steps.level is _STEP
            and loop.has_trained
            and (loop.call is not None or loop.backward_depth > 0)
            and loop.on_training_thread()
            and session.models.get(module) is not None
        )

    @guarded
    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> ModuleCall | None:
        session, loop = self.session, self.session.loop
        if not (loop.on_training_thread() or self._adopts_thread(module)) or loop.is_suspended:
            return None
        parent = loop.call
        outermost = parent is None and not loop.backward_depth
        if not private.CAN_HIDE_CALLEES and self._is_unwanted(module):
            return None
        if private.is_tracing() or (outermost and get_worker_info() is not None):
            return None

        if outermost:
            session.work_begins()
            for listener in session.listeners:
                listener.forward_begins()
        before_training = outermost and self._trials.are_possible
        place = session.models.get(module)
        if place is None and (parent is None or has_state(module)):
            place = session.models.find(module, merge=before_training)
        if (call := self._new_call(module, place, parent)) is None:
            return None
        if outermost:
            self._methods.module_begins(module, has_weights=place is not None)
            for listener in session.listeners if place is None else ():
                listener.stateless_module_runs(module)
        if place is not None:
            if before_training:
                self._trials.restart_if_reloaded(place.model)
            session.start_model(place.model)

        loop.enter_call(call)
        if outermost or session.wants(call.module, _LAYER):
            self._record_inputs(module, call, args, kwargs)
        return call

    def _adopts_thread(self, module: nn.Module) -> bool:
        # Training may run on another thread than the one that started the recording.
        trains = torch.is_grad_enabled() and any(p.requires_grad for p in parameters_of(module))
        is_adopted = trains and self.session.loop.adopt_thread()
        if trains and not is_adopted:
            self.session.sink.caveat(CaveatKind.UNSEEN, "modules that ran on other threads")
        return is_adopted

    def _new_call(
        self, module: nn.Module, place: ModulePlace | None, parent: ModuleCall | None
    ) -> ModuleCall | None:
        kind = class_name(module)
        if place is None:  # made on the spot, as in nn.ReLU()(x)
            if parent is None:
                return ModuleCall(kind, "", kind, None)
            name = f"{parent.module}.<{kind}>".lstrip(".")
            return ModuleCall(parent.model, name, kind, parent)
        model = place.model.name
        if parent and parent.is_wrapper and (parent.model, parent.module) == (model, place.name):
            return None
        if type(module).__name__ == private.COMPILED_MODULE:
            text = f"modules inside compiled code in {model}"
            self.session.sink.caveat(CaveatKind.UNSEEN, text, CaveatCode.COMPILED)
            if self.session.reader.follows_ops and not private.MODES_ALLOW_COMPILING:
                self.session.sink.caveat(CaveatKind.PERTURBED, RECOMPILED)
        return ModuleCall(model, place.name, kind, parent, is_wrapper=place.is_wrapper)

    def _record_inputs(self, module: nn.Module, call: ModuleCall, args: Any, kwargs: Any) -> None:
        session = self.session
        outermost = call.parent is None and not session.loop.backward_depth
        call.source = source_line(skip=4)  # _enter, its guard, enter, call_module
        phase = _BACKWARD if session.loop.backward_depth else _FORWARD
        record = call.record(_INPUT, phase, _STEP if outermost else _LAYER, nested=not outermost)
        record.caller = call.parent.module if call.parent else None
        read = session.reader.read
        for at, value in enumerate(args):
            record.inputs += read(numbered(SlotName.INPUT, at), value, at_boundary=True)
        for name, value in kwargs.items():
            record.inputs += read(name, value, at_boundary=True)
        # A frozen TorchScript module has no such attribute.
        record.inputs.append(flag_slot(SlotName.TRAINING, getattr(module, "training", False)))
        if outermost:
            record.inputs.append(flag_slot(SlotName.GRAD_ENABLED, torch.is_grad_enabled()))
            if all(each.is_leaf for each in leaf_tensors((args, kwargs))):
                record.phase = Phase.DATA
            session.buffer.relabel_data(record)
        if not outermost or session.wants(call.module, _LAYER):
            for own in private.own_parameters(module), private.own_buffers(module):
                if own:
                    record.inputs += self._read_own(own, may_be_arriving=private.is_hooked(module))
        # At step level too: a trainer may draw, or restore the generator, after the step began.
        record.inputs.append(rng_state())
        session.steps.add(record)

    @guarded
    def _leave(self, module: nn.Module, call: ModuleCall, result: object) -> None:
        session, loop = self.session, self.session.loop
        loop.leave_call(call)
        outermost = call.parent is None and not loop.backward_depth
        if outermost:
            self._trials.pass_ended(module)
        # No loss follows an eval or inference pass, so step level records its result.
        replaces_loss = outermost and not torch.is_grad_enabled()
        wanted = session.wants(call.module, _LAYER)
        may_replace_loss = outermost and self._plain.is_inference
        if result is not RAISED and (wanted or replaces_loss or may_replace_loss):
            record = output_record(session, call, result, at_boundary=wanted or replaces_loss)
            record.phase = _BACKWARD if loop.backward_depth else _FORWARD
            if wanted:
                record.outputs += self._read_own(private.own_buffers(module))
                record.outputs.append(rng_state())
            if may_replace_loss and not replaces_loss:
                self._plain.add_result(record, stays_in_layer_level=wanted)
            else:
                record.level = _STEP if replaces_loss else _LAYER
                session.steps.add(record)
        if outermost:
            self._methods.module_ended()

    def _read_own(self, tensors: dict[str, Any], may_be_arriving: bool = False) -> list[OpenSlot]:
        # An offloading library copies weights in on its own stream, and waits in a hook.
        reader, slots = self.session.reader, []
        for name, tensor in tensors.items():
            if tensor is None:
                continue
            # Whether a sharded weight has been gathered by this time depends on prefetching.
            if isinstance(own := self.session.state.reader.weight(tensor), Piece):
                slots += reader.tensor(name, own.tensor, _HELD, own.placement)
            elif may_be_arriving and tensor.is_cuda and not private.is_dtensor(tensor):
                slots.append(describe(name, tensor))
            else:
                slots += reader.tensor(name, tensor, _HELD)
        return slots
