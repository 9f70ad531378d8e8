"""The script's streams, and the one on which state is read.

What the script hands over, such as an op's input, is read on the current stream, where the script
has made it ready. State is read at moments of ours: under a prefetcher's stream, or in a finalizer
on any thread. Those reads go to the stream that trains.
"""

import contextlib
import threading
from collections.abc import Iterator

import torch

from . import captures
from .waits import Stream, still_busy, stuck

# A side stream may wait for a peer that waits for what this rank has yet to launch.
MOST_SECONDS_FOR_SIDE_STREAMS = 2.0

_digesting: set[Stream] = set()  # those that have been given a digest
_side: set[Stream] = set()  # those that the script has made wait, and so may use its results
_training: dict[torch.device, list[Stream]] = {}  # those that have written state, the latest last
_reading: set[int] = set()  # the threads inside `reading_state`


def forget() -> None:
    _digesting.clear()
    _side.clear()
    _training.clear()


def note_digest(stream: Stream) -> None:
    _digesting.add(stream)
    _side.add(stream)


def note_side_stream(stream: Stream) -> None:
    _side.add(stream)


def _devices() -> set[torch.device]:
    if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return set()
    current = torch.device("cuda", torch.cuda.current_device())
    return {current, *(stream.device for stream in tuple(_digesting))}


def note_training() -> None:
    """A pass, an update or a graph's replay is about to run on the current streams."""
    if (devices := _devices()) and not captures.is_open():
        for stream in map(torch.cuda.current_stream, devices):
            if (known := note_writer(stream))[-1] != stream:
                _training[stream.device] = [*(each for each in known if each != stream), stream]


def note_writer(stream: Stream) -> list[Stream]:
    """Note that the stream may write state from here on. Returns all that may."""
    known = _writers(stream.device)
    if stream not in known:
        stream.wait_stream(known[-1])  # for what has been read there
        known = [stream, *known]
    _training[stream.device] = known
    return known


def writes_state(stream: Stream) -> bool:
    return stream in _writers(stream.device)


def _writers(device: torch.device) -> list[Stream]:
    return _training.get(device) or [torch.cuda.default_stream(device)]


@contextlib.contextmanager
def reading_state(*, may_be_current: bool = False) -> Iterator[None]:
    """Order the block's reads after all that has written state, and before all that will.

    A script that trains on the default stream gets no new order between its streams.
    `may_be_current`: the current stream may have written it too, as any may before training.
    """
    thread = threading.get_ident()
    if thread in _reading or not (devices := _devices()):
        yield
        return
    with captures.held_off(), contextlib.ExitStack() as stack:
        _reading.add(thread)
        stack.callback(_reading.discard, thread)
        for device in () if captures.is_open() else devices:
            *others, latest = _writers(device)
            current = torch.cuda.current_stream(device)
            if current != latest:
                if may_be_current or device not in _training:
                    others.append(current)
                stack.enter_context(torch.cuda.stream(latest))
            for other in set(others):
                latest.wait_stream(other)
                stack.callback(other.wait_stream, latest)
        yield


def wait_for_digests() -> None:
    """Wait for the digests. Raises `DeviceLost` where launching more could block for ever."""
    if _digesting and not captures.is_open() and still_busy(_digesting):
        raise stuck()


def wait_for_work() -> bool:
    """Wait on the host for what the script has launched. Returns whether all of it is done.

    A device-wide synchronisation would also wait for a receive that was posted early, for ever if
    the peer sends only after this rank has. What the training stream waits for cannot be such.
    """
    # Not the current device, which the script may never use: a query would make a context there.
    if not (devices := {stream.device for stream in (*_digesting, *_side)}):
        return True
    if captures.is_open():
        return False
    training = {_writers(device)[-1] for device in devices}
    if still_busy(training):
        return False
    others = {*_side, *map(torch.cuda.current_stream, devices)} - training
    busy = still_busy(others, MOST_SECONDS_FOR_SIDE_STREAMS)
    _side.difference_update(busy)  # until the script uses them again
    return not busy
