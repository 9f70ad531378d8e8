"""The callback through which long work reports its progress."""

from collections.abc import Callable

Progress = Callable[[int, int], None]  # done and total, in any unit; it may raise, to cancel


def silent(done: int, total: int) -> None:
    """For a caller that wants no reports."""


def share(progress: Progress, part: int, parts: int) -> Progress:
    """The progress of one of several equal parts, reported as that of the whole."""
    units = 1000
    return lambda done, total: progress(part * units + done * units // (total or 1), parts * units)
