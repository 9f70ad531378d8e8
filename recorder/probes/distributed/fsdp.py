"""FSDP2: which parameter stands for which, and when a sharded gradient is ready."""

import weakref
from functools import partial
from typing import Any

import torch

from tracetui.trace.metadata import CaveatKind
from tracetui.trace.records import Phase

from ...core.patches import Function
from ...core.session import Session, guarded
from ...torch_compat import c10d as private
from ..compiled.imports import LatePatches
from .gradients import Gradients
from .groups import is_distributed
from .native import followed_by
from .shards import mesh_group


class FsdpCapture:
    def __init__(self, session: Session, gradients: Gradients) -> None:
        self.session = session
        self.is_reducing = False
        self._gradients = gradients
        self._parameters: weakref.WeakSet[Any] = weakref.WeakSet()
        self._reduced: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()

    def install(self, late: LatePatches) -> None:
        late.patch(*private.FSDP_PARAMETER, "to_unsharded", partial(followed_by, self._meet))
        late.patch(*private.FSDP_GROUP, "post_backward", self._wrap_reduce)
        late.patch(*private.FSDP_GROUP, "finalize_backward", partial(followed_by, self._finalized))

    @guarded
    def _meet(self, parameter: Any, _: object) -> None:
        self._parameters.add(parameter)

    def stand_ins(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        return [
            (stand_in, parameter.sharded_param)
            for parameter in self._parameters
            for stand_in in private.stand_ins(parameter)
        ]

    def _wrap_reduce(self, original: Function) -> Function:
        def post_backward(group: Any, /, *args: Any, **kwargs: Any) -> Any:
            phase = self._reduce_begins(group)
            if phase is None:
                return original(group, *args, **kwargs)
            try:
                return original(group, *args, **kwargs)
            finally:
                self.session.phase, self.is_reducing = phase, False

        return post_backward

    @guarded
    def _reduce_begins(self, group: Any) -> Phase | None:
        session = self.session
        try:
            if not (group.reduce_grads and session.on_training_thread() and is_distributed()):
                return None
            if group.all_reduce_grads and any(map(_has_gradient, group.fsdp_params)):
                self._reduced[group] = False
        except AttributeError:
            session.sink.caveat(CaveatKind.UNSEEN, "FSDP2's reduce, on this release of torch")
            return None
        phase, session.phase, self.is_reducing = session.phase, Phase.REDUCE, True
        return phase

    @guarded
    def _finalized(self, group: Any, _: object) -> None:
        """Only now has the current stream waited for the reduce."""
        if group in self._reduced:
            self._reduced[group] = True
            if not self.session.backward_depth:  # a pipeline schedule reduces by itself
                self.record_reduces()

    def record_reduces(self) -> None:
        by_ranks: dict[str, list[torch.Tensor]] = {}
        for group in [each for each, is_ready in self._reduced.items() if is_ready]:
            del self._reduced[group]
            tensors = by_ranks.setdefault(mesh_group(group.mesh_info.mesh), [])
            tensors += [each.sharded_param for each in reversed(group.fsdp_params)]
        for ranks, tensors in by_ranks.items():
            self._gradients.record_reduced(tensors, ranks, in_place=False)


def _has_gradient(parameter: Any) -> bool:
    return parameter.unsharded_accumulated_grad is not None or any(
        each.grad is not None for each in private.stand_ins(parameter)
    )
