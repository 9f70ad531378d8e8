"""Which global ranks a process group holds."""

import functools
import weakref
from typing import Any

import torch.distributed as dist

from tracetui.trace.groups import spell_ranks

_members: "weakref.WeakKeyDictionary[Any, tuple[int, ...]]" = weakref.WeakKeyDictionary()


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def members(group: Any) -> tuple[int, ...]:
    """In the order of the group's own ranks. Empty if torch.distributed did not make it."""
    if group not in _members:
        try:
            ranks = dist.get_process_group_ranks(group)
            _members[group] = tuple(sorted(ranks, key=lambda r: dist.get_group_rank(group, r)))
        except (KeyError, ValueError, RuntimeError):
            return ()
    return _members[group]


@functools.lru_cache(maxsize=1024)
def spelled(ranks: tuple[int, ...]) -> str:
    return spell_ranks(ranks)
