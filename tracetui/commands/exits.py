"""How a command ends."""

from enum import IntEnum


class Exit(IntEnum):
    OK = 0
    DIVERGED = 1
    ERROR = 2
    INCONCLUSIVE = 3
    PIPE_CLOSED = 141  # what a shell reports for SIGPIPE


class CommandError(Exception):
    """A request that cannot be served. Its message is one line, and the exit code is 2."""
