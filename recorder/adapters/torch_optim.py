"""torch.optim. Its global hooks report the steps of every subclass of Optimizer."""

import gc
import sys
from collections.abc import Mapping
from functools import partial
from itertools import islice
from traceback import walk_stack
from types import FrameType
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ..core.updates import UpdateRecorder
from ..state import flat_parameters
from ..state.updater import OptimizerGroup, Updater
from ..tensors.pieces import Piece
from ..torch_compat import eager as private
from . import Adapter, OptimizerClass

MOST_FRAMES = 8  # a scheduler and a trainer may each wrap step()


class TorchUpdater(Updater):
    """A view of a `torch.optim.Optimizer`."""

    def groups(self) -> list[OptimizerGroup]:
        return [
            OptimizerGroup(
                flat_parameters.unflattened(group["params"]),
                {key: each for key, each in group.items() if key not in ("params", "param_names")},
            )
            for group in self.optimizer.param_groups
        ]

    def state(self) -> Mapping[torch.Tensor, object]:
        return flat_parameters.split_state(getattr(self.optimizer, "state", {}))

    def gradient(self, parameter: torch.Tensor) -> torch.Tensor | Piece | None:
        piece = flat_parameters.gradient_of(parameter)
        return super().gradient(parameter) if piece is None else piece

    def parameter_ids(self) -> set[int]:
        """The ids of its parameters, with FSDP1's flat ones, which is what FSDP1's models list."""
        stepped = [each for group in self.optimizer.param_groups for each in group["params"]]
        return set(map(id, stepped + flat_parameters.unflattened(stepped)))

    def defaults(self) -> Mapping[str, object]:
        return getattr(self.optimizer, "defaults", {})

    def is_setup_call(self, frame: FrameType) -> bool:
        # torch.distributed.checkpoint steps an optimizer with no state, to save or load it.
        module, function = private.CHECKPOINT_SETUP
        for caller, _ in islice(walk_stack(frame), MOST_FRAMES):
            if caller.f_code.co_name == function:
                return caller.f_globals.get("__name__") == module
        return False


def live_updaters() -> list[Updater]:
    """Every optimizer in the process, in an order that is the same in every run."""
    # type(), because isinstance() runs the `__class__` property of lazy proxies.
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, torch.optim.Optimizer)}
    built = [each for each in objects if type(each) in kinds and "param_groups" in vars(each)]
    return sorted(
        map(TorchUpdater, built),
        key=lambda each: (type(each.optimizer).__name__, [p.numel() for p in each.parameters()]),
    )


def _install(updates: UpdateRecorder) -> None:
    def before(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling():
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        closure = updates.step_called(TorchUpdater, optimizer, sys._getframe(1), closure)
        if closure is None:
            return None
        if "closure" in kwargs:
            return args, {**kwargs, "closure": closure}
        return (args[0], closure, *args[2:]), kwargs

    def after(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not torch.compiler.is_compiling():
            updates.end(sys._getframe(1))

    for hook in before, after:
        private.hide_from_dynamo(hook.__code__, callees_too=True)
    # step() raises if a hook is removed while it goes through them.
    add = partial(updates.session.patches.add, until_close=True)
    add("optimizer pre-hook", register_optimizer_step_pre_hook(before).remove)
    add("optimizer post-hook", register_optimizer_step_post_hook(after).remove)


ADAPTER = Adapter(
    optimizers=[OptimizerClass("torch.optim", "Optimizer", None, TorchUpdater)], install=_install
)
