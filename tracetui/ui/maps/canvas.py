"""The bases of the timeline and the maps: pictures with steps along their width, and their keys."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from typing import ClassVar, NamedTuple

from rich.cells import cell_len, set_cell_size
from rich.style import Style
from textual import events
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import Screen
from textual.strip import Strip
from textual.widget import Widget

from tracetui.report.comparison import Comparison
from tracetui.report.lines import Line, Span, Tone
from tracetui.report.views.layer_spread import LayerSpread
from tracetui.report.views.losses import Losses
from tracetui.report.views.timeline import Column, StepStatuses

from ..background.tasks import BackgroundTasks, Then, UiTask
from ..background.threads import Result
from ..pages import TextPage, help_lines
from ..widgets.lines import clip, hints, rule, shorten
from ..widgets.text import highlight, paint, refresh_changed
from .columns import Viewport, axis

StepAndRank = tuple[int, int]
Check = Callable[[], None]  # raises when the work is no longer wanted
_Work = Callable[[Check], Result]

_REDRAW_SECONDS = 0.4  # while steps are being decoded
_REVERSE = Style(reverse=True)
_ABOVE = 2  # the title and the step numbers
_BELOW = 5  # a rule, two lines about the cell, the legend and the keys
_WHEEL_ROWS = 3
_MOST_CELLS = 112  # of a row, to bound what one key sends


class CanvasLine(NamedTuple):
    line: Line
    cursor: range = range(0)  # the cells under the cursor


class StepCanvas(Widget, can_focus=True):
    """The base of the timeline and the maps: columns of steps, a cursor, and their keys."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("left,h", "move(-1)", "earlier step"),
        Binding("right,l", "move(1)", "later step"),
        Binding("H,shift+left", "pan(-1)", "half a screen earlier; or drag"),
        Binding("L,shift+right", "pan(1)", "half a screen later"),
        Binding("+,=", "zoom(1)", "zoom in"),
        Binding("-", "zoom(-1)", "zoom out"),
        Binding("0", "zoom(0)", "show every step"),
        Binding("g,home", "end(0)", "first step"),
        Binding("G,end", "end(-1)", "last step"),
        Binding("enter", "choose", "open the step in the tree; or click"),
    ]
    STRIDE: ClassVar[int | None] = None  # at first; None shows every step

    def __init__(self, comparison: Comparison, rank: int = 0, *, id: str | None = None) -> None:
        super().__init__(id=id)
        self.comparison, self.rank, self.view = comparison, rank, Viewport(self.STRIDE)
        if first := comparison.summary.first:
            self.view.go(first.step)
        self.steps = StepStatuses(())  # empty until they are loaded
        self._asked: object = None
        self._edges = [0]  # where each column starts on screen, and where the last one ends
        self._drawn: list[CanvasLine] = []
        self._drag_x: int | None = None
        self.dragged = False  # the end of a drag is no click
        self.tasks = BackgroundTasks(self, self.redraw, interval=_REDRAW_SECONDS)

    def draw(self) -> list[CanvasLine]:
        raise NotImplementedError

    def column_of(self, steps: range) -> Column:
        return self.steps.column(steps)

    @property
    def cursor_column(self) -> Column:
        return self.column_of(self.view.columns[self.view.column])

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
            self.view.go(self.column_of(columns[index]).step)
        return found

    def redraw(self) -> None:
        before, self._drawn = self._drawn, self.draw() if self.size.area else []
        refresh_changed(self, before, self._drawn)

    def decode(self, task: UiTask, work: _Work[Result], then: Then[Result] = None) -> None:
        """Run `work` in the background, and redraw while it goes on and when it ends."""
        self.tasks.start(task, lambda report: work(partial(report, "", 0, 1)), then)

    def read_steps(self, source: Losses | LayerSpread, steps: list[int]) -> bool:
        """Start reading those of the steps that `source` lacks. True if that was not under way."""

        def read(check: Check) -> None:
            for step in steps:
                check()
                source.at(step)

        if is_new := self._asked != (source, steps) and not all(map(source.known, steps)):
            self._asked = source, steps
            self.decode(UiTask.COLUMNS, read)
        return is_new

    def render_line(self, y: int) -> Strip:
        line, cursor = self._drawn[y] if y < len(self._drawn) else CanvasLine([])
        strip = paint(self, _merge_tones(line))
        return highlight(strip, cursor.start, len(cursor), _REVERSE) if cursor else strip

    def on_resize(self) -> None:
        self.redraw()

    def on_mouse_down(self, event: events.MouseDown) -> None:
        self._drag_x, self.dragged = event.screen_x, False

    def on_mouse_move(self, event: events.MouseMove) -> None:
        if not event.button or self._drag_x is None or len(self._edges) < 2:
            self._drag_x = None
            return
        pitch = max(1, self._edges[-1] - self._edges[0]) / (len(self._edges) - 1)
        if columns := int((self._drag_x - event.screen_x) / pitch):
            self._drag_x, self.dragged = event.screen_x, True
            self.view.pan(columns)
            self.redraw()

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
            self.view.go(self.cursor_column.step)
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


class StepGrid(StepCanvas):
    """A map with labelled rows. A subclass supplies the labels, the cells and their text."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "row(-1)", "row above"),
        Binding("down,j", "row(1)", "row below"),
        Binding("pageup,ctrl+b", "page(-1)", "a page of rows up"),
        Binding("pagedown,ctrl+f", "page(1)", "a page of rows down"),
    ]
    NARROWEST: ClassVar[int] = 1  # of a column, in cells
    WIDEST: ClassVar[int] = 4
    KEEPS_LABEL_ENDS: ClassVar[bool] = False  # of a label that is too long

    title = ""
    empty_text = "Reading the traces"  # shown while there are no rows
    span = range(0)
    labels: Sequence[Span] = ()
    row = 0
    _top = 0

    @property
    def rows_in_view(self) -> int:
        return max(1, self.size.height - _ABOVE - _BELOW)

    def cells(self, rows: range, cells: list[range]) -> list[Line]:
        raise NotImplementedError

    def cell_lines(self, width: int) -> list[Line]:
        """Two lines about the cell under the cursor, and the legend."""
        raise NotImplementedError

    def scale(self) -> str:
        return self.view.scale

    def remarks(self, width: int) -> list[Line]:
        """Lines for under the rows, shown if those leave room."""
        return []

    def keys(self) -> list[tuple[str, str]]:
        raise NotImplementedError

    def choice(self) -> tuple[Column, int]:
        """The cell under the cursor, and its rank."""
        return self.cursor_column, self.rank

    def draw(self) -> list[CanvasLine]:
        width, room = self.size.width, self.rows_in_view
        keys = [("Enter", "open"), ("↑↓←→", "move"), ("+ -", "zoom"), *self.keys()]
        footer = hints([*keys, ("?", "help"), ("Esc", "back")], width - 2)
        body = self._body(width, room) if self.labels and self.span else []
        cell_lines = self.cell_lines(width - 2) if body else [[], [], []]
        scrolls = bool(body and self.labels[room:])
        body = body or [CanvasLine([Span(f" {self.empty_text}", Tone.MUTED)])]
        shown = f" rows {self._top + 1}-{self._top + room} of {len(self.labels):,} ─"
        divider = Span((shown if scrolls else "").rjust(width, "─"), Tone.MUTED)
        spare = room + 1 - len(body)
        remarks = [[], *self.remarks(width - 2)]
        remarks = remarks if len(remarks) <= spare else []
        below = [*cell_lines, *remarks, *[[]] * (spare - len(remarks)), *footer]
        title = rule([Span(self.title, Tone.STRONG)], self.scale(), width, focused=True)
        below = [[divider], *([Span(" "), *line] for line in below)]
        return [*map(CanvasLine, title), *body, *map(CanvasLine, below)]

    def _body(self, width: int, room: int) -> list[CanvasLine]:
        if not self._top <= self.row < self._top + room:
            self._top = self.row - room // 2  # a jump costs less than a scroll on every key
        self._top = max(0, min(self._top, len(self.labels) - room))
        rows = range(self._top, min(self._top + room, len(self.labels)))
        left = min(max(len("step"), *(cell_len(s.text) for s in self.labels)), width * 2 // 5)
        steps = range(left + 3, max(left + 3 + self.NARROWEST, width - 1))
        cells = self.place_columns(self.span, steps[:_MOST_CELLS], self.NARROWEST, self.WIDEST)
        under = cells[self.view.column]
        highlighted = under[: max(1, min(3, len(under) - 1))]
        lines = [CanvasLine(axis(self.view, cells, width, " step"))]
        for row, line in zip(rows, self.cells(rows, cells), strict=True):
            text, tone = self.labels[row]
            text = (shorten if self.KEEPS_LABEL_ENDS else clip)(text, left)
            is_current = row == self.row
            label = Span(f" {set_cell_size(text, left)}  ", Tone.LABEL if is_current else tone)
            lines.append(CanvasLine([label, *line], highlighted if is_current else range(0)))
        return lines

    def on_click(self, event: events.Click) -> None:
        """The first click on a cell says what it is, and the second opens it."""
        cell = None if self.dragged else event.get_content_offset(self)
        rows = range(min(self.rows_in_view, len(self.labels)))
        if cell and self.span and cell[1] - _ABOVE in rows:
            before = self.row, self.view.column
            self.row = self._top + cell[1] - _ABOVE
            if self.point_at(cell[0]) and before == (self.row, self.view.column):
                self.action_choose()
            else:
                self.redraw()

    def turn_wheel(self, event: events.MouseEvent, direction: int) -> None:
        if event.ctrl or len(self.labels) <= self.rows_in_view:
            super().turn_wheel(event, direction)
        else:
            event.stop()
            self.action_row(-direction * _WHEEL_ROWS)

    def action_row(self, rows: int) -> None:
        self.row = max(0, min(self.row + rows, len(self.labels) - 1))
        self.redraw()

    def action_page(self, pages: int) -> None:
        self._top += pages * self.rows_in_view
        self.action_row(pages * self.rows_in_view)

    def action_choose(self) -> None:
        if self.labels and self.span:
            cell, rank = self.choice()
            if cell.status:
                self.screen.dismiss((cell.step, rank))


class MapScreen(Screen[StepAndRank | None]):
    """A map on the whole screen. It is dismissed with the step and rank chosen, if any."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape,q", "dismiss", "back"),
        Binding("?", "help"),
    ]

    def __init__(self, grid: StepGrid) -> None:
        super().__init__()
        self.grid = grid

    def compose(self) -> ComposeResult:
        yield self.grid

    def action_help(self) -> None:
        kinds = [each for each in type(self.grid).__mro__ if issubclass(each, StepCanvas)]
        bindings = (vars(owner).get("BINDINGS", ()) for owner in (*reversed(kinds), MapScreen))
        groups = {self.grid.title: [each for own in bindings for each in own]}
        lines = partial(help_lines, groups, is_measured=self.grid.comparison.measured is not None)
        self.app.push_screen(TextPage("Help", lines))
