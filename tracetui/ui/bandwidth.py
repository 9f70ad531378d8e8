"""Send fewer bytes: over SSH, most of a screen would be codes that set the default colours."""

from functools import lru_cache

from rich.segment import Segment
from rich.style import Style
from textual.color import Color
from textual.filter import LineFilter


class Terse(LineFilter):
    def apply(self, segments: list[Segment], background: Color) -> list[Segment]:
        return list(Segment.simplify(Segment(each.text, _bare(each.style)) for each in segments))


@lru_cache(256)
def _bare(style: Style | None) -> Style:
    """Every styled run ends with a reset, so the default colours need no code."""
    if style is None:
        return Style.null()
    color, background = (
        None if each is None or each.is_default else each for each in (style.color, style.bgcolor)
    )
    return Style(
        color=color,
        bgcolor=background,
        bold=style.bold or None,
        dim=style.dim or None,
        underline=style.underline or None,
        reverse=style.reverse or None,
    )
