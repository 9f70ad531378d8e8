"""Wrap a method of a class that is written in C++."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

from ...core.patches import Function
from ...core.session import Session
from ...torch_compat import eager as private


class _ExactMethod:
    """Python subclasses keep the original: C++ would take a wrapper for their override of it."""

    def __init__(self, owner: type, original: Any, wrapper: Function) -> None:
        self._owner, self._original, self._wrapper = owner, original, wrapper

    def __get__(self, instance: object, kind: type | None = None) -> Any:
        if type(instance) is self._owner:
            return MethodType(self._wrapper, instance)
        return self._original.__get__(instance, kind)


private.hide_from_dynamo(_ExactMethod.__get__.__code__, callees_too=True)


def patch_native(
    session: Session, owner: type, name: str, wrap: Callable[[Function], Function]
) -> None:
    """Does nothing where this release has no such method."""
    original = vars(owner).get(name)
    if original is None:
        return
    wrapper = wrap(original.__get__(None, owner))
    private.hide_from_dynamo(wrapper.__code__, callees_too=True)
    method = _ExactMethod(owner, original, functools.wraps(original)(wrapper))
    setattr(owner, name, method)

    def undo() -> None:
        if vars(owner).get(name) is method:
            setattr(owner, name, original)

    session.undo.append(undo)


def followed_by(then: Callable[[Any, Any], None], original: Function) -> Function:
    """The method, and then a hook that is given its object and its result."""

    def method(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(owner, *args, **kwargs)
        then(owner, result)
        return result

    return method
