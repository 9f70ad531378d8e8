"""The hooks: one module for each thing that a training loop does."""

from tracetui.store.records import Level

from .. import against, fingerprint, pace
from ..session import Session
from .backward import BackwardCapture
from .batches import BatchCapture
from .modules import ModuleCapture
from .ops import OpCapture


def install(session: Session) -> None:
    from .. import distributed  # these two build on this package
    from ..compiled import hooks

    # A dispatch mode changes how some ops run, so there is none below kernel level.
    ops = OpCapture(session) if session.options.level is Level.KERNEL else None
    ModuleCapture(session).install()
    BatchCapture(session, ops).install()
    BackwardCapture(session, ops, distributed.install(session, ops)).install()
    hooks.install(session, ops)  # optimizer steps too, since they may be compiled
    if ops is not None:
        ops.install()
    fingerprint.install(session)
    pace.install(session)
    against.install(session)
