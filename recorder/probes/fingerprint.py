"""Add to the fingerprint what turns up only as the run goes."""

import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader, get_worker_info

from tracetui.trace.metadata import Fingerprint

from ..core.patches import Function, patch
from ..core.session import Session, guarded
from ..fingerprint import code, flags, git, machine, process, training
from ..interruptions import ignoring_failure, pass_on_interruption
from ..torch_compat import eager as private

MOST_OF_A_KIND = 8  # models, optimizers or loaders: some scripts build new ones all the time


class Describer:
    def __init__(self, session: Session) -> None:
        self.session = session
        self._imports = code.Imports()
        self._modules = 0  # how many were imported at the last look
        self._has_trained = False
        self._models: set[str] = set()
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._optimizers_met = 0
        self._loaders: list[Fingerprint] = []

    def install(self) -> None:
        def before_update(optimizer: Any, args: object, kwargs: object) -> None:
            if not torch.compiler.is_compiling():
                self._meet_optimizer(optimizer)

        def wrap(original: Function) -> Function:
            def iterate(loader: Any) -> Any:
                self._meet_loader(loader)
                return original(loader)

            return iterate

        session = self.session
        private.hide_from_dynamo(before_update.__code__, callees_too=True)
        session.undo_at_close.append(register_optimizer_step_pre_hook(before_update).remove)
        patch(session, DataLoader, "__iter__", wrap)
        session.before_forward.append(self._meet_forward)
        session.steps.before_write.append(lambda *_: self._catch_up())

    def _add(self, read: Callable[..., Fingerprint], *arguments: object) -> None:
        """The fingerprint is only evidence, so a part that cannot be read is left out."""
        try:
            found = read(*arguments)
        except Exception as error:
            pass_on_interruption(error)
            return
        known = self.session.sink.fingerprint
        news = {
            key: value
            for key, value in found.items()
            if key not in known or (known[key] is None and value is not None)
        }
        if news:
            self.session.sink.describe(news)

    def _catch_up(self) -> None:
        if not self._modules:
            rank, world_size = self.session.sink.note_place()
            self._add(lambda: {"layout.rank": rank, "layout.world_size": world_size})
            self._add(machine.machine)  # CUDA may have started during the step
            self._add(process.command)
            if rank == 0:  # the ranks of a job share a checkout, often on a network disk
                self._add(lambda: git.checkout(os.path.dirname(code.script() or "") or os.getcwd()))
        if len(sys.modules) != self._modules:
            self._add(self._imports.news)
            self._add(flags.inductor)
            self._modules = len(sys.modules)
        self._meet_models()

    def _meet_forward(self) -> None:
        # An evaluation before training may run under another autocast.
        if not self._has_trained and torch.is_grad_enabled():
            self._has_trained = True
            self._add(flags.autocast)

    def _meet_models(self) -> None:
        for model in self.session.models.known:
            if model.name not in self._models and len(self._models) < MOST_OF_A_KIND:
                self._models.add(model.name)
                if (root := model.root()) is not None:
                    self._add(training.describe_model, model.name, root)

    @guarded
    def _meet_optimizer(self, optimizer: Any) -> None:
        if optimizer in self._optimizers or self._optimizers_met >= MOST_OF_A_KIND:
            return
        if self.session.on_training_thread() and not private.is_tracing():
            self._optimizers.add(optimizer)
            self._optimizers_met += 1
            self._add(training.describe_optimizer, self.session.state.label(optimizer), optimizer)
            self._meet_models()  # which may be freed before the step is written

    @guarded
    def _meet_loader(self, loader: object) -> None:
        if len(self._loaders) >= MOST_OF_A_KIND or get_worker_info() is not None:
            return
        with ignoring_failure():
            found = training.describe_loader(loader)
            if found not in self._loaders:
                self._loaders.append(found)
                name = "loader" if len(self._loaders) == 1 else f"loader#{len(self._loaders)}"
                self._add(lambda: {f"{name}.{key}": value for key, value in found.items()})
