"""Which device kernels each op launched, from the PyTorch profiler."""

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager

from ...buffer.entries import Entry
from ...interruptions import pass_on_interruption
from ...torch_compat import profiler as private
from ...torch_compat.features import KERNEL_NAMES
from .join import join
from .profiling import Profiler, cuda_in_use

__all__ = ["LaunchRecorder", "profile_on_host"]

RANGE_PREFIX = "tracetui#"
GAVE_WAY = "device kernels were not named while the script's own profiler was in use"
MISSED = (
    "device kernels were not named in some steps: a step ended inside compiled code, "
    "a backward pass or a graph capture, or on another thread"
)

_NOTHING = contextlib.nullcontext()
_on_host = False


def profile_on_host(enabled: bool) -> None:
    """Run the profiler though CUDA is not in use, to test this without a device."""
    global _on_host
    _on_host = enabled


class LaunchRecorder:
    """Call `follow`, `settle` and `close` on the training thread; `around` on any."""

    def __init__(self, unseen: Callable[[str], None]) -> None:
        self._unseen = unseen
        self._profiler = Profiler(before_other=self._give_way)
        self._entries: dict[str, Entry] = {}
        self._wanted = False
        self._resting = False
        self._failed = not KERNEL_NAMES.is_on()

    def follow(self, wanted: bool) -> None:
        self._wanted = wanted
        if not wanted:
            self._finish()
        elif (_on_host or cuda_in_use()) and not (self._profiler.running or self._failed):
            self._start()

    def around(self, entry: Entry) -> AbstractContextManager[None]:
        """The kernels launched inside are this entry's."""
        if not self._profiler.running:
            return _NOTHING
        name = f"{RANGE_PREFIX}{id(entry)}"
        self._entries[name] = entry
        return private.named_range(name)

    def settle(self) -> None:
        """Give the entries so far their kernels. This waits for the device."""
        self._resting = False
        self._finish()
        self.follow(self._wanted)

    def close(self) -> None:
        self.follow(False)
        self._profiler.close()

    def _start(self) -> None:
        if self._profiler.is_taken():
            self._unseen(GAVE_WAY)
        elif self._resting or not self._profiler.can_switch():
            self._unseen(MISSED)
        else:
            try:
                self._profiler.start()
            except Exception as error:
                self._fail(error)

    def _finish(self) -> None:
        if not self._profiler.running:
            return
        entries, self._entries = self._entries, {}
        if not self._profiler.can_switch():
            self._unseen(MISSED)
            return
        # Dynamo holds a range open, and a range must not end in a later run of the profiler.
        self._resting = private.in_compiled_call()
        try:
            events = self._profiler.stop()
            for event, kernels in join(events, lambda event: event.get("name") in entries):
                entries[event["name"]].kernels += kernels
        except Exception as error:
            self._fail(error)

    def _give_way(self) -> None:
        self._finish()
        self._unseen(GAVE_WAY)

    def _fail(self, error: Exception) -> None:
        pass_on_interruption(error)
        self._failed = True
        self._unseen(f"device kernels were not named: the profiler failed ({error})")
