"""Two things in torch.distributed.pipelining that would make equal runs look different.

A stage learns its shapes by running on uninitialised memory, which is not recorded. And the
schedules that split the backward pass go through a stage's weights in the order of a set.
"""

from typing import Any

from ...core.patches import Function
from ...torch_compat import c10d as private
from ..compiled.imports import LatePatches
from .traffic import CollectiveRecorder


def install(traffic: CollectiveRecorder, late: LatePatches) -> None:
    session = traffic.session

    def wrap(original: Function) -> Function:
        def infer_shapes(*args: object, **kwargs: object) -> object:
            if not session.on_training_thread():
                return original(*args, **kwargs)
            before = session.in_loader, traffic.is_silenced, traffic.mute(True)
            # As in a loader, modules and backward passes go unheard.
            session.in_loader = traffic.is_silenced = True
            try:
                return original(*args, **kwargs)
            finally:
                session.in_loader, traffic.is_silenced, muted = before
                traffic.mute(muted)

        return infer_shapes

    for method in private.SHAPE_INFERENCE:
        late.patch(*private.PIPELINE_STAGE, method, wrap)
    late.patch(*private.PARAMETER_GROUPS, _in_stage_order)


def _in_stage_order(original: Function) -> Function:
    """Each weight's gradient is a sum of its own, so no bit depends on this order."""

    def parameter_groups(inputs: Any, params: Any, *args: Any, **kwargs: Any) -> Any:
        groups = original(inputs, params, *args, **kwargs)
        order = {node: at for at, node in enumerate(params)}
        for group in groups:
            if isinstance(group, dict) and isinstance(group.get("params"), set):
                group["params"] = sorted(group["params"], key=lambda node: order.get(node, 0))
        return groups

    return parameter_groups
