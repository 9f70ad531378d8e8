"""Compare traces of two training runs. This package never imports torch."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .api import Summary, assert_equivalent, assert_identical, compare
    from .trace.errors import TraceError

__all__ = ["Summary", "TraceError", "assert_equivalent", "assert_identical", "compare"]

# Loaded on first use: every recorded process imports this package, for its store alone.
if not TYPE_CHECKING:  # or a type checker would accept any misspelled name

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from importlib import import_module

        module = ".trace.errors" if name == "TraceError" else ".api"
        return getattr(import_module(module, __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
