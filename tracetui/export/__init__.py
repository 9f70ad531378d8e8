"""Render a summary as text, Markdown or JSON, and write it out."""

from .destination import write
from .errors import ExportError, FileInTheWayError
from .formats import FORMATS, format_for, render

__all__ = ["FORMATS", "ExportError", "FileInTheWayError", "format_for", "render", "write"]
