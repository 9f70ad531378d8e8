"""`recorder.kernel`, which marks a function as one op. Importing this does not import torch."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast, overload

F = TypeVar("F", bound=Callable[..., Any])

recorders: list[Callable[..., Any]] = []  # one while a recording at kernel level lasts


@overload
def kernel(name: str, /) -> Callable[[F], F]: ...
@overload
def kernel(function: F, /) -> F: ...
def kernel(subject: str | F, /) -> F | Callable[[F], F]:
    """Record each call of a function as one op: `@recorder.kernel` or `@recorder.kernel("name")`.

    It is for code that PyTorch's dispatcher does not see, such as a C++ or CUDA extension. Below
    kernel level, and when nothing is recording, the function is simply called.
    """
    if isinstance(subject, str):
        return lambda function: _marked(function, subject)
    return _marked(subject, getattr(subject, "__name__", type(subject).__name__))


def _marked(function: F, name: str) -> F:
    if not callable(function):
        raise TypeError(f"recorder.kernel takes a function or a name, not {function!r}")
    from torch.compiler import is_compiling

    from ...torch_compat.eager import hide_from_dynamo

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        # In this order, or Dynamo would guard on `recorders` and compile again.
        if is_compiling() or not recorders:
            return function(*args, **kwargs)
        return recorders[-1](name, function, args, kwargs)

    hide_from_dynamo(call.__code__, callees_too=False)  # type: ignore[attr-defined]
    return cast(F, call)
