"""How long work tells of itself."""

from collections.abc import Callable

Progress = Callable[[int, int], None]  # done and total, in any unit; it may raise, to cancel


def silent(done: int, total: int) -> None:
    """For a caller that does not watch."""


def share(progress: Progress, part: int, parts: int) -> Progress:
    """The progress of one of several equal parts, told as that of the whole."""
    units = 1000
    return lambda done, total: progress(part * units + done * units // (total or 1), parts * units)
