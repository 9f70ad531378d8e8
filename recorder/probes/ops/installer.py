"""Where the dispatch mode is, and taking it away for good.

PyTorch puts the mode back when its handler or a backward pass returns, so a recording that stops
there cannot remove it. It stays idle, with its detours, until it can leave: without them it would
change bits.
"""

from collections.abc import Callable
from typing import Any

import torch

from ...core.patches import Function, patch
from ...core.session import Session
from ...interruptions import ignoring_failure
from ...torch_compat import eager as private


class DispatchModeInstaller:
    def __init__(self, session: Session, mode: Any) -> None:
        self._session = session
        self._mode = mode
        self._is_wanted = False
        self._began_in_inference = torch.is_inference_mode_enabled()
        self._passes = 0  # backward passes under way
        self._undo: list[Callable[[], object]] = []

    def install(self) -> None:
        session = self._session
        session.undo.append(self._leave)
        session.undo_again.append(self._leave)
        if hasattr(torch.autograd, private.ENGINE_ENTRY):
            patch(session, torch.autograd, private.ENGINE_ENTRY, self._wrap, undo_with=self._undo)

    def divert_composites(self) -> None:
        self._undo.append(self._mode.divert_composites())

    def want(self, is_wanted: bool) -> None:
        self._is_wanted = is_wanted
        self.restore()

    def restore(self) -> None:
        private.place_mode(self._mode, present=self._is_wanted)

    def _wrap(self, original: Function) -> Function:
        def run_backward(*args: Any, **kwargs: Any) -> Any:
            if self._session.closed:
                self._leave()
                private.place_mode(self._mode, present=False)  # this graph has no detours
            self._passes += 1
            try:
                return original(*args, **kwargs)
            finally:
                self._passes -= 1
                if self._session.closed:
                    self._leave()

        return run_backward

    def _leave(self) -> None:
        if not self._undo or (self._is_wanted and self._would_come_back()):
            return
        self.want(False)
        while self._undo:
            with ignoring_failure():  # this may run inside the script's backward()
                self._undo.pop()()

    def _would_come_back(self) -> bool:
        # Leaving inference_mode restores the dispatch keys that announce the mode.
        is_guarded = torch.is_inference_mode_enabled() and not self._began_in_inference
        return is_guarded or self._passes > 0 or self._mode not in private.mode_stack()
