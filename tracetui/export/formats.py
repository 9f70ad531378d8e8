"""The formats, and the suffixes that choose them."""

from pathlib import PurePath

from tracetui.diff.result import Summary

from . import json, markdown, text
from .errors import ExportError, quoted

_RENDERERS = {"text": text.render, "md": markdown.render, "json": json.render}
_SUFFIXES = {
    "": "text",
    ".txt": "text",
    ".text": "text",
    ".log": "text",
    ".md": "md",
    ".markdown": "md",
    ".json": "json",
}

FORMATS = tuple(_RENDERERS)


def render(summary: Summary, format: str) -> str:
    if format not in _RENDERERS:
        raise ExportError(f"{format!r} is not a format: choose from {', '.join(FORMATS)}")
    return _RENDERERS[format](summary)


def format_for(path: str) -> str:
    """The format that a file's suffix asks for. `-` and a name with no suffix are text."""
    suffix = PurePath(path).suffix.lower()
    if suffix not in _SUFFIXES:
        raise ExportError(
            f"cannot tell the format of {quoted(path)}: end its name in .txt, .md or .json, "
            f"or pass --format {'|'.join(FORMATS)}"
        )
    return _SUFFIXES[suffix]
