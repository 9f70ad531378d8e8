"""What a recording installs, and in which order. Listeners are called in that order too."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tracetui.trace.metadata import CaveatKind
from tracetui.trace.records import Level

from . import against, sources
from .adapters import Adapter, find_adapters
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


class Probe(NamedTuple):
    """A row of the table below."""

    install: Callable[[], object]
    # What the trace lacks if this one fails to install. None: recording cannot go on without it.
    loss: str | None = None
    caveat: CaveatKind = CaveatKind.UNREAD


def install(session: Session) -> None:
    adapters = find_adapters()
    updates, disabled = UpdateRecorder(session), DisabledFeatures(session)
    # A dispatch mode changes how some ops run, so there is none below kernel level.
    ops = OpCapture(session) if session.options.level is Level.KERNEL and OPS.is_on() else None
    fingerprint = "parts of the fingerprint", CaveatKind.UNSEEN
    probes = (
        Probe(lambda: Watchdog(session).install()),
        Probe(lambda: ExitWatcher(session).install()),
        Probe(lambda: ops.launches.install() if ops else None),
        Probe(lambda: session.listen(disabled)),
        # Before the backward probe, so that its wrapper of backward is the innermost.
        Probe(lambda: ops.mode.wrap_backward() if ops else None),
        Probe(lambda: session.listen(updates)),
        Probe(lambda: _install_adapters(adapters, updates)),
        Probe(lambda: ModuleCapture(session).install(), "modules are not recorded"),
        Probe(lambda: BatchCapture(session, adapters).install(), "batches are not recorded"),
        Probe(lambda: DistributedCapture(session).install(), "what ranks exchange is not recorded"),
        Probe(lambda: BackwardCapture(session, ops).install(), BACKWARD.loss),
        Probe(
            lambda: CompiledCapture(session, updates, ops).install(),
            "compiled graphs and custom kernels are not recorded",
        ),
        Probe(lambda: ops.install() if ops else None, OPS.loss),
        Probe(lambda: FingerprintCapture(session).install(), *fingerprint),
        Probe(lambda: GuaranteeWatcher(session).install(), *fingerprint),
        Probe(lambda: StepTimer(session).install()),
        Probe(lambda: against.install(session)),
    )
    for probe in probes:
        try:
            with session.all_or_nothing():
                probe.install()
        except Exception as error:
            if probe.loss is None:
                raise
            disabled.note_failure(error, probe.caveat, probe.loss)


def _install_adapters(adapters: list[Adapter], updates: UpdateRecorder) -> None:
    for adapter in adapters:
        sources.skip_paths(adapter.internal_paths)
        module_names.MODULE_WRAPPERS.update(adapter.module_wrappers)
        for module, name, method, updater in adapter.optimizers:
            if method is not None:
                wrap = partial(updates.wrap_step, updater)
                updates.session.patches.wrap_on_import(module, name, method, wrap)
        if adapter.install is not None:
            adapter.install(updates)
