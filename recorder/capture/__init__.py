"""The hooks: one module for each thing that a training loop does."""

from tracetui.store.metadata import CaveatKind
from tracetui.store.records import Level

from .. import against, fingerprint
from ..features.private import BACKWARD, OPS
from ..output import pace
from ..session import Session
from .backward import BackwardCapture
from .batches import BatchCapture
from .modules import ModuleCapture
from .ops import OpCapture


def install(session: Session) -> None:
    from ..compiled import hooks  # these build on this package
    from ..compiled.updates import CompiledUpdates
    from ..distributed import Ranks
    from ..features.losses import Losses

    alone = Losses(session).alone
    # A dispatch mode changes how some ops run, so there is none below kernel level.
    ops = OpCapture(session) if session.options.level is Level.KERNEL and OPS.is_on() else None
    ranks, updates = Ranks(session, ops), CompiledUpdates(session)
    if ops is not None:
        ops.presence.install()  # first, so that its wrapper of backward is the innermost
    updates.install()  # not alone: without optimizer steps there is no step to record
    with alone("modules are not recorded"):
        ModuleCapture(session).install()
    with alone("batches are not recorded"):
        BatchCapture(session, ops).install()
    with alone("what ranks exchange is not recorded"):
        ranks.install()
    if BACKWARD.is_on():
        with alone(BACKWARD.loss):
            BackwardCapture(session, ops, ranks).install()
    with alone("compiled graphs and custom kernels are not recorded"):
        hooks.install(session, ops, updates)
    if ops is not None:
        with alone(OPS.loss):
            ops.install()
    with alone("parts of the fingerprint", CaveatKind.UNSEEN):
        fingerprint.install(session)
    pace.install(session)
    against.install(session)
