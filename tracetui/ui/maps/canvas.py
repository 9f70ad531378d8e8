"""A picture with steps along its width: zooming, panning, and decoding in the background."""

from bisect import bisect_right
from collections.abc import Callable
from functools import partial
from typing import ClassVar, NamedTuple

from rich.style import Style
from textual import events
from textual.binding import Binding, BindingType
from textual.strip import Strip
from textual.widget import Widget

from tracetui.report.lines import Line, Span, Tone

from ..background.tasks import BackgroundTasks, Then, UiTask
from ..background.threads import Result
from ..widgets.text import highlight, paint, refresh_changed
from .viewport import Viewport

Check = Callable[[], None]  # raises when the work is no longer wanted

_Work = Callable[[Check], Result]
_REDRAW_SECONDS = 0.4  # while steps are being decoded
_REVERSE = Style(reverse=True)


class CanvasLine(NamedTuple):
    line: Line
    cursor: range = range(0)  # the cells under the cursor


class StepCanvas(Widget, can_focus=True):
    """The base of the timeline and the maps: columns of steps, a cursor, and their keys."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("left,h", "move(-1)", "Earlier step"),
        Binding("right,l", "move(1)", "Later step"),
        Binding("H,shift+left", "pan(-1)", "Half a screen earlier; or drag"),
        Binding("L,shift+right", "pan(1)", "Half a screen later"),
        Binding("+,=", "zoom(1)", "Zoom in"),
        Binding("-", "zoom(-1)", "Zoom out"),
        Binding("0", "show_all", "Show every step"),
        Binding("g,home", "end(0)", "First step"),
        Binding("G,end", "end(-1)", "Last step"),
        Binding("enter", "choose", "Open the step in the tree; or click"),
    ]

    def __init__(self, view: Viewport, *, id: str | None = None) -> None:
        super().__init__(id=id)
        self.view = view
        self._edges = [0]  # where each column starts on screen, and where the last one ends
        self._drawn: list[CanvasLine] = []
        self._drag_x: int | None = None
        self._dragged = False
        self.tasks = BackgroundTasks(self, self.redraw, interval=_REDRAW_SECONDS)

    def draw(self) -> list[CanvasLine]:
        raise NotImplementedError

    def step_for(self, column: range) -> int:
        """The step that a column shows."""
        return column.start

    def place_columns(self, span: range, room: range, narrowest: int, widest: int) -> list[range]:
        """Share out the cells in `room`, and return each column's."""
        self.view.fit(span, len(room) // narrowest)
        count = len(self.view.columns)
        used = min(len(room), count * widest)
        self._edges = [room.start + index * used // max(1, count) for index in range(count + 1)]
        return list(map(range, self._edges, self._edges[1:]))

    def point_at(self, x: int) -> bool:
        """Put the cursor in the column at `x`, if there is one."""
        index, columns = bisect_right(self._edges, x) - 1, self.view.columns
        if found := 0 <= index < len(columns):
            self.view.go(self.step_for(columns[index]))
        return found

    def redraw(self) -> None:
        before, self._drawn = self._drawn, self.draw() if self.size.area else []
        refresh_changed(self, before, self._drawn)

    def decode(self, task: UiTask, work: _Work[Result], then: Then[Result] = None) -> None:
        """Run `work` in the background, and redraw while it goes on and when it ends."""
        self.tasks.start(task, lambda report: work(partial(report, "", 0, 1)), then)

    def render_line(self, y: int) -> Strip:
        line, cursor = self._drawn[y] if y < len(self._drawn) else CanvasLine([])
        strip = paint(self, _merge_tones(line))
        return highlight(strip, cursor.start, len(cursor), _REVERSE) if cursor else strip

    def on_resize(self) -> None:
        self.redraw()

    def on_mouse_down(self, event: events.MouseDown) -> None:
        self._drag_x, self._dragged = event.screen_x, False

    def on_mouse_move(self, event: events.MouseMove) -> None:
        if not event.button or self._drag_x is None or len(self._edges) < 2:
            self._drag_x = None
            return
        pitch = max(1, self._edges[-1] - self._edges[0]) / (len(self._edges) - 1)
        if columns := int((self._drag_x - event.screen_x) / pitch):
            self._drag_x, self._dragged = event.screen_x, True
            self.view.pan(columns)
            self.redraw()

    def clicked_cell(self, event: events.Click) -> tuple[int, int] | None:
        """The cell that was clicked, or None at the end of a drag."""
        return None if self._dragged else event.get_content_offset(self)

    def on_mouse_scroll_up(self, event: events.MouseScrollUp) -> None:
        self.turn_wheel(event, 1)

    def on_mouse_scroll_down(self, event: events.MouseScrollDown) -> None:
        self.turn_wheel(event, -1)

    def turn_wheel(self, event: events.MouseEvent, direction: int) -> None:
        event.stop()
        if offset := event.get_content_offset(self):
            self.point_at(offset.x)
        self.action_zoom(direction)

    def action_move(self, columns: int) -> None:
        self.view.go(self.view.cursor + columns * self.view.stride)
        if self.view.span:
            self.view.go(self.step_for(self.view.columns[self.view.column]))
        self.redraw()

    def action_pan(self, direction: int) -> None:
        columns = direction * max(1, len(self.view.columns) // 2)
        target = self.view.cursor + columns * self.view.stride
        self.view.pan(columns)
        self.view.go(target)
        self.action_move(0)

    def action_zoom(self, direction: int) -> None:
        self.view.zoom(direction)
        self.redraw()

    def action_show_all(self) -> None:
        self.view.show_all()
        self.redraw()

    def action_end(self, index: int) -> None:
        if self.view.span:
            self.view.go(self.view.span[index])
        self.redraw()


def _merge_tones(line: Line) -> Line:
    """A line with blanks in the tone before them: every change of tone costs bytes."""
    runs: list[tuple[list[str], Tone]] = []
    for text, tone in line:
        if runs and (tone is runs[-1][1] or text.isspace()):
            runs[-1][0].append(text)
        else:
            runs.append(([text], tone))
    return [Span("".join(texts), tone) for texts, tone in runs]
