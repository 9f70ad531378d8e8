"""Errors of reading and writing traces. Each `TraceError` is one line with the path and cause."""

from .text import clean


class TraceError(Exception):
    def __init__(self, message: str) -> None:
        super().__init__(clean(message))


class TraceExists(TraceError):
    """The path of a new trace is taken."""


class HeaderMissing(TraceError):
    """The trace holds no whole header: it is cut off, or only just begun."""


class TraceWriteError(TraceError):
    """The trace cannot be written any further."""


class DamagedStep(TraceError):
    """One step cannot be read; the others may be intact."""


class Malformed(Exception):
    """Bytes break the format. Stays inside the store, which adds the path and what is lost."""


class TooNew(Exception):
    """Intact bytes hold a value that this release does not know. Stays inside the store."""


def reason(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror:
        return error.strerror[0].lower() + error.strerror[1:]
    return str(error) or type(error).__name__
