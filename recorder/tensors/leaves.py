"""Find the tensors and values inside whatever a batch, a call or a mark holds."""

import dataclasses
import enum
import types
from collections import UserDict, deque
from collections.abc import Iterable, Iterator

import numpy as np
import torch

MOST_DEPTH = 12
SCALARS = (bool, int, float, complex, str, bytes, enum.Enum, np.generic, type(None))
_NOT_DATA = (type, types.ModuleType, torch.nn.Module, torch.optim.Optimizer)

Leaf = tuple[str, object]


def leaves(name: str, value: object, *, thorough: bool = False) -> Iterable[Leaf]:
    """Yield each tensor, array, scalar and list of scalars, with a name that says where it is.

    Objects of other classes yield only their tensors, unless `thorough`: a config or a logger
    passed to a module is not data.
    """
    return _walk(name, value, thorough, depth=0, in_object=False, visiting=set())


def leaf_tensors(value: object) -> Iterator[torch.Tensor]:
    """The tensors among its `leaves`."""
    return (leaf for _, leaf in leaves("", value) if isinstance(leaf, torch.Tensor))


def holds_tensors(value: object) -> bool:
    return next(leaf_tensors(value), None) is not None


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    """The tensors in an op's or a collective's arguments, which nest in lists and tuples."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from tensors_in(each)


def _walk(
    name: str, value: object, thorough: bool, depth: int, in_object: bool, visiting: set[int]
) -> Iterator[Leaf]:
    if isinstance(value, torch.Tensor):
        yield name, value
        return
    is_sequence = isinstance(value, list | tuple | deque)
    flat = is_sequence and all(isinstance(each, SCALARS) for each in value)  # type: ignore[attr-defined]
    if flat or isinstance(value, (*SCALARS, np.ndarray, set, frozenset, torch.dtype)):
        if thorough or not in_object:
            yield name, value
        return
    if depth >= MOST_DEPTH or id(value) in visiting:
        return
    known = is_sequence or _items(value) is not None or dataclasses.is_dataclass(value)
    # Two levels of objects reach a key-value cache's layers, but not a whole trainer.
    if not known and in_object and depth > 3 and not thorough:
        return
    visiting.add(id(value))
    for suffix, part in _parts(value, thorough):
        yield from _walk(name + suffix, part, thorough, depth + 1, in_object or not known, visiting)
    if known:
        visiting.discard(id(value))


def _items(value: object) -> Iterable[tuple[object, object]] | None:
    """A mapping's items. It bypasses the user's `__getitem__`, which may load data or draw."""
    if isinstance(value, UserDict):
        value = value.data
    return dict.items(value) if isinstance(value, dict) else None


def _parts(value: object, thorough: bool) -> list[Leaf]:
    if (items := _items(value)) is not None:
        return [(f".{_key(key, at)}", part) for at, (key, part) in enumerate(items)]
    if isinstance(value, list | tuple | deque):
        fields = getattr(value, "_fields", None)
        return [(f".{fields[at]}" if fields else f"[{at}]", part) for at, part in enumerate(value)]
    if isinstance(value, type):
        return []
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
        return [(f".{name}", getattr(value, name, None)) for name in names]
    if thorough and isinstance(value, torch.nn.Module):
        named = [*value.named_parameters(), *value.named_buffers()]
        return [(f".{name}", tensor) for name, tensor in named]
    if thorough and isinstance(value, torch.Generator):
        return [(".state", value.get_state())]
    if thorough and callable(getattr(value, "state_dict", None)):
        return _parts(value.state_dict(), thorough)  # type: ignore[attr-defined]
    if isinstance(value, _NOT_DATA) or callable(value):
        return []
    attributes = dict(getattr(value, "__dict__", {}))
    slots = getattr(type(value), "__slots__", ())
    for slot in (slots,) if isinstance(slots, str) else slots:
        if not slot.startswith("__"):
            attributes[slot] = getattr(value, slot, None)
    return [(f".{name}", part) for name, part in attributes.items()]


def _key(key: object, position: int) -> str:
    # The repr of other keys holds an address, which differs between runs.
    return str(key) if isinstance(key, str | int | enum.Enum) else f"#{position}"
