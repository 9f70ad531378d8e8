"""The hooks: one module for each thing that a training loop does."""

from tracetui.trace.metadata import CaveatKind
from tracetui.trace.records import Level

from . import against, fingerprint
from .core.session import Session
from .probes import step_times as pace
from .probes.backward import BackwardCapture
from .probes.batches import BatchCapture
from .probes.modules import ModuleCapture
from .probes.ops.probe import OpCapture
from .torch_compat.features import BACKWARD, OPS


def install(session: Session) -> None:
    from .probes.compiled import hooks  # these build on this package
    from .probes.compiled.updates import CompiledUpdates
    from .probes.disabled import DisabledFeatures
    from .probes.distributed import Ranks

    alone = DisabledFeatures(session).alone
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
