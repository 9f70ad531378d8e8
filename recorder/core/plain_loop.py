"""Finds the steps of a loop that no known optimizer drives.

A step ends where the weights have changed after a backward pass. With no backward pass, each
outermost forward pass is a step.
"""

from collections.abc import Callable

import torch

from tracetui.trace.metadata import CaveatKind
from tracetui.trace.records import Level, Phase

from ..buffer.records import OpenRecord
from ..fingerprint.machine import is_capturing_graph
from ..state.registry import parameters_of
from ..state.updater import Updater
from .listeners import Listener
from .session import Session
from .weight_watch import WeightWatch

# How many steps are held in case an optimizer is built later, or run.step() is called. They count
# steps and not records, so that every level numbers the steps alike.
MOST_HELD_FORWARDS = 1000
MOST_HELD_UPDATES = 100
MOST_HELD_UPDATES_WITHOUT_RUN = 2
STEPS_TO_CHANGE_IN = 16  # beside an optimizer, a plain tensor that has not is no weight
LAST_UPDATE_UNREAD = "the weights after the last gradient could not be read: no variable holds them"


class PlainLoop(Listener):
    """Proposes step ends to `Steps`, from the passes that the probes report."""

    def __init__(self, session: Session, has_optimizer: Callable[[], bool]) -> None:
        self.session = session
        self._steps = session.steps
        self._has_optimizer = has_optimizer  # whether the process holds one, stepped or not
        self._weights = WeightWatch(session.models, session.state, session.reader)
        self._has_backward = self._has_model = False
        self._awaits_change = self._forward_has_ended = False
        self._is_settled: bool | None = None  # False: an optimizer exists, so wait until the end
        # The ids of the last records before: the last pass ended, and the next one began.
        self._pass_ended = 0
        self._work_began: int | None = None
        self._until_backward: list[int] = []
        self._for_layer_level: list[int] = []
        self._until_update: list[int] = []
        self._steps.add_to_state(self._plain_state)

    @property
    def is_inference(self) -> bool:
        """Whether nothing has trained so far."""
        return not (
            self._has_backward or self.session.loop.has_trained or self._steps.has_optimizer
        )

    def add_result(self, record: OpenRecord, *, stays_in_layer_level: bool = False) -> None:
        """Add a record that inference needs, and that the loss of a backward pass replaces."""
        if self.is_inference:
            (self._for_layer_level if stays_in_layer_level else self._until_backward).append(
                record.id
            )
            self.session.add(record)

    def add_transform(self, record: OpenRecord) -> None:
        """Add a record that an optimizer's gradients replace."""
        self._until_update.append(record.id)
        self.session.add(record)

    def work_begins(self, *, new_batch: bool) -> None:
        if self._awaits_change:
            if self._work_began is None:
                self._work_began = self._last_id()
            self._end_if_changed(Phase.DATA)
        elif new_batch:
            self._end_forward_step()

    def load_begins(self, module: torch.nn.Module) -> None:
        # Loading earlier weights may undo the last update, which would then go unseen.
        is_trained = self._awaits_change and self._steps.finds_ends
        if is_trained and self._weights.watches_any(parameters_of(module)):
            self._end_if_changed(Phase.DATA)

    def pass_begins(self, *, has_weights: bool) -> None:
        """An outermost forward pass begins. Beside a model, a loss or a metric makes no step."""
        if not (self.is_inference and self._steps.finds_ends):
            return
        if has_weights and not self._has_model:
            self._has_model, self._forward_has_ended = True, False
            self._steps.withdraw_ends()
        if has_weights or not self._has_model:
            self._end_forward_step()

    def pass_ended(self) -> None:
        if self.is_inference:
            self._forward_has_ended, self._pass_ended = True, self._last_id()

    def leaves_reached(
        self, leaves: list[torch.Tensor], *, follows_module: bool, is_functional: bool = False
    ) -> None:
        """An outermost backward pass leads to these tensors."""
        if is_capturing_graph():
            return
        if not self._has_backward:
            self._has_backward, self._is_settled = True, None
            self._steps.withdraw_ends()
            self._drop_results()
        if self._awaits_change and self._weights.take_replacements(leaves):
            self._end_if_changed(Phase.FORWARD, end=self._work_began)
        elif self._awaits_change and not follows_module:  # a module may write its own weights
            self._end_if_changed(Phase.FORWARD)
        self._weights.watch(leaves, modules=self._steps.finds_ends, is_functional=is_functional)
        self._awaits_change = True

    def backward_ended(self, *, accumulated: bool) -> None:
        if not self._awaits_change:
            return
        self._pass_ended, self._work_began = self._last_id(), None
        if accumulated:
            self._weights.note_gradients()
        if self._steps.finds_ends:
            self.session.state.expect_snapshot()
            if accumulated and not self._steps.is_loss_only:
                self._weights.read_gradients()

    def ends_are_given(self) -> None:
        self._weights.forget_records()
        if self._steps.has_optimizer:
            self._awaits_change = False
            self._weights.leave_to_optimizers()
            self._drop_results()
            self._drop(self._until_update)

    def optimizer_called(self, updater: Updater) -> None:
        self._weights.exclude(updater)

    def step_written(self, step: int, can_stop: bool) -> None:
        if self._steps.has_optimizer:
            self._weights.keep_only_changing(is_final=self._steps.written >= STEPS_TO_CHANGE_IN)
        self._until_backward.clear()
        self._for_layer_level.clear()
        self._until_update.clear()

    def run_ends(self, *, has_failed: bool) -> None:
        if has_failed:
            if self._steps.held_ends and self._has_optimizer():
                self._steps.withdraw_ends()
            return
        has_late_weights = self._weights.name_last_changes()
        if not self._steps.finds_ends:
            has_changed = self._awaits_change and self._has_changed()
            if self._steps.is_manual and (has_changed or has_late_weights):
                self._steps.expect_last_state()
        elif self._awaits_change and self._has_changed():
            closing = self._weights.gradient_records() + self._steps.state_records()
            self._steps.propose_end(self._pass_ended, None, closing, None)
        elif self._forward_has_ended and self.is_inference:
            self._steps.propose_end(self._last_id(), None, self._steps.state_records(), None)
        if self._awaits_change and self._weights.has_replaced_a_weight:
            self.session.sink.caveat(CaveatKind.UNREAD, LAST_UPDATE_UNREAD)
            self._steps.expect_last_state()

    def _plain_state(self) -> list[OpenRecord]:
        can_look = not (is_capturing_graph() or self._steps.has_optimizer)
        if can_look and self._weights.plain_has_changed():
            self._awaits_change = False
        return self._weights.state_records()

    def _has_changed(self) -> bool:
        has_changed = not is_capturing_graph() and self._weights.has_changed()
        self._awaits_change &= not has_changed
        return has_changed

    def _end_if_changed(self, next_phase: Phase, end: int | None = None) -> None:
        if not (self._has_changed() and self._steps.finds_ends):
            return
        closing = self._weights.gradient_records() + self._steps.state_records()
        self._steps.propose_end(self._pass_ended, end, closing, next_phase)
        self._weights.release_models()
        most = MOST_HELD_UPDATES if self.session.has_run else MOST_HELD_UPDATES_WITHOUT_RUN
        self._release_after(min(most, self.session.options.max_steps or most))

    def _end_forward_step(self) -> None:
        if self._forward_has_ended and self.is_inference and self._steps.finds_ends:
            self._forward_has_ended = False
            self._steps.propose_end(self._pass_ended, None, [], Phase.DATA)
            self._release_after(MOST_HELD_FORWARDS)

    def _release_after(self, count: int) -> None:
        if self._is_settled is None and self._steps.held_ends >= count:
            self._is_settled = not self._has_optimizer()
        if self._is_settled:
            self._steps.release_ends()
            self.session.loop.timelines.forget_old_step()
        self.session.follow_level()

    def _last_id(self) -> int:
        ids = self.session.buffer.ids
        return ids[-1] if ids else 0

    def _drop_results(self) -> None:
        buffer = self.session.buffer
        for position in map(buffer.position, self._for_layer_level):
            if position is not None:
                buffer.amend(position, level=Level.LAYER)
        self._for_layer_level.clear()
        self._drop(self._until_backward)

    def _drop(self, ids: list[int]) -> None:
        buffer, dropped = self.session.buffer, set(ids)
        if dropped:
            buffer.rearrange(0, [at for at, each in enumerate(buffer.ids) if each not in dropped])
        ids.clear()
