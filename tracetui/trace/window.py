"""Step windows and name patterns, as the recorder and the viewer both take them."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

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


def spell_window(window: Window) -> str:
    return f"{window[0]}:{window[1] or ''}"


def in_window(step: int, window: Window | None) -> bool:
    return window is None or (window[0] <= step and (window[1] is None or step < window[1]))


def name_matches(name: str, globs: Iterable[str]) -> bool:
    """Whether a dotted name, or a name that encloses it, fits one of the globs."""
    parts = name.split(".")
    names = [".".join(parts[:length]) for length in range(1, len(parts) + 1)]
    return any(each == glob or fnmatchcase(each, glob) for glob in globs for each in names)
