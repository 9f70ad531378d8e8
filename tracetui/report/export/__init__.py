"""Render a summary as text, Markdown, JSON or HTML, and write it out."""

from .destination import write
from .errors import ExportError, FileInTheWayError
from .formats import FORMATS, format_for, render
from .json import document

__all__ = [
    "FORMATS",
    "ExportError",
    "FileInTheWayError",
    "document",
    "format_for",
    "render",
    "write",
]
