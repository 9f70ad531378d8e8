"""What a recording installs, and in which order. Listeners are called in that order too."""

import contextlib
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

import torch

from tracetui.trace.metadata import CaveatKind
from tracetui.trace.records import Level

from . import against, sources
from .adapters import Adapter, find_adapters
from .adapters.torch_optim import live_updaters
from .core.functional_weights import FunctionalWeights
from .core.listeners import Listener
from .core.plain_loop import PlainLoop
from .core.session import Session
from .core.updates import UpdateRecorder
from .fingerprint.machine import is_distributed
from .messages import warn
from .probes import experiment
from .probes.attributes import AttributeCapture
from .probes.backward import BackwardCapture
from .probes.batches import BatchCapture
from .probes.compiled.probe import CompiledCapture
from .probes.data_sources import SourceCapture
from .probes.distributed.probe import DistributedCapture
from .probes.exits import ExitWatcher
from .probes.fingerprint import FingerprintCapture
from .probes.frames import FrameWatcher
from .probes.guarantee import GuaranteeWatcher
from .probes.jitter import Jitter
from .probes.level_requests import LevelRequests
from .probes.lifetimes import LifetimeCapture
from .probes.loaders import LoaderCapture
from .probes.methods import MethodCapture
from .probes.modules import ModuleCapture
from .probes.ops.probe import OpCapture
from .probes.script_methods import ScriptMethodCapture
from .probes.setup_writes import SetupWrites
from .probes.step_on import StepOn
from .probes.step_times import StepTimer
from .probes.streams import StreamCapture
from .probes.transforms import TransformCapture
from .probes.watchdog import Watchdog
from .state.registry import MODULE_WRAPPERS
from .torch_compat.features import BACKWARD, FEATURES, OPS, Feature

WITHOUT_COMPILED = "compiled graphs and custom kernels are not recorded"


def install(session: Session) -> None:
    """Install every probe and adapter.

    Recording cannot go on if a part outside an `optional` block fails to install.
    """
    adapters = find_adapters()
    updates, disabled = UpdateRecorder(session), DisabledFeatures(session)
    optional = disabled.optional
    plain, frames = PlainLoop(session, lambda: bool(live_updaters())), FrameWatcher(session)
    methods, functional = MethodCapture(session, plain, frames), FunctionalWeights()
    transforms = TransformCapture(session, plain, functional)
    ops = OpCapture(session) if OPS.is_on() else None
    compiled, levels = CompiledCapture(session, updates, ops), LevelProbes(session, disabled)

    experiment.install(session)  # first, so that the probes see the run as it was changed
    if session.sink.lazy:  # a `with` block sees a SystemExit itself
        ExitWatcher(session).install()
    session.listen(Watchdog(session))
    StreamCapture(session).install()  # before all that read
    session.listen(LevelRequests(session))
    session.listen(levels)
    levels.add(Level.LAYER, BACKWARD.consequence, session.loop.attribute_nodes)
    if ops is not None:
        levels.add(Level.KERNEL, OPS.consequence, partial(session.listen, SetupWrites()))
        levels.add(Level.KERNEL, OPS.consequence, ops.launches.install)
        ops.mode.wrap_backward()  # before the backward probe, so that this wrapper is innermost
    session.listen(disabled)
    session.listen(updates)
    session.listen(plain)
    session.listen(AttributeCapture(session))
    _install_adapters(adapters, updates)
    if session.options.jitter_seed is not None:
        Jitter(session, session.options.jitter_seed).install()
    with optional("final states and checkpoints are not recorded"):
        lifetimes = LifetimeCapture(session, functional)
        lifetimes.checkpoints.install()
        lifetimes.install()
    with optional("modules are not recorded"):
        ModuleCapture(session, plain, methods).install()
        methods.install()
        ScriptMethodCapture(session, plain).install()
    with optional("torch.func is not recorded"):
        transforms.install()
    with optional("batches are not recorded"):
        loaders = LoaderCapture(session)
        loaders.install()
        BatchCapture(session, adapters, loaders).install()
    with optional("what ranks exchange is not recorded"):
        DistributedCapture(session).install()
    with optional(BACKWARD.consequence):
        BackwardCapture(session, ops, plain, transforms).install()
    levels.add(Level.STEP, WITHOUT_COMPILED, compiled.install)
    levels.add(Level.LAYER, WITHOUT_COMPILED, compiled.install_cuda_graphs)
    if ops is not None:
        levels.add(Level.KERNEL, WITHOUT_COMPILED, compiled.install_kernels)
        # A dispatch mode changes how some ops run, so there is none below kernel level.
        levels.add(Level.KERNEL, OPS.consequence, ops.install)
    with optional("parts of the fingerprint", CaveatKind.UNSEEN):
        FingerprintCapture(session).install()
        GuaranteeWatcher(session).install()
    with optional("generator objects and directory listings", CaveatKind.UNSEEN):
        SourceCapture(session).install()
    if session.options.step_on is not None:
        StepOn(session, session.options.step_on, frames).install()
    StepTimer(session).install()
    against.install(session)


def _install_adapters(adapters: list[Adapter], updates: UpdateRecorder) -> None:
    for adapter in adapters:
        sources.skip_paths(adapter.internal_paths)
        MODULE_WRAPPERS.update(adapter.module_wrappers)
        if adapter.weight_of is not None:
            updates.session.state.reader.cut_weights.append(adapter.weight_of)
        for module, name, method, updater in adapter.optimizers:
            if method is not None:
                wrap = partial(updates.wrap_step, updater)
                updates.session.patches.wrap_on_import(module, name, method, wrap)
        if adapter.install is not None:
            adapter.install(updates)


class LevelProbes(Listener):
    """Installs what a level needs: at once, or when `tracetui level` first raises the run to it."""

    def __init__(self, session: Session, disabled: "DisabledFeatures") -> None:
        self._session = session
        self._optional = disabled.optional
        self._level = session.options.level
        self._waiting: list[tuple[Level, str, Callable[[], None]]] = []

    def add(self, level: Level, consequence: str, install: Callable[[], None]) -> None:
        if level > self._level:
            self._waiting.append((level, consequence, install))
            return
        with self._optional(consequence):
            install()

    def level_may_change(self) -> None:
        if self._session.steps.level > self._level:
            self._level, waiting, self._waiting = self._session.steps.level, self._waiting, []
            for each in waiting:
                self.add(*each)


class DisabledFeatures(Listener):
    """Says once, to the user and in the trace, what a run goes without.

    It waits until a step is written, so that a launcher, which writes none, stays silent.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._unchecked = list(FEATURES)
        self._consequences: dict[str, list[tuple[CaveatKind, str]]] = defaultdict(list)  # by cause

    @contextlib.contextmanager
    def optional(self, consequence: str, kind: CaveatKind = CaveatKind.UNREAD) -> Iterator[None]:
        """Run a block that may fail. Its patches and listeners then come off, with a warning."""
        patches, listeners = self._session.patches, self._session.listeners
        patch_count, listener_count = len(patches.names()), len(listeners)
        try:
            yield
        except Exception as error:
            patches.undo(closing=True, start=patch_count)
            del listeners[listener_count:]
            self._consequences[f"could not be hooked ({error!r})"].append((kind, consequence))

    def before_write(self, step: int, part: object) -> None:
        for feature in [each for each in self._unchecked if self._is_wanted(each, step)]:
            self._unchecked.remove(feature)
            if missing := feature.missing():
                cause = f"has no {missing[0].replace('|', ' or ')}"
                self._consequences[cause].append((feature.kind, feature.consequence))
        for cause in list(self._consequences):
            self._warn(f"torch {torch.__version__} {cause}", self._consequences.pop(cause))

    def _is_wanted(self, feature: Feature, step: int) -> bool:
        return (
            feature.module in sys.modules
            and self._session.steps.schedule.level_at(step) >= feature.level
            and (not feature.is_distributed or is_distributed())
        )

    def _warn(self, cause: str, consequences: list[tuple[CaveatKind, str]]) -> None:
        for kind, consequence in consequences:
            self._session.sink.caveat(kind, f"{consequence}: {cause}", quietly=True)
        text = "; ".join(
            f"{consequence} are not recorded" if kind is CaveatKind.UNSEEN else consequence
            for kind, consequence in consequences
        )
        is_unread = any(kind is CaveatKind.UNREAD for kind, _ in consequences)
        verdict = ", but this trace cannot prove two runs identical" if is_unread else ""
        warn(f"{cause}, so {text}. The rest is recorded{verdict}.")
