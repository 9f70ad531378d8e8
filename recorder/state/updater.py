"""The updater protocol: what the recorder needs to know of an optimizer of any kind."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch

from ..tensors.pieces import Piece
from .state_reader import gradient_of


class OptimizerGroup(NamedTuple):
    """Parameters that are updated with the same hyperparameters."""

    parameters: Sequence[torch.Tensor]
    hyperparameters: Mapping[str, object]


class Updater(ABC):
    """A view of one optimizer. An adapter subclasses it for its library.

    A view is made whenever one is needed, so it keeps nothing of its own. It must change nothing
    in the optimizer, and what it returns must not refer to the optimizer, which would stay alive.

    An optimizer that steps flat partitions still lists the model's own parameters. It gives this
    rank's `Piece` of each gradient and of each tensor of state, the master weight among them.
    """

    # Its step runs an optimizer of master weights, whose state it gives as its own. Gradients are
    # then read as that one gets them, unscaled and clipped.
    has_inner_optimizer = False

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer

    @abstractmethod
    def groups(self) -> Sequence[OptimizerGroup]:
        """All that it updates, in the same order in every run."""

    def state(self) -> Mapping[torch.Tensor, object]:
        """By parameter, a dict of what is carried to the next update, such as the momentum."""
        return {}

    def gradient(self, parameter: torch.Tensor) -> torch.Tensor | Piece | None:
        """The gradient that the update is about to use."""
        return gradient_of(parameter)

    def stepped_by(self, inner: "Updater") -> set[int]:
        """The ids of the parameters that this step of the inner optimizer is about to update."""
        return self.parameter_ids()

    def inner_optimizers(self) -> Sequence[torch.optim.Optimizer]:
        """Those that step master weights, if the first release read the weights beside them."""
        return ()

    def defaults(self) -> Mapping[str, object]:
        """The hyperparameters that it was built with, for the fingerprint."""
        return {}

    def is_setup_call(self, frame: FrameType) -> bool:
        """Whether the step that runs in this frame is known to do no more than create the state."""
        return False

    def parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.groups() for parameter in group.parameters]

    def parameter_ids(self) -> set[int]:
        return set(map(id, self.parameters()))

    def weak(self) -> "Callable[[], Updater | None]":
        """Like a weak reference: it gives a view for as long as the optimizer lives."""
        reference, view = weakref.ref(self.optimizer), type(self)
        return lambda: None if (optimizer := reference()) is None else view(optimizer)
