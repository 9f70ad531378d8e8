"""Warnings to the user, on stderr."""

import contextlib
import sys


def warn(text: str) -> None:
    # Not `warnings.warn`: a filter could turn it into an exception inside the training loop.
    with contextlib.suppress(Exception):
        sys.stderr.write(f"tracetui: {text}\n")
        sys.stderr.flush()
