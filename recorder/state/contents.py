"""The tensors and numbers in a checkpoint or in a module's extra state, each with its key.

Nothing here calls a method of the user's: `state_dict()` may start a collective.
"""

import functools
import random
import re
import sys
import types
from collections import UserDict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from tracetui.trace.vocabulary import SlotName

from ..buffer.records import OpenSlot
from ..tensors.leaves import SCALARS
from ..tensors.reader import SlotReader
from ..tensors.slots import hashed, is_dense, read_value
from ..torch_compat import eager as private

MOST_DEPTH = 32
_NOT_SAVED_BY_VALUE = (type, types.ModuleType, types.FunctionType, types.MethodType)
_GENERATOR_KEY = re.compile(r"rng|rand|generator|seed|cuda", re.IGNORECASE)
_TWISTER_WORDS = 624  # NumPy's state; Python's has its position after them
_DEVICE_STATE_BYTES = 16  # a seed and an offset


@dataclass(frozen=True)
class _GeneratorState:
    state: object


def contents(key: str, value: object) -> Iterator[tuple[str, object]]:
    """What to give to `read_content`. Keys are joined by dots, as a `state_dict` has them."""
    return _walk(key, value, 0, set())


def read_content(slots: SlotReader, value: object) -> list[OpenSlot]:
    name = SlotName.VALUE
    if isinstance(value, _GeneratorState):
        name, value = SlotName.RNG, value.state
        if not isinstance(value, torch.Tensor):
            with np.printoptions(threshold=sys.maxsize):
                return [hashed(name, repr(value).encode())]
    if isinstance(value, torch.Tensor):
        return slots.tensor(name, value)
    return [read_value(name, value, show_text=False)]


def _walk(key: str, value: object, depth: int, seen: set[int]) -> Iterator[tuple[str, object]]:
    if (state := _generator_state(key, value)) is not None:
        yield key, _GeneratorState(state)
    elif (shards := private.local_shards(value)) is not None:
        yield from ((f"{key}.shard {at}", shard) for at, shard in enumerate(shards))
    elif isinstance(value, (torch.Tensor, np.ndarray, torch.dtype, *SCALARS)) or _is_flat(value):
        if value is not None:
            yield key, value
    elif depth < MOST_DEPTH and id(value) not in seen:
        seen.add(id(value))
        for name, part in _parts(value):
            yield from _walk(f"{key}.{name}" if key else name, part, depth + 1, seen)
        if isinstance(value, dict | list | tuple):
            seen.discard(id(value))


def _is_flat(value: object) -> bool:
    is_collection = isinstance(value, list | tuple | deque | set | frozenset)
    return is_collection and all(isinstance(each, SCALARS) for each in value)  # type: ignore[attr-defined]


def _parts(value: object) -> Iterable[tuple[str, object]]:
    if isinstance(value, UserDict):
        value = value.data
    if isinstance(value, dict):
        # The text of any other key holds an address, which differs between runs.
        items = enumerate(list(dict.items(value)))
        return [(str(k) if isinstance(k, SCALARS) else f"#{at}", part) for at, (k, part) in items]
    if isinstance(value, list | tuple | deque):
        return [(str(at), part) for at, part in enumerate(value)]
    if isinstance(value, nn.Module):
        held = private.own_parameters(value), private.own_buffers(value), private.children(value)
        plain = [each for each in vars(value).items() if isinstance(each[1], torch.Tensor)]
        return [*(each for table in held for each in table.items()), *plain]
    if isinstance(value, _NOT_SAVED_BY_VALUE):
        return []
    slots = getattr(type(value), "__slots__", ())
    names = [slots] if isinstance(slots, str) else [n for n in slots if not n.startswith("__")]
    attributes = list(getattr(value, "__dict__", {}).items())
    return [*attributes, *((name, getattr(value, name, None)) for name in names)]


def _generator_state(key: str, value: object) -> object:
    """A generator's state, if the value is a generator or such a state. Otherwise None."""
    if isinstance(value, torch.Tensor):
        if not is_dense(value) or value.dtype is not torch.uint8 or value.dim() != 1:
            return None
        may_be_devices = torch.cuda.is_initialized() or _GENERATOR_KEY.search(key)  # type: ignore[no-untyped-call]
        is_devices = len(value) == _DEVICE_STATE_BYTES and may_be_devices
        return value if is_devices or len(value) == _host_state_bytes() else None
    if isinstance(value, np.ndarray):
        return value if (value.dtype, value.shape) == (np.uint32, (_TWISTER_WORDS,)) else None
    if isinstance(value, torch.Generator):
        with private.unobserved():
            return value.get_state()
    if type(value) is random.Random:
        return value.getstate()
    if isinstance(value, dict) and "bit_generator" in value:
        return value
    if type(value) is tuple and len(value) == 5 and isinstance(value[0], str):
        return value if value[0] == "MT19937" else None
    is_twister = type(value) is tuple and len(value) == 3 and type(value[1]) is tuple
    return value if is_twister and len(value[1]) == _TWISTER_WORDS + 1 else None  # type: ignore[index]


@functools.cache
def _host_state_bytes() -> int:
    with private.unobserved():
        return len(torch.Generator().get_state())
