"""Tell what the script's signal handlers raise, at any line of ours, from our own failures."""

import contextlib
import inspect
import signal
import traceback
from collections.abc import Iterable, Iterator
from itertools import pairwise
from types import CodeType, FrameType


def is_interruption(error: BaseException) -> bool:
    """Whether Ctrl+C or a signal handler raised it."""
    # Not the frame that caught it: a look at its locals would tie it to the error in a cycle.
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][1:]
    return isinstance(error, KeyboardInterrupt) or any_is_a_handler(frames)


def pass_on_interruption(error: BaseException) -> None:
    """Raise the error again if it is an interruption, from an `except` meant for failures alone."""
    if is_interruption(error):
        raise error


@contextlib.contextmanager
def ignoring_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_interruption(error):
            raise


def any_is_a_handler(frames: Iterable[FrameType]) -> bool:
    # A handler may have deleted its arguments, or put another in its place, but hardly both.
    return any(
        _has_handler_arguments(frame) or _is_installed(frame.f_code)
        for frame in frames
        if frame.f_code.co_argcount > 1 or frame.f_code.co_flags & inspect.CO_VARARGS
    )


def _is_installed(code: CodeType) -> bool:
    handlers = map(signal.getsignal, signal.valid_signals())
    return any(getattr(handler, "__code__", None) is code for handler in handlers)


def _has_handler_arguments(frame: FrameType) -> bool:
    # Python passes it a signal's number and the frame that it interrupts.
    names, rest, _, values = inspect.getargvalues(frame)
    others = values.get(rest) if rest else ()
    arguments = [*map(values.get, names), *(others if type(others) is tuple else ())]
    return frame.f_back is not None and any(
        second is frame.f_back and isinstance(first, int) for first, second in pairwise(arguments)
    )
