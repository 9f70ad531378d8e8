"""Read a table of getters, any of which may raise."""

from collections.abc import Callable, Mapping
from typing import Any

from tracetui.trace.metadata import Fingerprint, Setting

from ..interruptions import pass_on_interruption

Getters = Mapping[str, Callable[[], Any]]


def read_one(getter: Callable[[], Any]) -> Setting:
    # Some getters raise once their newer twin was used, and some releases lack them.
    try:
        value = getter()
        return value if value is None or type(value) in (bool, int, float) else str(value)
    except Exception as error:
        pass_on_interruption(error)
        return None


def read_all(getters: Getters) -> Fingerprint:
    return {key: read_one(getter) for key, getter in getters.items()}
