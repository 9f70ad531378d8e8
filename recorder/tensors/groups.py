"""The ranks of a process group, which are known for as long as the group's object lives."""

import functools
import weakref
from typing import Any

import torch.distributed as dist

from tracetui.trace.selections import format_ranks

group_text = functools.lru_cache(maxsize=1024)(format_ranks)
_members: "weakref.WeakKeyDictionary[Any, tuple[int, ...]]" = weakref.WeakKeyDictionary()


def members(group: Any) -> tuple[int, ...]:
    """A group's global ranks, in its own order. Empty if torch.distributed did not make it."""
    if group not in _members:
        try:
            ranks = dist.get_process_group_ranks(group)
            _members[group] = tuple(sorted(ranks, key=lambda r: dist.get_group_rank(group, r)))
        except (KeyError, ValueError, RuntimeError):
            return ()
    return _members[group]


@functools.lru_cache(maxsize=1024)
def grid_text(rank: int, row: tuple[int, ...], column: tuple[int, ...]) -> str:
    """All the ranks of a two-dimensional mesh, from the row and the column of one of them."""
    return format_ranks(across + down - rank for across in row for down in column)
