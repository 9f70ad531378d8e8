"""A full-screen map with steps along its width, from which a cell is chosen."""

from collections.abc import Sequence
from functools import partial
from typing import ClassVar

from rich.cells import cell_len, set_cell_size
from textual import events
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import Screen

from tracetui.report.lines import Line, Span, Tone

from ..widgets.lines import hints, rule
from ..widgets.page import TextPage, help_lines
from .canvas import CanvasLine, StepCanvas
from .strips import axis, scale_words

StepAndRank = tuple[int, int]

_ABOVE = 2  # the title and the step numbers
_BELOW = 5  # a rule, two lines about the cell, the legend and the keys
_WHEEL_ROWS = 3
_MOST_CELLS = 112  # of a row, to bound what one key sends


class StepGrid(StepCanvas):
    """A map with labelled rows. A subclass supplies the labels, the cells and their text."""

    DEFAULT_CSS = "StepGrid { height: 1fr; }"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "row(-1)", "Row above"),
        Binding("down,j", "row(1)", "Row below"),
        Binding("pageup,ctrl+b", "page(-1)", "A page of rows up"),
        Binding("pagedown,ctrl+f", "page(1)", "A page of rows down"),
    ]
    NARROWEST: ClassVar[int] = 1  # of a column, in cells
    WIDEST: ClassVar[int] = 4

    title = ""
    empty_text = "Reading the traces"  # shown while there are no rows
    span = range(0)
    labels: Sequence[str] = ()
    row = 0
    _top = 0

    @property
    def rows_in_view(self) -> int:
        return max(1, self.size.height - _ABOVE - _BELOW)

    def label(self, row: int, width: int) -> Span:
        raise NotImplementedError

    def cells(self, rows: range, cells: list[range]) -> list[Line]:
        raise NotImplementedError

    def cell_lines(self, width: int) -> list[Line]:
        """Two lines about the cell under the cursor, and the legend."""
        raise NotImplementedError

    def scale(self) -> str:
        return scale_words(self.view)

    def remarks(self, width: int) -> list[Line]:
        """Lines for under the rows, shown if those leave room."""
        return []

    def keys(self) -> list[tuple[str, str]]:
        return []

    def choice(self) -> StepAndRank | None:
        raise NotImplementedError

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
        return [
            *map(CanvasLine, title),
            *body,
            CanvasLine([divider]),
            *(CanvasLine([Span(" "), *line]) for line in below),
        ]

    def _body(self, width: int, room: int) -> list[CanvasLine]:
        if not self._top <= self.row < self._top + room:
            self._top = self.row - room // 2  # a jump costs less than a scroll on every key
        self._top = max(0, min(self._top, len(self.labels) - room))
        rows = range(self._top, min(self._top + room, len(self.labels)))
        left = min(max(len("step"), *map(cell_len, self.labels)), width * 2 // 5)
        steps = range(left + 3, max(left + 3 + self.NARROWEST, width - 1))
        cells = self.place_columns(self.span, steps[:_MOST_CELLS], self.NARROWEST, self.WIDEST)
        under = cells[self.view.column]
        highlighted = under[: max(1, min(3, len(under) - 1))]
        lines = [CanvasLine(axis(self.view, cells, width, " step"))]
        for row, line in zip(rows, self.cells(rows, cells), strict=True):
            text, tone = self.label(row, left)
            is_current = row == self.row
            label = Span(f" {set_cell_size(text, left)}  ", Tone.LABEL if is_current else tone)
            lines.append(CanvasLine([label, *line], highlighted if is_current else range(0)))
        return lines

    def on_click(self, event: events.Click) -> None:
        """The first click on a cell says what it is, and the second opens it."""
        cell = self.clicked_cell(event)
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
        if self.labels and self.span and (choice := self.choice()):
            self.screen.dismiss(choice)


class MapScreen(Screen[StepAndRank | None]):
    """A map on the whole screen. It is dismissed with the step and rank chosen, if any."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape,q", "dismiss", "Back"),
        Binding("?", "help"),
    ]

    def __init__(self, grid: StepGrid) -> None:
        super().__init__()
        self.grid = grid

    def compose(self) -> ComposeResult:
        yield self.grid

    def action_help(self) -> None:
        owners = StepCanvas, StepGrid, type(self.grid), MapScreen
        groups = {self.grid.title: [each for owner in owners for each in owner.BINDINGS]}
        self.app.push_screen(TextPage("Help", partial(help_lines, groups)))
