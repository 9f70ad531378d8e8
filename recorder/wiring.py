"""What a recording installs, and in which order. Listeners are called in that order too."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from tracetui.trace.metadata import CaveatKind
from tracetui.trace.records import Level

from . import against, sources
from .adapters import Adapter
from .core.session import Session
from .core.updates import UpdateRecorder
from .probes.backward import BackwardCapture
from .probes.batches import BatchCapture
from .probes.compiled.probe import CompiledCapture
from .probes.disabled import DisabledFeatures
from .probes.distributed.probe import DistributedCapture
from .probes.exits import ExitWatcher
from .probes.fingerprint import FingerprintCapture
from .probes.guarantee import GuaranteeWatcher
from .probes.modules import ModuleCapture
from .probes.ops.probe import OpCapture
from .probes.step_times import StepTimer
from .probes.watchdog import Watchdog
from .state import module_names
from .torch_compat.features import BACKWARD, OPS


@dataclass(frozen=True)
class Shared:
    """What several probes need."""

    session: Session
    adapters: list[Adapter]
    updates: UpdateRecorder
    disabled: DisabledFeatures
    ops: OpCapture | None


class Probe(NamedTuple):
    """A row of the table below."""

    install: Callable[[Shared], object]
    # What the trace lacks if this one fails to install. None: recording cannot go on without it.
    loss: str | None = None
    caveat: CaveatKind = CaveatKind.UNREAD


def _install_adapters(shared: Shared) -> None:
    for adapter in shared.adapters:
        sources.skip_paths(adapter.internal_paths)
        module_names.MODULE_WRAPPERS.update(adapter.module_wrappers)
        for module, name, method, updater in adapter.optimizers:
            if method is not None:
                wrap = partial(shared.updates.wrap_step, updater)
                shared.session.patches.wrap_on_import(module, name, method, wrap)
        if adapter.install is not None:
            adapter.install(shared.updates)


_FINGERPRINT = "parts of the fingerprint", CaveatKind.UNSEEN

PROBES = (
    Probe(lambda s: Watchdog(s.session).install()),
    Probe(lambda s: ExitWatcher(s.session).install()),
    Probe(lambda s: s.ops.launches.install() if s.ops else None),
    Probe(lambda s: s.session.listen(s.disabled)),
    # Before the backward probe, so that its wrapper of backward is the innermost.
    Probe(lambda s: s.ops.mode.wrap_backward() if s.ops else None),
    Probe(lambda s: s.session.listen(s.updates)),
    Probe(_install_adapters),
    Probe(lambda s: ModuleCapture(s.session).install(), "modules are not recorded"),
    Probe(lambda s: BatchCapture(s.session, s.adapters).install(), "batches are not recorded"),
    Probe(lambda s: DistributedCapture(s.session).install(), "what ranks exchange is not recorded"),
    Probe(lambda s: BackwardCapture(s.session, s.ops).install(), BACKWARD.loss),
    Probe(
        lambda s: CompiledCapture(s.session, s.updates, s.ops).install(),
        "compiled graphs and custom kernels are not recorded",
    ),
    Probe(lambda s: s.ops.install() if s.ops else None, OPS.loss),
    Probe(lambda s: FingerprintCapture(s.session).install(), *_FINGERPRINT),
    Probe(lambda s: GuaranteeWatcher(s.session).install(), *_FINGERPRINT),
    Probe(lambda s: StepTimer(s.session).install()),
    Probe(lambda s: against.install(s.session)),
)


def install(session: Session, adapters: list[Adapter]) -> None:
    # A dispatch mode changes how some ops run, so there is none below kernel level.
    ops = OpCapture(session) if session.options.level is Level.KERNEL and OPS.is_on() else None
    shared = Shared(session, adapters, UpdateRecorder(session), DisabledFeatures(session), ops)
    for probe in PROBES:
        try:
            with session.all_or_nothing():
                probe.install(shared)
        except Exception as error:
            if probe.loss is None:
                raise
            shared.disabled.note_failure(error, probe.caveat, probe.loss)
