"""The ASCII fallback. The UI draws in Unicode, and one filter translates on the way out."""

import os
import re
import sys

from rich.cells import cell_len
from rich.segment import Segment
from textual.color import Color
from textual.filter import LineFilter

from ..glyphs import ASCII


def terminal_is_utf8() -> bool:
    """Read from the environment: an SSH client often names a locale that the server lacks."""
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
    def apply(self, segments: list[Segment], background: Color) -> list[Segment]:
        return [
            segment if segment.text.isascii() else segment._replace(text=_ascii(segment.text))
            for segment in segments
        ]


def _ascii(text: str) -> str:
    """The same width in cells, so that the layout holds."""
    return re.sub(r"[^\0-\x7f]+", lambda run: "?" * cell_len(run[0]), text.translate(ASCII))
