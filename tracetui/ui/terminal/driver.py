"""Adapts Textual to the terminal: a driver that sends few bytes, and an ASCII fallback."""

import os
import re
import sys
from contextlib import suppress
from typing import Any

from rich.cells import cell_len
from rich.segment import Segment
from textual.color import Color
from textual.drivers.linux_driver import LinuxDriver
from textual.filter import LineFilter

from ..widgets.glyphs import ASCII
from .repaint import FrameDiffer


class DiffingDriver(LinuxDriver):
    """Textual's driver, with its output passed through the app's `differ`."""

    def __init__(self, app: Any, **options: Any) -> None:
        super().__init__(app, **options)
        self._differ: FrameDiffer = app.differ

    def write(self, data: str) -> None:
        if sent := self._differ.translate(data):
            super().write(sent)

    def run_input_thread(self) -> None:
        """Drop input that is not UTF-8: a key in a Latin-1 locale, or a click in an old screen."""
        while True:
            with suppress(UnicodeDecodeError):
                return super().run_input_thread()


def terminal_is_utf8() -> bool:
    """Whether the environment names UTF-8. SSH clients often name a locale that the host lacks."""
    names = ["LC_ALL", "LC_CTYPE", "LANG"]
    if _python_set_lc_ctype():
        names.remove("LC_CTYPE")
    locale = next(filter(None, map(os.environ.get, names)), "C")
    return re.search("utf-?8", locale, re.IGNORECASE) is not None


def _python_set_lc_ctype() -> bool:
    """Started in the C locale, Python sets LC_CTYPE to UTF-8 and turns UTF-8 mode on unasked."""
    asked = os.environ.get("PYTHONUTF8") == "1" or sys.version_info >= (3, 15)
    return bool(sys.flags.utf8_mode) and not asked and os.environ.get("LC_CTYPE") == "C.UTF-8"


class AsciiOnly(LineFilter):
    """Translates glyphs on the way out, so that the rest of the UI can draw in Unicode."""

    def apply(self, segments: list[Segment], background: Color) -> list[Segment]:
        return [
            segment if segment.text.isascii() else segment._replace(text=_ascii(segment.text))
            for segment in segments
        ]


def _ascii(text: str) -> str:
    """ASCII text of the same width in cells, so that the layout holds."""
    return re.sub(r"[^\0-\x7f]+", lambda run: "?" * cell_len(run[0]), text.translate(ASCII))
