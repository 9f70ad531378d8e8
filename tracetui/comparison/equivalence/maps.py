"""`--map GLOB_A=GLOB_B`: the parameters that the user says are the same."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from .layouts import Part


def checked_map(text: str) -> str:
    globs = text.split("=") if isinstance(text, str) else []
    if len(globs) != 2 or not all(globs):
        example = "'blocks.*.norm=h.*.ln'"
        raise ValueError(f"a map is GLOB_A=GLOB_B, such as {example}, not {text!r}")
    return text


def mapped(
    text: str, a: Sequence[Part], b: Sequence[Part]
) -> Iterator[tuple[list[Part], list[Part]]]:
    """Each side's parts for which the globs' stars, taken in order, stand for the same text."""
    globs = text.split("=")
    stars = min(glob.count("*") for glob in globs)
    ours, theirs = (_by_stars(*each, stars) for each in zip(globs, (a, b), strict=True))
    return ((parts, theirs[key]) for key, parts in ours.items() if key in theirs)


def _by_stars(glob: str, parts: Sequence[Part], stars: int) -> dict[tuple[str, ...], list[Part]]:
    """A glob names parameters, or else modules, whose parameters then pair by their own names."""
    pattern = "".join(map(_translated, re.findall(r"\[!?[^\]]+\]|.", glob, re.DOTALL)))
    below = "()" if any(fnmatchcase(part.name.full, glob) for part in parts) else r"\.(.+)"
    found = defaultdict(list)
    for part in parts:
        try:
            match = re.fullmatch(pattern + below, part.name.full)
        except re.error:  # a range such as [9-0], which matches nothing
            break
        if match:
            found[(*match.groups()[:-1][:stars], match.groups()[-1])].append(part)
    return found


def _translated(token: str) -> str:
    if len(token) > 1:
        listed = token[1:-1].replace("\\", "\\\\").replace("[", r"\[").replace("^", r"\^")
        return f"[^{listed[1:]}]" if listed.startswith("!") else f"[{listed}]"
    return {"*": "(.*?)", "?": "."}.get(token) or re.escape(token)
