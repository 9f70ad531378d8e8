"""Replace an attribute for as long as a session lasts."""

import functools
from collections.abc import Callable
from typing import Any

from ..torch_compat import eager as private
from .session import Session

Function = Callable[..., Any]


def patch(
    session: Session,
    owner: object,
    name: str,
    wrap: Callable[[Function], Function],
    *,
    undo_with: list[Callable[[], object]] | None = None,
) -> None:
    original = getattr(owner, name)
    wrapper = wrap(original)
    if wrapper is original:
        return
    functools.update_wrapper(wrapper, original)
    private.hide_from_dynamo(wrapper.__code__, callees_too=False)
    setattr(owner, name, wrapper)

    def undo() -> None:
        # If someone has wrapped ours since, it stays, and passes calls through.
        if getattr(owner, name) is wrapper:
            setattr(owner, name, original)

    (session.undo if undo_with is None else undo_with).append(undo)
