"""Hook every instance of a library's class, whether it is built before the recording or in it."""

import gc
import sys
from collections.abc import Callable
from typing import Any

from .patches import Function, Patches


def on_each_instance(patches: Patches, module: str, name: str, hook: Callable[[Any], None]) -> None:
    """The hook may be given an instance whose constructor raised."""

    def wrap(original: Function) -> Function:
        def construct(instance: Any, /, *args: Any, **kwargs: Any) -> None:
            original(instance, *args, **kwargs)
            hook(instance)

        return construct

    patches.wrap_on_import(module, name, "__init__", wrap)
    if isinstance(kind := getattr(sys.modules.get(module), name, None), type):
        # type(), because isinstance() runs the `__class__` property of lazy proxies.
        for each in [each for each in gc.get_objects() if issubclass(type(each), kind)]:
            hook(each)
