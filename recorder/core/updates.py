"""Records each update: hyperparameters, gradients, and weights and state before and after.

Adapters say when an update begins and ends, and give an `Updater` to read it through.
"""

import sys
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch

from tracetui.job.secrets import mask_value
from tracetui.trace.metadata import CaveatKind
from tracetui.trace.records import Kind, Level, Phase
from tracetui.trace.vocabulary import RecordName, SlotName, group_name

from ..buffer.collector import collector_paused
from ..buffer.records import OpenRecord, OpenSlot
from ..messages import warn
from ..sources import source_line
from ..state.state_reader import Parameter, state_items
from ..state.updater import Updater
from ..tensors.cuda import captures
from ..tensors.digest.deferred import batched
from ..tensors.pieces import Piece
from ..tensors.slots import read_value
from ..torch_compat import eager as private
from .listeners import Listener
from .patches import Function
from .session import Session, guarded


@dataclass
class _RunningUpdate:
    updater: Updater
    records: list[tuple[torch.Tensor, OpenRecord]] = field(default_factory=list)  # with inputs only
    # Under --sketch, each gradient's record with its count of writes so far.
    gradients: list[tuple[Parameter, OpenRecord, int]] = field(default_factory=list)
    stepped: set[int] = field(default_factory=set)  # the parameters of inner optimizers so far


class UpdateRecorder(Listener):
    """Records each update that an adapter reports, and tells `Steps` of it."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.count = 0
        self._update: _RunningUpdate | None = None
        self._step_has_update = self._step_has_gradient = self._has_warned = False
        self._has_updated_in_backward = False
        # By id, as an optimizer may not be hashable.
        self._called_early: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()

    def wrap_step(self, view: type[Updater], original: Function) -> Function:
        """Make each call of an optimizer's method one update, whatever it calls inside."""

        def step(optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return original(optimizer, *args, **kwargs)
            # The frame is not kept in a local: that cycle would keep the optimizer alive.
            self.step_called(view, optimizer, sys._getframe())
            result = original(optimizer, *args, **kwargs)
            self.end(sys._getframe())
            return result

        return step

    @guarded
    def step_called(
        self, view: type[Updater], optimizer: object, frame: FrameType, closure: object = None
    ) -> Function | None:
        """An optimizer's step runs in this frame. Returns what to call in place of `closure`."""
        updater = view(optimizer)
        replacement = self._begin(updater, frame, closure if callable(closure) else None)
        if self.session.loop.on_training_thread() and not private.is_tracing():
            for listener in self.session.listeners:
                listener.optimizer_called(updater)
        return replacement

    @guarded
    def begin(self, updater: Updater, frame: FrameType) -> None:
        """An update that calls no step method, such as a compiled one, runs in this frame."""
        self._begin(updater, frame, None)

    @guarded
    @collector_paused()
    @batched()
    def end(self, frame: FrameType) -> None:
        """The update that began in this frame, if one did, is done."""
        update = self._update
        if update is None or not self.session.loop.leave_update(frame):
            return
        self._update = None
        state = update.updater.state()
        for parameter, record in update.records:
            record.outputs = self._read_weight_and_state(parameter, state)
            self.session.steps.add(record)
        self._record_changed_gradients(update)
        self._count_end(update.updater)

    def _record_changed_gradients(self, update: _RunningUpdate) -> None:
        # An optimizer may clip inside its step. A device's digests are not known yet.
        for (model, module, name, tensor), given, writes in update.gradients:
            if not tensor.is_cpu and _writes(tensor) == writes:
                continue
            slots = self.session.reader.read(name, update.updater.gradient(tensor))
            if slots and [each.digest for each in slots] != [each.digest for each in given.outputs]:
                about = Phase.OPTIMIZER, Level.STEP, RecordName.CHANGED_GRADIENT, model, module
                self.session.steps.add(OpenRecord(Kind.CONTEXT, *about, inputs=slots))

    @guarded
    @batched()
    def add_skipped(self, updater: Updater) -> None:
        """Count an update that was left out for its gradients, and record those."""
        self._count_begin(updater)
        self._record_hyperparameters(updater)
        self._record_gradients(updater)
        self._count_end(updater)

    @guarded
    def add_unread(self, updater: Updater) -> None:
        """Count an update that has already run."""
        self._count_begin(updater)
        self._count_end(updater)

    def gradients_accumulated(self) -> None:
        if self._has_updated_in_backward:
            self._has_updated_in_backward = False
            self.session.state.expect_snapshot()

    def step_written(self, step: int, can_stop: bool) -> None:
        if self._step_has_update and not (self._step_has_gradient or self._has_warned):
            self._has_warned = True
            warn(
                f"step {step} held no gradients: no parameter of its optimizer had a .grad or a "
                ".main_grad. If they are kept elsewhere, record them with run.mark()."
            )
        self._step_has_update = self._step_has_gradient = False

    def _begin(
        self, updater: Updater, frame: FrameType, closure: Function | None
    ) -> Function | None:
        session, loop = self.session, self.session.loop
        if not loop.on_training_thread():
            text = "an optimizer stepped on another thread, whose training is not recorded"
            session.sink.caveat(CaveatKind.UNREAD, text)
            return None
        if private.is_tracing():
            return None
        loop.forget_failed_update()
        if loop.in_update:  # super().step(), or an optimizer inside another
            self._inner_step_begins(updater)
            return None
        if updater.is_setup_call(frame) or (closure is None and self._is_empty_call(updater)):
            return None
        self._count_begin(updater)
        self._update = update = _RunningUpdate(updater)
        loop.enter_update(frame)
        if updater.has_inner_optimizer:
            loop.gradients_ready()
            self._record_hyperparameters(updater)
            self._step_has_gradient = True  # a step that is skipped for an overflow shows none
            return None
        if closure is None:
            self._gradients_ready(update)
            return None

        # The forward and backward passes run inside the step.
        def run_closure(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            self._gradients_ready(update)
            return loss

        return run_closure

    def _inner_step_begins(self, inner: Updater) -> None:
        update = self._update
        if update is None or not update.updater.has_inner_optimizer:
            self.session.add(*self.session.state.start_optimizer(inner))
        elif not inner.has_inner_optimizer:
            wanted = update.updater.stepped_by(inner) - update.stepped
            update.stepped |= wanted
            with batched():
                self._begin_records(update, self._record_gradients(update.updater, wanted))

    def _is_empty_call(self, updater: Updater) -> bool:
        # Scripts step an optimizer once before training, only to create its state.
        loop, key = self.session.loop, id(updater.optimizer)
        if loop.has_computed or loop.has_trained or key in self._called_early:
            return False
        self._called_early[key] = updater.optimizer
        # A loop may work out its gradients by hand, with no pass that the recorder sees.
        gradients = map(updater.gradient, updater.parameters())
        return not any(each is not None and _may_be_nonzero(each) for each in gradients)

    def _count_begin(self, updater: Updater) -> None:
        self.session.steps.update_begins(updater.optimizer, updater.parameter_ids())
        self.count += 1
        self._step_has_update = True
        self.session.start_registered_models()
        self.session.add(*self.session.state.start_optimizer(updater))

    def _count_end(self, updater: Updater) -> None:
        self.session.steps.update_ended(updater.optimizer, updater.parameter_ids())
        if self.session.loop.backward_depth:
            self._has_updated_in_backward = True
        else:
            self.session.loop.begin_optimizer()
            self.session.state.expect_snapshot(updater.optimizer)
            self.session.follow_level()

    @guarded
    @collector_paused()
    @batched()
    def _gradients_ready(self, update: _RunningUpdate) -> None:
        self.session.loop.gradients_ready()
        self._record_hyperparameters(update.updater)
        gradients = self._record_gradients(update.updater)
        if self.session.reader.sketcher is not None:
            update.gradients = [(each, given, _writes(each.tensor)) for each, given in gradients]
        if not update.records:  # a closure may run several times
            self._begin_records(update, gradients)

    def _begin_records(
        self, update: _RunningUpdate, gradients: list[tuple[Parameter, OpenRecord]]
    ) -> None:
        session, state = self.session, update.updater.state()
        kind, phase, level = Kind.UPDATE, Phase.OPTIMIZER, Level.LAYER
        for (model, module, name, tensor), gradient in gradients:
            if not session.wants(module, level):
                continue
            record = OpenRecord(kind, phase, level, name, model, module)
            record.source = gradient.source
            record.inputs = self._read_weight_and_state(tensor, state)
            for slot in gradient.outputs:
                record.inputs.append(slot.copy())
                record.inputs[-1].seen = slot.id
            update.records.append((tensor, record))
            if session.reader.follows_ops:
                for each in tensor, tensor.grad, *dict(state_items(state, tensor)).values():
                    if isinstance(each, torch.Tensor):
                        session.reader.writers.assign(each, (model, module))

    def _record_hyperparameters(self, updater: Updater) -> None:
        session, source = self.session, source_line()
        label = session.state.label(updater.optimizer)
        for at, group in enumerate(updater.groups()):
            record = OpenRecord(Kind.CONTEXT, Phase.OPTIMIZER, Level.STEP, group_name(label, at))
            record.source = source
            for key, value in group.hyperparameters.items():
                record.inputs += self._read_hyperparameter(str(key), value)
            session.add(record)

    def _record_gradients(
        self, updater: Updater, only: set[int] | None = None
    ) -> list[tuple[Parameter, OpenRecord]]:
        if self.session.steps.is_loss_only:
            self._step_has_gradient = True  # for all that is known
            return []
        session, source = self.session, source_line()
        found, kind, phase, level = [], Kind.GRADIENT, Phase.OPTIMIZER, Level.STEP
        for parameter in session.state.parameters(updater):
            model, module, name, tensor = parameter
            if only is not None and id(tensor) not in only:
                continue
            if (gradient := updater.gradient(tensor)) is not None:
                self._step_has_gradient = True
                record = OpenRecord(kind, phase, level, name, model, module)
                record.source = source
                record.outputs = session.reader.read(SlotName.GRADIENT, gradient, at_boundary=True)
                session.steps.add(record)
                found.append((parameter, record))
        return found

    def _read_hyperparameter(self, name: str, value: object) -> list[OpenSlot]:
        if isinstance(value, torch.Tensor):
            return self.session.reader.tensor(name, value)
        value = mask_value(name, value)
        # Betas may follow a schedule; as numbers they leave the step's structure alone.
        if isinstance(value, tuple | list) and 0 < len(value) <= 4:
            return [read_value(f"{name}[{at}]", each) for at, each in enumerate(value)]
        return [read_value(name, value)]

    def _read_weight_and_state(
        self, parameter: torch.Tensor, state: Mapping[torch.Tensor, object]
    ) -> list[OpenSlot]:
        read = self.session.reader.read
        slots = read(SlotName.PARAMETER, self.session.state.reader.weight(parameter))
        for name, value in state_items(state, parameter):
            slots += read(name, value)
        return slots


def _writes(parameter: torch.Tensor) -> int:
    return 0 if parameter.grad is None else private.version(parameter.grad)


def _may_be_nonzero(gradient: torch.Tensor | Piece) -> bool:
    if isinstance(gradient, Piece):
        return True  # on another rank
    if gradient.is_sparse or private.has_python_dispatch(gradient):
        return True  # looking into a sharded tensor could start a collective
    if gradient.is_cuda and captures.is_open():
        return True  # looking would fail the capture
    with private.unobserved():
        return bool(gradient.any())
