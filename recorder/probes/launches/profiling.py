"""Run the PyTorch profiler whenever the script does not: a process has only one."""

import functools
import json
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from ...core.patches import Function, Patches
from ...fingerprint.machine import cuda_is_up, is_capturing_graph
from ...torch_compat import profiler as private
from ...torch_compat.eager import in_backward

Event = Mapping[str, Any]  # of a chrome trace


class Profiler:
    """Our runs of the profiler, which stop when the script starts its own."""

    def __init__(self, before_script: Callable[[], None]) -> None:
        """`before_script` is called when the script is about to take the profiler from us."""
        self.running = self.is_closed = False
        self._before_other = before_script
        self._thread = 0
        self._devices: set[int] = set()
        self._script_has_it = False
        self._has_run = False
        _profilers.add(self)

    def install(self, patches: Patches) -> None:
        for (owner, name), before in (
            (private.PREPARE, self._script_prepares),
            (private.ENABLE, self._script_enables),
            (private.DISABLE, self._script_disables),
            (private.ENABLE_LEGACY, self._stop_for_script),
        ):
            if hasattr(owner, name):
                patches.wrap(owner, name, functools.partial(self._wrap, before))

    def is_taken(self) -> bool:
        return self._script_has_it or private.any_profiler_runs()

    def can_switch(self) -> bool:
        """Whether it is safe to start or stop here."""
        # Its state is thread-local, and autograd restores that state when a node returns.
        if in_backward() or (self.running and self._thread != threading.get_ident()):
            return False
        # Stopping synchronises, which would abort a graph capture.
        return not is_capturing_graph()

    def start(self) -> None:
        private.start(on_device=cuda_is_up())
        self._devices = {torch.cuda.current_device()} if cuda_is_up() else set()
        self._thread = threading.get_ident()
        self.running = self._has_run = True

    def stop(self) -> list[Event]:
        self.running = False
        try:
            # A kernel is reported once it has run. Unused devices are left without a context.
            for device in range(torch.cuda.device_count() if self._devices else 0):
                if device in self._devices or torch.cuda.memory_reserved(device):
                    torch.cuda.synchronize(device)
        finally:
            save = private.stop()
        with tempfile.TemporaryDirectory(prefix="tracetui-") as directory:
            path = Path(directory, "profile.json")
            save(str(path))
            text = path.read_text(encoding="utf-8", errors="replace")
        events: list[Event] = json.loads(text, strict=False)["traceEvents"]
        return events

    def _stop_for_script(self, *_: Any) -> None:
        if self.running:
            self._before_other()

    def _script_prepares(self, *_: Any) -> None:
        self._stop_for_script()
        self._script_has_it = True

    def _script_enables(self, config: Any, activities: Any, *_: Any) -> None:
        self._stop_for_script()
        if self._has_run and not self._script_has_it:
            # It began to warm up before we could see it, and our run has undone that.
            private.prepare(config, activities)
        self._script_has_it = True

    def _script_disables(self, *_: Any) -> None:
        self._script_has_it = False

    def _wrap(self, before: Callable[..., None], original: Function) -> Function:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if not self.is_closed:
                before(*args)
            return original(*args, **kwargs)

        return wrapper


_profilers: weakref.WeakSet[Profiler] = weakref.WeakSet()


def _after_fork() -> None:
    """A DataLoader worker inherits the profiler, and would pile up events that nobody reads."""
    for profiler in _profilers:
        if profiler.running:
            profiler.running = False
            private.mute()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
