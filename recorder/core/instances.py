"""Hook every instance of a library's module class, built before the recording or in it."""

import sys
from collections.abc import Callable
from typing import Any

from .patches import Function
from .session import Session


def on_each_instance(session: Session, module: str, name: str, hook: Callable[[Any], None]) -> None:
    """Call the hook with each instance of `module.name`.

    The hook may be given an instance whose constructor raised.
    """

    def wrap(original: Function) -> Function:
        def construct(instance: Any, /, *args: Any, **kwargs: Any) -> None:
            original(instance, *args, **kwargs)
            hook(instance)

        return construct

    session.patches.wrap_on_import(module, name, "__init__", wrap)
    if isinstance(kind := getattr(sys.modules.get(module), name, None), type):
        session.models.module_index.on_older(kind, hook)
