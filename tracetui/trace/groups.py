"""A set of ranks as text: "3", "0-7", "0-1016/8" (every eighth), or several with commas."""

import re
from collections.abc import Iterable
from functools import lru_cache

from . import limits

_RUN = re.compile(r"([0-9]{1,7})(?:-([0-9]{1,7})(?:/([1-9][0-9]{0,6}))?)?")


def spell_ranks(ranks: Iterable[int]) -> str:
    """The same set always gets the same text."""
    return ",".join(map(spell_run, runs_of(ranks)))


def runs_of(ranks: Iterable[int], *, strided: bool = True) -> list[range]:
    ordered, runs, at = sorted(set(ranks)), [], 0
    while at < len(ordered):
        end = at + 1
        stride = ordered[end] - ordered[at] if strided and end < len(ordered) else 1
        while end < len(ordered) and ordered[end] - ordered[end - 1] == stride:
            end += 1
        if stride > 1 and end - at < 4:
            end = at + 1
        runs.append(range(ordered[at], ordered[end - 1] + 1, stride))
        at = end
    return runs


def spell_run(run: range) -> str:
    if len(run) == 1:
        return str(run[0])
    return f"{run[0]}-{run[-1]}" + (f"/{run.step}" if run.step > 1 else "")


@lru_cache(maxsize=256)
def parse_ranks(text: str) -> tuple[int, ...]:
    """Raises ValueError for text that names no ranks."""
    runs = []
    for part in text.split(","):
        match = _RUN.fullmatch(part.strip())
        run = match and range(int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1))
        if not run:
            raise ValueError(f"{text!r} is not a list of ranks, such as 0,8 or 0-7")
        runs.append(run)
    if sum(map(len, runs)) > limits.WORLD_SIZE:
        raise ValueError(f"{text!r} names more than {limits.WORLD_SIZE:,} ranks")
    return tuple(sorted({rank for run in runs for rank in run}))
