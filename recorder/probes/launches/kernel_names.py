"""Give each op the device kernels that it launched, from the profiler's chrome trace."""

import contextlib
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial

from tracetui.trace.metadata import CaveatKind
from tracetui.trace.records import Launch

from ...buffer.records import OpenRecord
from ...buffer.step_buffer import StepBuffer
from ...core.listeners import Listener
from ...core.session import Session
from ...fingerprint.machine import cuda_is_up
from ...interruptions import pass_on_interruption
from ...torch_compat import profiler as private
from ...torch_compat.features import KERNEL_NAMES
from .profiling import Event, Profiler

RANGE_PREFIX = "tracetui#"
PROFILER_IN_USE = "device kernels were not named while the script's own profiler was in use"
STEPS_MISSED = (
    "device kernels were not named in some steps: a step ended inside compiled code, "
    "a backward pass or a graph capture, or on another thread"
)

_LAUNCH_CALLS = ("cuda_runtime", "cuda_driver")  # ROCm's calls are filed under these too
_NOTHING = contextlib.nullcontext()


class LaunchRecorder(Listener):
    """Profiles ops. Call `around` on any thread, and the rest on the training thread."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._unseen = partial(session.sink.caveat, CaveatKind.UNSEEN)
        self._profiler = Profiler(before_script=self._hand_over)
        self._record_ids: dict[str, int] = {}
        self._wanted = False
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
        """The kernels launched inside are this record's."""
        if not self._profiler.running:
            return _NOTHING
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
        try:
            found = kernels_by_range(self._profiler.stop(), lambda it: it.get("name") in records)
            for event, kernels in found:
                for buffer in self._session.buffer, *parts:
                    buffer.add_kernels(records[event["name"]], kernels)
        except Exception as error:
            self._fail(error)

    def _hand_over(self) -> None:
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
