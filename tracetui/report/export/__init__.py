"""Render a summary as text, Markdown, JSON or HTML, and write it without losing what is there.

`layout` builds a document (`model`) from `sections`, `tree` and `figures`. The back ends `text`,
`markdown` and `html` render any document, and know nothing of summaries.
"""

import os
import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePath

from ..comparison import Comparison
from ..summary import ComparisonSummary, Node
from . import html, json, layout, markdown, text
from .json import json_summary as json_summary
from .model import Block

FORMATS = ("text", "md", "json", "html")
_BACK_ENDS = {
    "text": (text.render, layout.Detail.SCREEN),
    "md": (markdown.render, layout.Detail.BUG_REPORT),
    "html": (html.render, layout.Detail.PAGE),
}
_SUFFIXES = {
    **dict.fromkeys(("", ".txt", ".text", ".log"), "text"),
    **dict.fromkeys((".md", ".markdown"), "md"),
    **dict.fromkeys((".html", ".htm"), "html"),
    ".json": "json",
}
_STANDARD_STREAMS = {"-": 1, "/dev/stdout": 1, "/dev/stderr": 2}


class ExportError(Exception):
    """Why an export was not written. The message is one line, ready to show."""


class FileInTheWayError(ExportError):
    """The file exists, and `force` would replace it."""


@dataclass(frozen=True)
class Addition:
    """What a command puts before a summary: blocks of a document, or fields of the JSON."""

    blocks: Sequence[Block]
    fields: Mapping[str, object]


def render(
    summary: ComparisonSummary,
    format: str,
    *,
    comparison: Comparison | None = None,
    node: Node | None = None,
    addition: Addition | None = None,
) -> str:
    """`comparison` adds what needs the traces: plots and the tree. `node` exports that alone."""
    if format not in FORMATS:
        raise ExportError(f"{format!r} is not a format: choose from {', '.join(FORMATS)}")
    if format == "json":
        return json.render(summary, comparison, node, addition.fields if addition else None)
    back_end, detail = _BACK_ENDS[format]
    document = layout.build(summary, detail, comparison, node)
    if addition:
        document = replace(document, blocks=[*addition.blocks, *document.blocks])
    return back_end(document)


def format_for(path: str, *, has_format_flag: bool = True) -> str:
    """The format that a file's suffix asks for. `-` and a name with no suffix are text."""
    suffix = PurePath(path).suffix.lower()
    if suffix not in _SUFFIXES:
        flag = f", or pass --format {'|'.join(FORMATS)}" if has_format_flag else ""
        advice = f"end its name in .txt, .md, .json or .html{flag}"
        raise ExportError(f"cannot tell the format of {_quoted(path)}: {advice}")
    return _SUFFIXES[suffix]


def write(
    summary: ComparisonSummary,
    path: Path,
    format: str,
    *,
    force: bool,
    comparison: Comparison | None = None,
    node: Node | None = None,
    addition: Addition | None = None,
) -> None:
    data = render(summary, format, comparison=comparison, node=node, addition=addition).encode()
    try:
        if (descriptor := _descriptor(path)) is not None:
            with open(descriptor, "wb", closefd=False) as stream:
                stream.write(data)
        elif not path.exists():
            _create(Path(os.path.realpath(path)), data)
        elif not path.is_file():
            path.write_bytes(data)
        elif any(os.path.exists(run.path) and path.samefile(run.path) for run in summary.runs):
            raise ExportError(f"{_quoted(path)} is a trace being read: export to another file")
        elif force:
            _replace(path.resolve(), data)
        else:
            raise FileInTheWayError(f"{_quoted(path)} exists: pass --force to overwrite it")
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ExportError(f"cannot write {_quoted(path)}: {reason}") from error


def _quoted(path: object) -> str:
    """A path for a message, which a line break in the name must not split."""
    name = str(path)
    return name if name.isprintable() else repr(name)


def _descriptor(path: Path) -> int | None:
    """Opened by name, a stream that the shell sent to a file would look like a file in the way."""
    if match := re.fullmatch(r"/(?:dev|proc/self)/fd/([0-9]{1,9})", str(path)):
        return int(match[1])
    return _STANDARD_STREAMS.get(str(path))


def _create(path: Path, data: bytes) -> None:
    file = path.open("xb")
    try:
        with file:
            file.write(data)
    except BaseException:
        path.unlink(missing_ok=True)
        raise


def _replace(path: Path, data: bytes) -> None:
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=".tracetui-")
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        shutil.copymode(path, temporary)
        os.replace(temporary, path)
    except BaseException:
        Path(temporary).unlink(missing_ok=True)
        raise
