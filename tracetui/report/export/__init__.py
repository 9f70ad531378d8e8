"""Render a summary as text, Markdown, JSON or HTML, and write it out.

`layout` builds a document (`model`) from `sections`, `tree` and `figures`. The back ends `text`,
`markdown` and `html` render any document, and know nothing of summaries.
"""

from .files import FORMATS, ExportError, FileInTheWayError, format_for, render, write
from .json import json_summary

__all__ = [
    "FORMATS",
    "ExportError",
    "FileInTheWayError",
    "format_for",
    "json_summary",
    "render",
    "write",
]
