"""A pipeline stage learns its shapes by running on uninitialised memory. That is not recorded."""

from ..capture.patching import Function
from ..compiled.imports import LatePatches
from . import private
from .traffic import Traffic


def install(traffic: Traffic, late: LatePatches) -> None:
    session = traffic.session

    def wrap(original: Function) -> Function:
        def infer_shapes(*args: object, **kwargs: object) -> object:
            if not session.is_mine():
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
