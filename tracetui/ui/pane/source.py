"""The user's source line among its neighbours.

The path comes from a trace, so only a Python file of modest size is read, never a device or a
pipe, and what is read goes to the screen alone, never into an export.
"""

import io
import os
import re
import stat
import sys
import textwrap
import tokenize
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from tracetui.job.secrets import short_hash
from tracetui.report.lines import LABEL_WIDTH, Line, Span, Tone, labelled
from tracetui.store.reading.reader import RankTrace
from tracetui.trace.text import clean

from ..widgets.lines import CLOSED, clip

_LARGEST_FILE = 1 << 20
_FOLDERS_ABOVE_THE_TRACE = 4
_LONGEST_LINE = 400


class _SourceFile(NamedTuple):
    lines: list[str]
    modified: float
    hash: str  # as in the fingerprint
    is_installed: bool


def source_lines(
    source: str | None, trace: RankTrace | None, width: int, around: int
) -> list[Line]:
    """`path:line`, and under it the code if the file is here."""
    if not source:
        return []
    heading = [Span(source)]
    match = re.fullmatch(r"(.+):([0-9]{1,7})", source)
    files = list(_candidates(match[1], trace)) if match and trace else []
    if not (match and files and trace):
        return labelled("Source", [heading])
    hashes = {value for key, value in trace.fingerprint.items() if key.startswith("code.")}
    file, number = max(files, key=lambda each: each.hash in hashes), int(match[2])
    if not 0 < number <= len(file.lines):
        return labelled("Source", [[*heading, Span("  the file has changed", Tone.WARNING)]])
    if hashes and not file.is_installed:
        if file.hash not in hashes:
            heading.append(Span("  this file is not as the run saw it", Tone.WARNING))
    elif file.modified > trace.header.started:
        heading.append(Span("  newer than the run, so it may have changed", Tone.MUTED))
    return labelled("Source", [heading]) + _excerpt(file.lines, number, around, width)


def _excerpt(lines: list[str], number: int, around: int, width: int) -> list[Line]:
    first = max(1, number - around)
    chosen = (
        clean(line[:_LONGEST_LINE].expandtabs(4)) for line in lines[first - 1 : number + around]
    )
    excerpt = []
    for at, text in enumerate(textwrap.dedent("\n".join(chosen)).rstrip().split("\n"), first):
        pointer, tone = (CLOSED, Tone.CODE) if at == number else ("", Tone.MUTED)
        margin = f"{pointer} {at} │ ".rjust(LABEL_WIDTH)
        excerpt.append([Span(margin, tone), Span(clip(text, width - len(margin)), tone)])
    return excerpt


def _candidates(path: str, trace: RankTrace) -> Iterator[_SourceFile]:
    """The file under the working directory, under the script's, or in site-packages."""
    above = list(trace.file.parents)[:_FOLDERS_ABOVE_THE_TRACE]
    installed = (Path(each) for each in sys.path if each.endswith("-packages"))
    for folder in (Path(), *above, *installed):
        with suppress(OSError, ValueError, SyntaxError, LookupError):  # a NUL, or an odd encoding
            real = os.path.realpath(folder / path)
            status = os.stat(real)
            if real.endswith(".py") and stat.S_ISREG(status.st_mode):
                yield _read(real, status.st_mtime)


@lru_cache(16)
def _read(path: str, modified: float) -> _SourceFile:
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
        data = file.read(_LARGEST_FILE + 1) or b""
    if len(data) > _LARGEST_FILE:
        raise ValueError("too large")
    encoding, _ = tokenize.detect_encoding(io.BytesIO(data).readline)
    # As Python counts lines: str.splitlines would also break at a form feed.
    lines = [line.decode(encoding, "replace") for line in data.splitlines()]
    return _SourceFile(lines, modified, short_hash(data), f"-packages{os.sep}" in path)
