"""The way in for `tracetui record`, called in each process once it has imported torch."""

from typing import Any

from .messages import warn
from .options import checked_options


def attach(options: dict[str, Any]) -> None:
    try:
        from . import lifecycle

        lifecycle.start_attached(checked_options(**options))
    except Exception as error:
        warn(f"cannot record this process, which runs on unrecorded: {error}")
