"""Which device kernels each op launched, from the PyTorch profiler."""

import contextlib
import json
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

from tracetui.trace.metadata import CaveatKind
from tracetui.trace.records import Launch

from ..buffer.records import OpenRecord
from ..buffer.step_buffer import StepBuffer
from ..core.listeners import Listener
from ..core.patches import Function, Patches
from ..core.session import Session
from ..fingerprint.machine import cuda_is_up, is_capturing_graph
from ..interruptions import pass_on_interruption
from ..tensors.cuda.streams import wait_for_work
from ..torch_compat import profiler as private
from ..torch_compat.eager import in_backward
from ..torch_compat.features import KERNEL_NAMES

RANGE_PREFIX = "tracetui#"
PROFILER_IN_USE = "device kernels were not named while the script's own profiler was in use"
NONE_REPORTED = (
    "device kernels were not named: the profiler reported none, as it does without CUPTI "
    "or under another tool that uses it"
)
STEPS_MISSED = (
    "device kernels were not named in some steps: a step ended inside compiled code, "
    "a backward pass or a graph capture, or on another thread"
)

_LAUNCH_CALLS = ("cuda_runtime", "cuda_driver")  # ROCm's calls are filed under these too
_NOTHING = contextlib.nullcontext()

Event = Mapping[str, Any]  # of a chrome trace


class LaunchRecorder(Listener):
    """Profiles ops. Call `around` on any thread, and the rest on the training thread."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._unseen = partial(session.sink.caveat, CaveatKind.UNSEEN)
        self._profiler = Profiler(before_script=self._yield_to_script)
        self._record_ids: dict[str, int] = {}
        self._wanted = False
        self._used_device = False  # an op did, in this run of the profiler
        self._waits_for_next_step = False
        self._failed = not KERNEL_NAMES.is_on()

    def install(self) -> None:
        patches = self._session.patches
        # Twice: after a failure inside a backward pass, the profiler cannot stop until the close.
        patches.add("profiler, at the close", self._close, until_close=True)
        self._profiler.install(patches)
        patches.add("profiler", self._close)
        self._session.listen(self)

    def follow(self, wanted: bool) -> None:
        """Profile from here on, or stop."""
        self._wanted = wanted
        if not wanted:
            self._finish()
        elif cuda_is_up() and not (self._profiler.running or self._failed):
            self._start()

    def around(self, record: OpenRecord) -> AbstractContextManager[None]:
        """A block whose kernels belong to this record."""
        if not self._profiler.running:
            return _NOTHING
        if not self._used_device:
            self._used_device = any(each.site.device.startswith("cuda") for each in record.inputs)
        name = f"{RANGE_PREFIX}{record.id}"
        self._record_ids[name] = record.id
        return private.named_range(name)

    def before_write(self, step: int, part: StepBuffer) -> None:
        """Give the records so far their kernels. This waits for the device."""
        self._waits_for_next_step = False
        self._finish(part)
        self.follow(self._wanted)

    def _close(self) -> None:
        self.follow(False)
        self._profiler.is_closed = True

    def _start(self) -> None:
        if self._profiler.is_taken():
            self._unseen(PROFILER_IN_USE)
        elif self._waits_for_next_step or not self._profiler.can_switch():
            self._unseen(STEPS_MISSED)
        else:
            try:
                self._profiler.start()
            except Exception as error:
                self._fail(error)

    def _finish(self, *parts: StepBuffer) -> None:
        if not self._profiler.running:
            return
        records, self._record_ids = self._record_ids, {}
        if not self._profiler.can_switch():
            self._unseen(STEPS_MISSED)
            return
        # Dynamo holds a range open, and a range must not end in a later run of the profiler.
        self._waits_for_next_step = private.in_compiled_call()
        used_device, self._used_device = self._used_device, False
        try:
            events = self._profiler.stop()
            # Reading an op's tensors launches kernels, even if the op does not.
            if used_device and not any(each.get("cat") == "kernel" for each in events):
                self._unseen(NONE_REPORTED)
            for event, kernels in kernels_by_range(events, lambda it: it.get("name") in records):
                for buffer in self._session.buffer, *parts:
                    buffer.add_kernels(records[event["name"]], kernels)
        except Exception as error:
            self._fail(error)

    def _yield_to_script(self) -> None:
        self._finish()
        self._unseen(PROFILER_IN_USE)

    def _fail(self, error: Exception) -> None:
        pass_on_interruption(error)
        self._failed = True
        self._unseen(f"device kernels were not named: the profiler failed ({error})")


def kernels_by_range(
    events: Iterable[Event], is_range: Callable[[Event], bool]
) -> list[tuple[Event, tuple[Launch, ...]]]:
    """Each range that launched kernels, with those kernels in launch order.

    A kernel shares its `correlation` with the call that launched it, and belongs to the innermost
    range around that call on the same thread. (`External id` is wrong in some traces.)
    """
    kernels: dict[object, list[Event]] = {}
    threads: dict[tuple[object, object], list[Event]] = {}
    for event in events:
        if event.get("ph") != "X":
            continue
        if event.get("cat") == "kernel":
            if _correlation(event) is not None and not _is_ours(event):
                kernels.setdefault(_correlation(event), []).append(event)
        elif _is_call(event) or is_range(event) or _is_ours(event):
            threads.setdefault((event.get("pid"), event.get("tid")), []).append(event)

    found: dict[int, tuple[Event, list[Event]]] = {}
    for timeline in threads.values():
        around: list[Event] = []
        for event in sorted(timeline, key=lambda each: (each["ts"], _is_call(each), -each["dur"])):
            while around and around[-1]["ts"] + around[-1]["dur"] < event["ts"]:
                around.pop()
            if not _is_call(event):
                around.append(event)
            elif around and _correlation(event) in kernels:
                # One call launches many kernels when it replays a graph.
                launched = sorted(kernels.pop(_correlation(event)), key=lambda each: each["ts"])
                found.setdefault(id(around[-1]), (around[-1], []))[1].extend(launched)
    return [
        (owner, tuple(map(_launch, launched)))
        for owner, launched in found.values()
        if not _is_ours(owner)
    ]


def _is_ours(event: Event) -> bool:
    """A kernel of the recorder's, or a range that holds only such kernels."""
    return str(event.get("name")).startswith(private.OWN_PREFIX)


def _is_call(event: Event) -> bool:
    return event.get("cat") in _LAUNCH_CALLS


def _correlation(event: Event) -> object:
    return event.get("args", {}).get("correlation")


def _launch(kernel: Event) -> Launch:
    args = kernel["args"]
    grid, block = tuple(args.get("grid", ())), tuple(args.get("block", ()))
    return Launch(kernel["name"], grid, block, args.get("stream"))


class Profiler:
    """Our runs of the profiler, which stop when the script starts its own: a process has one."""

    def __init__(self, before_script: Callable[[], None]) -> None:
        """`before_script` is called when the script is about to take the profiler from us."""
        self.running = self.is_closed = False
        self._before_script = before_script
        self._thread = 0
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
                patches.wrap(owner, name, partial(self._wrap, before))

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
        self._thread = threading.get_ident()
        self.running = self._has_run = True

    def stop(self) -> list[Event]:
        self.running = False
        try:
            wait_for_work()  # a kernel is reported once it has run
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
            self._before_script()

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
    # A DataLoader worker inherits the profiler, and would pile up events that nobody reads.
    for profiler in _profilers:
        if profiler.running:
            profiler.running = False
            private.mute()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
