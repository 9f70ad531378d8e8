"""The events of a recording, for the parts that act on them."""

from typing import Any

import torch

from ..buffer.records import OpenSlot
from ..buffer.step_buffer import StepBuffer
from ..state.updater import Updater


class Listener:
    """The base of all that acts on a recording's events.

    Override what you need, and call `session.listen(self)`.
    Listeners are called in the order in which they were added. A failure stops the recording.
    """

    def step_begins(self) -> None:
        """Before the step's settings and generators are read."""

    def work_begins(self, *, new_batch: bool) -> None:
        """Before a batch is fetched, or an outermost pass runs, outside of any update."""

    def ends_are_given(self) -> None:
        """The first optimizer is about to step, or the script to end its first step by hand."""

    def forward_begins(self) -> None:
        """Before an outermost module call."""

    def stateless_module_runs(self, module: torch.nn.Module) -> None:
        """The outermost call is of a module with no weights that is in no model, such as a loss."""

    def backward_begins(self, roots: Any, *, outermost: bool) -> None:
        """Before autograd runs the graph behind these roots."""

    def gradient_computed(
        self, parameter: torch.Tensor, gradient: torch.Tensor, slot: OpenSlot
    ) -> None:
        """A gradient was read on its way to a parameter that has no `.grad` yet."""

    def gradient_moves(self, parameter: torch.Tensor) -> None:
        """A library's hook is about to move the `.grad` that was just accumulated."""

    def backward_returned(self, *, outermost: bool, accumulated: bool) -> None:
        """A backward pass is over. `accumulated` is false for autograd.grad, and if it raised."""

    def gradients_accumulated(self) -> None:
        """The outermost backward pass is over, and has filled `.grad`."""

    def optimizer_called(self, updater: Updater) -> None:
        """An optimizer's step method was called, even if that is no update of its own."""

    def update_begins(self) -> None:
        """Before an update, or before `run.step()` ends a step."""

    def load_begins(self, module: torch.nn.Module) -> None:
        """Before the module's `load_state_dict`."""

    def level_may_change(self) -> None:
        """A safe point at which to follow `steps.level`."""

    def before_write(self, step: int, part: StepBuffer) -> None:
        """A step, or a part of a long one, is about to be written."""

    def step_written(self, step: int, can_stop: bool) -> None:
        """A step is complete. If `can_stop`, raising StopRun still ends the run."""

    def run_ends(self, *, has_failed: bool) -> None:
        """The last moment at which to end a step."""

    def run_finished(self) -> None:
        """The script ended normally, and its last step is written."""

    def run_failed(self) -> None:
        """The script raised, and what is left of the trace is about to be written."""
