"""Optimizer steps, including those that a GradScaler skips."""

import sys
import weakref
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from tracetui.job.secrets import mask_value
from tracetui.trace.metadata import CaveatKind
from tracetui.trace.records import Kind, Level, Phase, Role

from ..buffer.records import OpenRecord, OpenSlot
from ..core.patches import Function, patch
from ..core.session import Session, guarded
from ..messages import warn
from ..sources import source_line
from ..state.holdings import Parameter, gradient_of
from ..tensors.digest.deferred import batched
from ..tensors.reading import read_value
from ..torch_compat import eager as private

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass
class _Update:
    optimizer: Any
    before: list[tuple[Parameter, OpenRecord]] = field(default_factory=list)


class UpdateCapture:
    def __init__(self, session: Session) -> None:
        self.session = session
        self._update: _Update | None = None
        self._updates = 0
        self._gradients = 0
        self._counts_at_last_step = 0, 0
        self._has_warned = False
        self._started: weakref.WeakSet[Any] = weakref.WeakSet()

    def install(self) -> None:
        def before(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if torch.compiler.is_compiling():
                return None
            return self._before(optimizer, args, kwargs, sys._getframe(1))

        def after(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if not torch.compiler.is_compiling():
                self._after(sys._getframe(1))

        def wrap_scale(original: Function) -> Function:
            def scale(scaler: Any, *args: Any, **kwargs: Any) -> Any:
                self._meet_scaler(scaler)
                return original(scaler, *args, **kwargs)

            return scale

        def wrap_step(original: Function) -> Function:
            def step(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
                updates = self._meet_scaler(scaler)
                result = original(scaler, optimizer, *args, **kwargs)
                self._count_if_skipped(optimizer, updates)
                return result

            return step

        for hook in (before, after):
            private.hide_from_dynamo(hook.__code__, callees_too=True)
        # step() raises if one of these is removed while it goes through them.
        self.session.undo_at_close.append(register_optimizer_step_pre_hook(before).remove)
        self.session.undo_at_close.append(register_optimizer_step_post_hook(after).remove)
        patch(self.session, torch.amp.GradScaler, "scale", wrap_scale)
        patch(self.session, torch.amp.GradScaler, "step", wrap_step)
        self.session.steps.after_step.append(self._warn_if_no_gradients)

    def _warn_if_no_gradients(self, step: int, _: bool) -> None:
        updates, gradients = self._counts_at_last_step
        self._counts_at_last_step = self._updates, self._gradients
        if self._updates > updates and self._gradients == gradients and not self._has_warned:
            self._has_warned = True
            warn(
                f"step {step} held no gradients: no parameter of its optimizer had a .grad or a "
                ".main_grad. If they are kept elsewhere, record them with run.mark()."
            )

    @guarded
    def _meet_scaler(self, scaler: Any) -> int | None:
        if not scaler.is_enabled() or not self.session.on_training_thread():
            return None
        if scaler not in self._started:
            self._started.add(scaler)
            self.session.add(*self.session.state.start_scaler(scaler))
        return self._updates

    @guarded
    @batched()
    def _count_if_skipped(self, optimizer: Any, updates_before: int | None) -> None:
        if updates_before == self._updates:
            self._begin(optimizer)
            self._record_gradients(optimizer)
            self._finish(optimizer)

    @guarded
    def _before(
        self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType
    ) -> Arguments | None:
        session = self.session
        if not session.on_training_thread():
            text = "an optimizer stepped on another thread, whose training is not recorded"
            session.sink.caveat(CaveatKind.UNREAD, text)
            return None
        if private.is_tracing():
            return None
        session.forget_failed_update()
        if session.in_update:  # super().step(), or an optimizer inside another
            self._meet(optimizer)
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if session.is_setting_up(optimizer, frame, has_closure=callable(closure)):
            return None
        self._begin(optimizer)
        self._update = update = _Update(optimizer)
        session.update_frame = frame

        # With a closure, the forward and backward passes run inside step().
        if not callable(closure):
            self._gradients_ready(update)
            return None

        def run_closure(*inner: Any, **named: Any) -> Any:
            loss = closure(*inner, **named)
            self._gradients_ready(update)
            return loss

        if "closure" in kwargs:
            return args, {**kwargs, "closure": run_closure}
        return (args[0], run_closure, *args[2:]), kwargs

    def _meet(self, optimizer: Any) -> None:
        if optimizer not in self._started:
            self._started.add(optimizer)
            self.session.add(*self.session.state.start_optimizer(optimizer))

    def _begin(self, optimizer: Any) -> None:
        session = self.session
        session.steps.update_begins(optimizer)
        self._updates += 1
        session.start_introduced()
        self._meet(optimizer)

    @guarded
    @batched()
    def _gradients_ready(self, update: _Update) -> None:
        session = self.session
        session.has_trained = True
        if not session.backward_depth:
            session.phase = Phase.OPTIMIZER
        gradients = self._record_gradients(update.optimizer)
        if update.before:
            return
        for parameter, gradient in gradients:
            model, module, name, tensor = parameter
            if not session.wants(module, Level.LAYER):
                continue
            entry = OpenRecord(Kind.UPDATE, Phase.OPTIMIZER, Level.LAYER, name, model, module)
            entry.source = gradient.source
            entry.inputs = self._weight_and_state(update.optimizer, tensor)
            for reading in gradient.outputs:
                entry.inputs.append(reading.copy())
                entry.inputs[-1].seen = reading.id
            update.before.append((parameter, entry))
            if session.reader.follows_ops:
                own = update.optimizer.state.get(tensor)
                for each in (tensor, tensor.grad, *(own.values() if isinstance(own, dict) else ())):
                    if isinstance(each, torch.Tensor):
                        session.reader.writers.assign(each, (model, module))

    def _record_gradients(self, optimizer: Any) -> list[tuple[Parameter, OpenRecord]]:
        session = self.session
        source = source_line()
        label = session.state.label(optimizer)
        for at, group in enumerate(optimizer.param_groups):
            entry = OpenRecord(Kind.CONTEXT, Phase.OPTIMIZER, Level.STEP, f"{label} group {at}")
            entry.source = source
            for key, value in group.items():
                if isinstance(value, torch.Tensor):
                    entry.inputs += session.reader.tensor(str(key), value)
                elif key not in ("params", "param_names"):
                    entry.inputs += _hyperparameter(str(key), value)
            session.add(entry)
        found = []
        for parameter in session.state.parameters(optimizer):
            model, module, name, tensor = parameter
            if (gradient := gradient_of(tensor)) is not None:
                self._gradients += 1
                entry = OpenRecord(Kind.GRADIENT, Phase.OPTIMIZER, Level.STEP, name, model, module)
                entry.source = source
                entry.outputs = session.reader.read("gradient", gradient, at_boundary=True)
                session.add(entry)
                found.append((parameter, entry))
        return found

    def _weight_and_state(self, optimizer: Any, tensor: torch.Tensor) -> list[OpenSlot]:
        weight = self.session.reader.tensor("parameter", tensor, Role.TENSOR)
        return weight + self.session.state.optimizer_readings(optimizer.state, tensor)

    @guarded
    @batched()
    def _after(self, frame: FrameType) -> None:
        update = self._update
        if update is None or self.session.update_frame is not frame:
            return
        self._update = self.session.update_frame = None
        for parameter, entry in update.before:
            entry.outputs = self._weight_and_state(update.optimizer, parameter.tensor)
            self.session.add(entry)
        self._finish(update.optimizer)

    def _finish(self, optimizer: Any) -> None:
        session = self.session
        session.steps.update_ended(optimizer)
        if not session.backward_depth:
            session.phase = Phase.OPTIMIZER
            session.state.expect_snapshot()
            session.follow_level()


def _hyperparameter(name: str, value: object) -> list[OpenSlot]:
    value = mask_value(name, value)
    # Betas may follow a schedule; as numbers they leave the step's structure alone.
    if isinstance(value, tuple | list) and 0 < len(value) <= 4:
        return [read_value(f"{name}[{at}]", each) for at, each in enumerate(value)]
    return [read_value(name, value)]
