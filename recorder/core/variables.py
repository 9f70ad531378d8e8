"""The script's variables that hold a tensor.

A functional update makes new tensors and calls nothing that could be hooked, so its result is
found where the script keeps it.
"""

import sys
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from inspect import CO_OPTIMIZED
from itertools import islice
from traceback import walk_stack
from types import FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch

from ..sources import short_path

MOST_FRAMES = 6  # of the script's own, from the innermost
MOST_DEPTH = 6
MOST_OBJECTS = 10_000  # inside one variable
WHOLE_SEARCHES = 16  # from there on, only each power of two is whole
FEW_OBJECTS = 100  # inside one variable, in the other searches
_OWN_REFERENCES = 3  # the frame's, our variable, and the argument of getrefcount
_NOT_HOLDERS = (type, ModuleType, FunctionType, torch.nn.Module, torch.Tensor)

Path = tuple[Any, ...]


class Variable(NamedTuple):
    """A local or global variable, or a place inside one."""

    scope: FrameType | dict[str, Any]  # a frame keeps its variables after it has returned
    path: Path  # the variable's name, and then keys, positions and attributes

    def tensor(self) -> torch.Tensor | None:
        """What is there at this moment."""
        value: Any = variables_of(self.scope)
        for key in self.path:
            parts = _parts(value)
            if isinstance(parts, dict):
                value = dict.get(parts, key)
            else:
                value = parts[key] if type(key) is int and key < len(parts) else None
        return value if issubclass(type(value), torch.Tensor) else None

    @property
    def name(self) -> str:
        """The keys and attributes in its path. Empty if it has only positions, which say little."""
        inside = self.path[1:]
        return ".".join(map(str, inside)) if any(type(key) is str for key in inside) else ""


def running_scopes() -> list[FrameType | dict[str, Any]]:
    """The globals of the innermost frame of the script's, and then its frames from outside in."""
    frames = (frame for frame, _ in walk_stack(sys._getframe(1)))
    own = list(
        islice((each for each in frames if short_path(each.f_code.co_filename)), MOST_FRAMES)
    )
    return [own[0].f_globals, *reversed(own)] if own else []


def find_variables(tensors: Container[int], most: int = MOST_OBJECTS) -> dict[int, list[Variable]]:
    """The variables that hold the tensors with these ids, outermost first.

    It looks at the first `most` objects inside each variable.
    """
    found = defaultdict(list)
    for scope in running_scopes():
        for name, value in list(variables_of(scope).items()):
            for path, each in islice(_walk((name,), value, most), most):
                if id(each) in tensors:
                    found[id(each)].append(Variable(scope, path))
    return found


class RepeatedSearch:
    """Finds variables at every pass, without walking the script's whole dataset each time.

    A loop that differentiates by its inputs has new tensors to find at every pass.
    """

    def __init__(self) -> None:
        self._count = 0

    def find(self, tensors: Container[int], weights: Iterable[int]) -> dict[int, list[Variable]]:
        """The variables that hold `tensors`. Those known to be `weights` get a whole search."""
        self._count += 1
        if self._count > WHOLE_SEARCHES and self._count.bit_count() > 1:
            found = find_variables(tensors, FEW_OBJECTS)
            if all(each in found for each in weights):
                return found
        return find_variables(tensors)


def variables_of(scope: FrameType | dict[str, Any]) -> dict[str, Any]:
    """Like `f_locals`, without keeping them alive."""
    if not isinstance(scope, FrameType):
        return scope
    snapshot = scope.f_locals
    variables, code = dict(snapshot), scope.f_code
    # Before Python 3.13 a function's frame keeps that dictionary, and all that the script deletes
    # later would stay alive. It is left if the script holds it, or a tracer would write it back.
    is_copy = type(snapshot) is dict and code.co_flags & CO_OPTIMIZED
    is_traced = scope.f_trace or sys.gettrace() or sys.getprofile()
    if is_copy and not is_traced and sys.getrefcount(snapshot) <= _OWN_REFERENCES:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
    return variables


def _walk(path: Path, value: object, most: int) -> Iterator[tuple[Path, object]]:
    yield path, value
    if len(path) <= MOST_DEPTH and len(parts := _parts(value)) <= most:
        for key, part in list(dict.items(parts) if isinstance(parts, dict) else enumerate(parts)):
            if type(key) in (str, int):
                yield from _walk((*path, key), part, most)


def _parts(value: Any) -> dict[Any, Any] | list[Any] | tuple[Any, ...]:
    # It runs no code of the script's: not even isinstance(), which lazy proxies answer.
    kind = type(value)
    if kind in (dict, list, tuple):
        return value  # type: ignore[no-any-return]
    if issubclass(kind, dict):
        return dict(dict.items(value))
    if issubclass(kind, tuple):
        return tuple(tuple.__iter__(value))
    if issubclass(kind, _NOT_HOLDERS) or not kind.__dictoffset__:
        return ()
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return ()
