"""Widgets that show styled lines. No text here is ever parsed as markup."""

import sys
from collections.abc import Callable, Sequence
from itertools import accumulate, zip_longest
from typing import ClassVar

from rich.segment import Segment
from rich.style import Style
from textual.binding import Binding, BindingType
from textual.geometry import Region, Size
from textual.reactive import var
from textual.strip import Strip
from textual.widget import Widget

from tracetui.report.lines import Line, Tone

from .lines import ELLIPSIS, break_lines, bytes_to_send

LinesForWidth = Callable[[int], Sequence[Line]]
# Not in the style sheet, which would resolve all of them anew for every widget.
_TONE_STYLES = {
    Tone.PLAIN: Style(),
    Tone.LABEL: Style(color="blue", bold=True),
    Tone.MUTED: Style(dim=True),
    Tone.STRONG: Style(bold=True),
    Tone.CODE: Style(color="cyan"),
    Tone.GOOD: Style(color="green"),
    Tone.WARNING: Style(color="yellow"),
    Tone.BAD: Style(color="red", bold=True),
}


def paint(widget: Widget, line: Line) -> Strip:
    """A line in its tones, padded or cut to the widget's width."""
    strip = Strip(Segment(text, _TONE_STYLES[tone]) for text, tone in line)
    width = widget.size.width
    if strip.cell_length > width:
        strip = Strip([*strip.crop(0, width - 1), Segment(ELLIPSIS)])
    return strip.adjust_cell_length(width).simplify()


def highlight(strip: Strip, start: int, cells: int, style: Style) -> Strip:
    """A strip with a further style on some of its cells."""
    highlighted = Strip(Segment.apply_style(strip.crop(start, start + cells), post_style=style))
    return Strip.join([strip.crop(0, start), highlighted, strip.crop(start + cells)])


def refresh_changed(widget: Widget, before: Sequence[object], after: Sequence[object]) -> None:
    """Repaint only those of a widget's lines that differ."""
    for y, (old, new) in enumerate(zip_longest(before, after, fillvalue=[])):
        if old != new:
            widget.refresh(Region(0, y, widget.size.width, 1))


class Caption(Widget):
    """A few lines, as tall as they need to be."""

    def __init__(self, layout: LinesForWidth = lambda width: [[]], *, id: str) -> None:
        super().__init__(id=id)
        self._layout_for = layout
        self._lines: Sequence[Line] = []

    def show(self, layout: LinesForWidth) -> None:
        self._layout_for = layout
        self.redraw()

    def redraw(self) -> None:
        before, self._lines = self._lines, self._lay_out(self.size.width)
        if before != self._lines:
            self.refresh(layout=len(before) != len(self._lines))

    def on_resize(self) -> None:
        self._lines = self._lay_out(self.size.width)
        self.refresh()

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        return len(self._lay_out(width))

    def render_line(self, y: int) -> Strip:
        return paint(self, self._lines[y] if y < len(self._lines) else [])

    def _lay_out(self, width: int) -> list[Line]:
        return break_lines(self._layout_for(width), width) if width else [[]]


class Scroller(Widget, can_focus=True):
    """Any number of lines, of which only those that change on screen are sent.

    Not a ScrollView: that repaints whole when its length changes, as the pane's does on most keys.
    """

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "move(-1)"),
        Binding("down,j", "move(1)"),
        Binding("pageup,ctrl+b", "page(-1)"),
        Binding("pagedown,ctrl+f,space", "page(1)"),
        Binding("g,home", f"move({-sys.maxsize})"),
        Binding("G,end", f"move({sys.maxsize})"),
    ]

    lines_below = var(0)

    def __init__(self, layout: LinesForWidth, *, id: str) -> None:
        super().__init__(id=id)
        self._layout_for = layout
        self._lines: list[Line] = []
        self._in_view: list[Line] = []
        self._top = 0
        self._budget: int | None = None

    def show_from_top(self, budget: int | None) -> None:
        """Lines past `budget` bytes are held back, as if out of view, until the user scrolls."""
        self._top, self._budget = 0, budget
        self.on_resize()

    def on_resize(self) -> None:
        if width := self.size.width:
            self._lines = break_lines(self._layout_for(width), width)
            self.action_move(0)

    def on_focus(self) -> None:
        self.action_move(0)

    def on_mouse_scroll_up(self) -> None:
        self.action_move(-2)

    def on_mouse_scroll_down(self) -> None:
        self.action_move(2)

    def action_move(self, lines: int) -> None:
        height = self.size.height
        self._top = max(0, min(self._top + lines, len(self._lines) - height))
        before, self._in_view = self._in_view, self._lines[self._top : self._top + height]
        if lines or self.screen.focused is self:
            self._budget = None
        if self._budget is not None:
            sums = accumulate(map(bytes_to_send, self._in_view))
            del self._in_view[sum(total <= self._budget for total in sums) :]
        self.lines_below = len(self._lines) - self._top - len(self._in_view)
        refresh_changed(self, before, self._in_view)

    def action_page(self, pages: int) -> None:
        self.action_move(pages * max(1, self.size.height - 1))

    def render_line(self, y: int) -> Strip:
        return paint(self, self._in_view[y] if y < len(self._in_view) else [])
