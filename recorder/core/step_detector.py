"""The state machine that decides where steps end. It knows no tensors and writes nothing."""

import weakref
from collections.abc import Callable, Set
from enum import Enum, auto


class StepState(Enum):
    """How far the open step has come."""

    OPEN = auto()  # what runs belongs to the step
    UPDATED = auto()  # an update has ended, and what follows may belong to the next step
    TENTATIVELY_ENDED = auto()  # the next step seems to have begun


class StepAction(Enum):
    """What the caller must do with the records, in the order given."""

    END = auto()  # read the state, and set apart what belongs to the next step
    COMMIT = auto()  # write the step that has ended


Actions = tuple[StepAction, ...]

_TO_COMMIT: dict[StepState, Actions] = {
    StepState.OPEN: (),
    StepState.UPDATED: (StepAction.END, StepAction.COMMIT),
    StepState.TENTATIVELY_ENDED: (StepAction.COMMIT,),
}


class StepDetector:
    """Decides where steps end, from the order of batches, passes and updates.

    A step ends at the first batch or forward pass after its update.
    With several optimizers that may be too early: a GAN runs a forward pass between its two
    updates. The end is then tentative. It is withdrawn when another optimizer steps, and committed
    at the next batch or when the same optimizer steps again.

    Parameters are given by their ids. `trainable` gives those that any optimizer may update.
    """

    def __init__(self, trainable: Callable[[], Set[int]]) -> None:
        self.state = StepState.OPEN
        self.is_manual = False  # the script ends its steps with run.step()
        self.has_updated = False
        self._trainable = trainable
        self._is_first_step = True
        self._optimizers: dict[int, weakref.ref[object]] = {}  # that have stepped in it, by id
        self._updated: set[int] = set()  # their parameters

    def batch_begins(self) -> Actions:
        return self.commit()

    def pass_begins(self) -> Actions:
        """An outermost forward or backward pass begins."""
        if self.state is not StepState.UPDATED:
            return ()
        # The first step always waits: optimizers and run.step() are known only once they are used.
        if self._is_first_step or self._others_may_step():
            self.state = StepState.TENTATIVELY_ENDED
            return (StepAction.END,)
        return self.commit()

    def update_begins(self, optimizer: object, parameters: Set[int]) -> Actions:
        earlier = self._optimizers.get(id(optimizer))
        repeats = earlier is not None and earlier() is optimizer
        # After a forward pass, another optimizer may have taken an earlier one's place.
        replaces = self.state is StepState.TENTATIVELY_ENDED and (
            any(each() is None for each in self._optimizers.values())
            or not self._updated.isdisjoint(parameters)
        )
        if repeats or replaces:
            return self.commit()
        self.reopen()
        return ()

    def update_ended(self, optimizer: object, parameters: Set[int]) -> None:
        if not self.is_manual:
            self._optimizers[id(optimizer)] = weakref.ref(optimizer)
            self._updated |= parameters
            self.state, self.has_updated = StepState.UPDATED, True

    def end_manually(self) -> Actions:
        """End the step here. From the first call on, updates end no step."""
        self.is_manual = True
        self.state = StepState.UPDATED
        return self.commit()

    def run_failed(self, more_may_change: Callable[[Set[int]], bool]) -> Actions:
        """The run has raised.

        The step stays incomplete if more was to come after its update, such as an average's.
        `more_may_change` is given the parameters that were updated.
        """
        if self.state is StepState.OPEN:
            return ()
        if self.state is StepState.UPDATED and more_may_change(self._updated):
            return ()
        return self.pass_begins() if self._others_may_step() else self.commit()

    def commit(self) -> Actions:
        """End the step for good, if it has had an update."""
        actions = _TO_COMMIT[self.state]
        if actions:
            self.state, self._is_first_step = StepState.OPEN, False
            self._optimizers, self._updated = {}, set()
        return actions

    def reopen(self) -> None:
        self.state = StepState.OPEN

    def _others_may_step(self) -> bool:
        return not self._trainable() <= self._updated
