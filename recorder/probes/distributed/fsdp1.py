"""FSDP1: which parameters it has flattened, and their gradients before and after its reduce."""

from typing import Any

import torch
import torch.distributed as dist

from tracetui.trace.records import Phase

from ...core.instances import on_each_instance
from ...core.patches import enclosed_by
from ...core.session import Session, guarded
from ...fingerprint.machine import is_distributed
from ...state import flat_parameters
from ...tensors.groups import grid_text, members
from ...torch_compat import fsdp1 as private
from ...torch_compat.features import FSDP1
from .gradients import GradientRecorder


class Fsdp1Capture:
    """Registers FSDP1's flat parameters, and records their gradients around each reduce."""

    def __init__(self, session: Session, gradients: GradientRecorder) -> None:
        self.session = session
        self.is_reducing = False
        self._gradients = gradients
        self._reduced: dict[str, dict[int, torch.Tensor]] = {}  # by group and id

    def install(self) -> None:
        patches = self.session.patches
        self.session.state.reader.cut_weights.append(flat_parameters.weight_of)
        on_each_instance(self.session, *private.WRAPPER, self._register)
        reducing = enclosed_by(self._reduce_begins, self._reduce_ends)
        for name in private.REDUCES:
            patches.wrap_on_import(*private.RUNTIME, name, reducing)

    @guarded
    def _register(self, wrapper: Any) -> None:
        flat = private.flat_parameter(wrapper)
        if flat is None or not (dist.is_initialized() and FSDP1.is_on()):
            return
        flat_parameters.register(flat, private.first_in_shard(wrapper), _group_of(wrapper))
        settings = {
            "sharding_strategy": wrapper.sharding_strategy.name,
            "group_size": wrapper.world_size,
        }
        self.session.sink.describe({f"layout.fsdp.{key}": each for key, each in settings.items()})

    @guarded
    def _reduce_begins(self, wrapper: Any) -> Phase | None:
        flat = private.flat_parameter(wrapper)
        if flat is None or not (self.session.loop.on_training_thread() and is_distributed()):
            return None
        gradients = list(flat_parameters.local_gradients(flat))[::-1]  # in the likely order
        self._gradients.record_local(gradients)
        due = self._reduced.setdefault(_group_of(wrapper), {})
        due.update((id(parameter), parameter) for parameter, _ in gradients)
        self.is_reducing = True
        return self.session.loop.begin_reduce()

    def _reduce_ends(self, phase: Phase) -> None:
        self.is_reducing = False
        self.session.loop.end_reduce(phase)

    def record_reduces(self) -> None:
        """Record the reduced gradients, once the outermost backward pass has returned."""
        reduced, self._reduced = self._reduced, {}
        for group, parameters in reduced.items():
            self._gradients.record_reduced(list(parameters.values()), group, in_place=False)


def _group_of(wrapper: Any) -> str:
    rank, replicating = dist.get_rank(), private.replicating_group(wrapper)
    replicas = (rank,) if replicating is None else members(replicating)
    return grid_text(rank, members(wrapper.process_group), replicas)
