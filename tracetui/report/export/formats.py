"""The formats, and the suffixes that choose them."""

from pathlib import PurePath

from ..comparison import Comparison
from ..summary import Node, Summary
from . import html, json, markdown, text
from .errors import ExportError, quoted
from .report import Report, Traces

_RENDERERS = {"text": text.render, "md": markdown.render, "json": json.render, "html": html.render}
_SUFFIXES = {
    "": "text",
    ".txt": "text",
    ".text": "text",
    ".log": "text",
    ".md": "md",
    ".markdown": "md",
    ".json": "json",
    ".html": "html",
    ".htm": "html",
}

FORMATS = tuple(_RENDERERS)


def render(
    summary: Summary, format: str, *, comparison: Comparison | None = None, node: Node | None = None
) -> str:
    """`comparison` adds what needs the traces: plots and the tree. `node` exports that alone."""
    if format not in _RENDERERS:
        raise ExportError(f"{format!r} is not a format: choose from {', '.join(FORMATS)}")
    return _RENDERERS[format](Report(summary, Traces(comparison) if comparison else None, node))


def format_for(path: str) -> str:
    """The format that a file's suffix asks for. `-` and a name with no suffix are text."""
    suffix = PurePath(path).suffix.lower()
    if suffix not in _SUFFIXES:
        raise ExportError(
            f"cannot tell the format of {quoted(path)}: end its name in .txt, .md, .json or .html, "
            f"or pass --format {'|'.join(FORMATS)}"
        )
    return _SUFFIXES[suffix]
