"""Selections as text: steps ('100:110'), ranks ('0-7', '0-1016/8' for every eighth) and globs."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import lru_cache

from . import limits

Window = tuple[int, int | None]
GivenSteps = str | int | range | tuple[int, int | None] | list[int | None]


def parse_window(text: str) -> Window:
    """Read "100:110" (half-open), "100:", ":110" or "7"."""
    match = re.fullmatch(r"\s*([0-9]{0,18})\s*(?:(:)\s*([0-9]{0,18}))?\s*", text)
    if not match or not (match[1] or match[2]):
        raise ValueError(f"{text!r} is not a range of steps: write 100:110, 100:, :110 or 7")
    start = int(match[1] or 0)
    stop = (int(match[3]) if match[3] else None) if match[2] else start + 1
    if stop is not None and stop <= start:
        raise ValueError(
            f"{text!r} holds no step: the end is left out, so step {start} is {start}:{start + 1}"
        )
    return start, stop


def window_of(steps: GivenSteps | None) -> Window | None:
    """From a `steps` keyword of either Python API."""
    if steps is None:
        return None
    if isinstance(steps, range) and steps.step == 1:
        steps = steps.start, steps.stop
    if isinstance(steps, tuple | list) and len(steps) == 2:
        steps = ":".join("" if bound is None else str(bound) for bound in steps)
    return parse_window(str(steps))


def format_window(window: Window) -> str:
    return f"{window[0]}:{window[1] or ''}"


def in_window(step: int, window: Window | None) -> bool:
    return window is None or (window[0] <= step and (window[1] is None or step < window[1]))


def name_matches(name: str, globs: Iterable[str]) -> bool:
    """Whether a dotted name, or a name that encloses it, fits one of the globs."""
    parts = name.split(".")
    names = [".".join(parts[:length]) for length in range(1, len(parts) + 1)]
    return any(each == glob or fnmatchcase(each, glob) for glob in globs for each in names)


_RUN = re.compile(r"([0-9]{1,7})(?:-([0-9]{1,7})(?:/([1-9][0-9]{0,6}))?)?")


def format_ranks(ranks: Iterable[int]) -> str:
    """The same set always gets the same text."""
    return ",".join(map(format_run, runs_of(ranks)))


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


def format_run(run: range) -> str:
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
