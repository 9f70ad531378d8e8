"""The way in for `tracetui record`, called in each process once it has imported torch."""

from typing import Any

from .determinism import apply_options
from .messages import warn
from .options import checked_options


def attach(options: dict[str, Any]) -> None:
    try:
        from . import lifecycle

        checked = checked_options(**options)
        apply_options(checked, at_import=True)
        lifecycle.start_attached(checked)
    except Exception as error:
        warn(f"cannot record this process, which runs on unrecorded: {error}")
