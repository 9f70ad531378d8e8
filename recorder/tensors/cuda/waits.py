"""The host's waits for a device. They poll: a synchronisation cannot be bounded or interrupted."""

import math
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch

from tracetui.trace.errors import TraceError

from . import captures

POLL_SECONDS = 0.001
SECONDS_BETWEEN_CHECKS = 10.0  # for a failed device; the script mostly meets the error before

Stream = Any  # a torch.cuda.Stream, or None on a device whose work we take to run in order

_DEVICE_ERRORS = ("CUDA error", "HIP error", "CUDA driver error", "Triton Error [CUDA]")
_limit = 0.0, math.inf  # since when, and for how long


class DeviceLost(TraceError):
    """A device has failed, or has not finished its work in time."""


def device_failure(error: Exception) -> DeviceLost | None:
    """The error as a lost device, or None. After a kernel has failed, all calls raise one."""
    if isinstance(error, DeviceLost):
        return error
    text = str(error).strip().partition("\n")[0]
    is_devices = isinstance(error, RuntimeError) and any(each in text for each in _DEVICE_ERRORS)
    return DeviceLost(f"the device has failed ({text})") if is_devices else None


def stuck() -> DeviceLost:
    return DeviceLost(f"the device has not finished its work in {_limit[1]:g} s")


def limit(seconds: float) -> None:
    """Bound every wait on every thread. In mid-run a stall may be a slow peer, and has no bound."""
    global _limit
    _limit = time.monotonic(), seconds


def wait_for(is_done: Callable[[], object], stream: Stream) -> None:
    """Wait for a sign in host memory that the stream's work is done."""
    checked = started = time.monotonic()
    while not is_done():
        now, (since, seconds) = time.monotonic(), _limit
        if now - max(started, since) > seconds:
            raise stuck()
        if now - checked > SECONDS_BETWEEN_CHECKS:
            checked = now
            with captures.held_off():
                if not captures.capturing:
                    _is_idle(stream)
        time.sleep(POLL_SECONDS)


def still_busy(streams: Iterable[Stream], seconds: float = math.inf) -> list[Stream]:
    """Wait until they are idle, at most so long, and return those that are not."""
    deadline, busy = time.monotonic() + min(seconds, _limit[1]), list(streams)
    while (busy := [each for each in busy if not _is_idle(each)]) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    return busy


def _is_idle(stream: Stream) -> bool:
    try:
        return bool(stream.query())
    except RuntimeError as error:
        raise device_failure(error) or error from None


def work_done_query(device: torch.device) -> Callable[[], bool]:
    """A function that tells, with no wait, whether the current stream's work so far is done."""
    if device.type != "cuda" or captures.is_open():  # a graph does it again at each replay
        return lambda: False
    event = torch.cuda.current_stream(device).record_event()
    return lambda: not captures.is_open() and bool(event.query())
