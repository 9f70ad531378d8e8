"""The long start that a model's names share, such as "base_model.model.", and text without it."""

import re
from collections.abc import Iterable
from itertools import takewhile

from .lines import CODE_SPAN

NARROW = 100  # columns; a wider screen has room for whole names
_SHORTEST = 16  # characters; a shorter prefix costs less than it takes to miss it


def shared_prefix(names: Iterable[str]) -> str:
    """With its last dot, or empty. A name keeps its last part, and each index with its list."""
    starts = []
    for name in names:
        starts.append(list(takewhile(lambda part: not part.isdecimal(), name.split(".")))[:-1])
    shared = takewhile(lambda parts: len(set(parts)) == 1, zip(*starts, strict=False))
    prefix = "".join(f"{parts[0]}." for parts in shared)
    return prefix if len(prefix) >= _SHORTEST else ""


def without(prefix: str, text: str, ellipsis: str = "...") -> str:
    """Code in backticks stays whole, as it may be pasted."""
    if not prefix:
        return text
    found = rf"({CODE_SPAN.pattern})|(?<![\w.]){re.escape(prefix)}(?=\w)"
    return re.sub(found, lambda match: match[1] or ellipsis, text)
