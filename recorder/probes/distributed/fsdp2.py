"""FSDP2: when it reduces its gradients, and which copies of a parameter it keeps."""

import weakref
from typing import Any

import torch

from tracetui.trace.metadata import CaveatKind
from tracetui.trace.records import Phase

from ...core.patches import enclosed_by, followed_by
from ...core.session import Session, guarded
from ...fingerprint.machine import is_distributed
from ...torch_compat import c10d as private
from .gradients import GradientRecorder
from .layout import mesh_group


class Fsdp2Capture:
    """Notes FSDP2's unsharded copies, and records each sharded gradient once it is ready."""

    def __init__(self, session: Session, gradients: GradientRecorder) -> None:
        self.session = session
        self.is_reducing = False
        self._gradients = gradients
        self._parameters: weakref.WeakSet[Any] = weakref.WeakSet()
        self._reduced: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()

    def install(self) -> None:
        wrap = self.session.patches.wrap_on_import
        wrap(*private.FSDP_PARAMETER, "to_unsharded", followed_by(self._register))
        reducing = enclosed_by(self._reduce_begins, self._reduce_ends)
        wrap(*private.FSDP_GROUP, "post_backward", reducing)
        wrap(*private.FSDP_GROUP, "finalize_backward", followed_by(self._finalized))

    @guarded
    def _register(self, parameter: Any, _: object) -> None:
        self._parameters.add(parameter)

    def unsharded_copies(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """The unsharded copies, each with its sharded parameter."""
        return [pair for each in self._parameters for pair in private.unsharded_copies(each)]

    @guarded
    def _reduce_begins(self, group: Any) -> Phase | None:
        session = self.session
        if not (session.loop.on_training_thread() and is_distributed()):
            return None
        try:
            if not private.reduces_gradients(group):
                return None
            if private.completes_a_reduce(group):
                self._reduced[group] = False
        except AttributeError:
            session.sink.caveat(CaveatKind.UNSEEN, "FSDP2's reduce, on this release of torch")
            return None
        self.is_reducing = True
        return session.loop.begin_reduce()

    def _reduce_ends(self, phase: Phase) -> None:
        self.is_reducing = False
        self.session.loop.end_reduce(phase)

    @guarded
    def _finalized(self, group: Any, _: object) -> None:
        # By this point the current stream has waited for the reduce.
        if group in self._reduced:
            self._reduced[group] = True
            if not self.session.loop.backward_depth:  # a pipeline schedule reduces by itself
                self.record_reduces()

    def record_reduces(self) -> None:
        by_ranks: dict[str, list[torch.Tensor]] = {}
        for group in [each for each, is_ready in self._reduced.items() if is_ready]:
            del self._reduced[group]
            tensors = by_ranks.setdefault(mesh_group(private.fsdp_mesh(group)), [])
            tensors += reversed(private.sharded_parameters(group))
        for ranks, tensors in by_ranks.items():
            self._gradients.record_reduced(tensors, ranks, in_place=False)
