"""Paints the rows of an outline that are in view, and moves its cursor."""

import math
import re
import sys
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import ClassVar

from rich.cells import cell_len
from textual import events
from textual.binding import Binding, BindingType
from textual.strip import Strip
from textual.widget import Widget

from tracetui.comparison.equivalence.result import Grade
from tracetui.report.lines import Line, Span, Tone, plain
from tracetui.report.measured_tree import floors_share, in_floors
from tracetui.report.prefixes import NARROW, shared_prefix, without
from tracetui.report.step_tree import LayerNode
from tracetui.report.views.following import OnProgress

from ..background.tasks import BackgroundTasks, UiTask
from ..widgets.lines import CLOSED, ELLIPSIS, OPEN, STATUS_STYLES, clip, elide, shorten
from ..widgets.text import highlight, paint
from .outline import Outline
from .rows import NotDecodedError, TreeRow

Action = Callable[[], object]

_INDENT = "│ "
_SHORTEST_REMARK = 12
_ROOM_FOR_A_LABEL = 24
_WHEEL_ROWS = 2
_WITH_DISTANCES, _WITH_BARS = 48, 72  # the widths from which they are shown
_BAR = 7  # cells, each a factor of ten
_GRADE_TONES = {Grade.WITHIN: Tone.GOOD, Grade.NEAR: Tone.WARNING, Grade.BEYOND: Tone.BAD}


class StepTree(Widget, can_focus=True):
    """The tree's widget. Not a ScrollView, which scrolls a frame after the cursor has moved."""

    COMPONENT_CLASSES: ClassVar[set[str]] = {"tree--cursor", "tree--match"}
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "move(-1)", "up"),
        Binding("down,j", "move(1)", "down"),
        Binding("left,h", "change('leave')", "close the row, or go to its parent"),
        Binding("right,l", "change('enter')", "open the row, or go into it"),
        Binding("enter,space", "change('toggle')", "open or close the row"),
        Binding("pageup,ctrl+b", "page(-1)", "a page up"),
        Binding("pagedown,ctrl+f", "page(1)", "a page down"),
        Binding("g,home", f"move({-sys.maxsize})", "the first row"),
        Binding("G,end", f"move({sys.maxsize})", "the last row"),
    ]

    def __init__(
        self, outline: Outline, tasks: BackgroundTasks, on_move: Action, on_scroll: Action
    ) -> None:
        super().__init__(id="tree")
        self.outline = outline
        self.top = 0
        self.has_jumped = False  # whether the last move was a jump
        self.search_pattern: re.Pattern[str] | None = None
        self._tasks, self._after_move, self._after_scroll = tasks, on_move, on_scroll
        self._waiting: deque[Action] = deque()

    @property
    def rows_out_of_view(self) -> str:
        counts = (("↑", self.top), ("↓", len(self.outline.visible) - self.top - self.size.height))
        return " ".join(f"{arrow}{count:,}" for arrow, count in counts if count > 0)

    def perform(self, move: Action) -> None:
        """Make moves in order. One that needs a step waits, with those after it, to decode it."""
        self._waiting.append(move)
        if UiTask.DECODE not in self._tasks.running:
            self._run_waiting()

    def cancel_moves(self) -> None:
        self._waiting.clear()
        self._tasks.cancel(UiTask.DECODE)

    def decode(self, step: int, rank: int, report: OnProgress) -> None:
        report(f"Decoding step {step}", 0, 0)
        self.outline.root.trees.decode(step, rank)

    def follow_cursor(self, *, jumped: bool = False) -> None:
        """Show the outline after a change. After a jump, show what leads to the cursor too."""
        index, height = self.outline.index, self.size.height
        self.has_jumped = jumped
        margin = min(2, max(0, height - 2) // 2)
        if jumped and not self.top < index < self.top + height - 1:
            self._scroll_rows_to(index - (height - 1) * 3 // 4)
        else:
            self._scroll_rows_to(min(max(self.top, index + margin - height + 1), index - margin))

    def on_resize(self) -> None:
        self.top = 0
        self.follow_cursor(jumped=True)

    def on_click(self, event: events.Click) -> None:
        offset = event.get_content_offset(self)
        if offset is None or (index := offset.y + self.top) >= len(self.outline.visible):
            return
        depth = _depth_shown(self.outline.visible[index], self.size.width)
        toggles = offset.x // len(_INDENT) == depth or index == self.outline.index

        def select() -> None:
            self.outline.move(index)
            if toggles:
                self.outline.toggle()
            self._scroll_rows_to(self.top)  # the row stays under the pointer

        self.perform(select)

    def on_mouse_scroll_up(self) -> None:
        self._scroll_rows_to(self.top - _WHEEL_ROWS)

    def on_mouse_scroll_down(self) -> None:
        self._scroll_rows_to(self.top + _WHEEL_ROWS)

    def action_move(self, rows: int, scrolled: int = 0) -> None:
        def move() -> None:
            self.top += scrolled
            self.outline.move(self.outline.index + rows)
            self.follow_cursor()

        self.perform(move)

    def action_page(self, pages: int) -> None:
        rows = pages * max(1, self.size.height - 1)
        self.action_move(rows, rows)

    def action_change(self, method: str) -> None:
        """Call a method of the outline, and bring into view the rows that it opened."""

        def move() -> None:
            before = len(self.outline.visible)
            getattr(self.outline, method)()
            index, opened = self.outline.index, len(self.outline.visible) - before
            self.follow_cursor()
            if opened > 0:
                top = min(index, index + opened - self.size.height + 1)
                self._scroll_rows_to(max(self.top, top))

        self.perform(move)

    def render_line(self, y: int) -> Strip:
        index = y + self.top
        if index >= len(self.outline.visible):
            return paint(self, [] if index else [Span("No step was recorded.", Tone.MUTED)])
        line = _row_line(self.outline.visible[index], self.size.width)
        if index == self.outline.index:
            style = self.get_component_rich_style("tree--cursor", partial=True)
            return paint(self, [Span(plain(line))]).apply_style(style)
        strip, text = paint(self, line), plain(line)
        start = len(plain(line[:3]))  # of the label
        if self.search_pattern and (match := self.search_pattern.search(text, start)):
            style = self.get_component_rich_style("tree--match", partial=True)
            return highlight(strip, cell_len(text[: match.start()]), cell_len(match[0]), style)
        return strip

    def _run_waiting(self, decoded: object = None) -> None:
        while self._waiting:
            move = self._waiting.popleft()
            try:
                move()
            except NotDecodedError as missing:
                self._waiting.appendleft(move)
                work = partial(self.decode, missing.step, missing.rank)
                self._tasks.start(UiTask.DECODE, work, self._run_waiting)
                return
            self._after_move()

    def _scroll_rows_to(self, top: int) -> None:
        self.top = max(0, min(top, len(self.outline.visible) - self.size.height))
        self.refresh()
        self._after_scroll()


def _depth_shown(row: TreeRow, width: int) -> int:
    return min(row.depth, max(0, width - _ROOM_FOR_A_LABEL) // len(_INDENT))


def _row_line(row: TreeRow, width: int) -> Line:
    measured = row.node.measured if row.node else None
    if measured is None or width < _WITH_DISTANCES:
        return _label_line(row, width)
    tone = Tone.MUTED if measured.is_dismissed else _GRADE_TONES.get(measured.grade, Tone.PLAIN)
    sizes = [Span(f"{measured.distance:9.1e}".replace("0.0e+00", "      0"))]
    if measured.floor is not None and measured.ratio is not None:
        sizes += [Span(f"{measured.floor:9.1e}", Tone.MUTED)]
        bar = "█" * math.ceil(floors_share(measured.ratio) * _BAR) if width >= _WITH_BARS else None
        sizes += [Span(f"{in_floors(measured.ratio):>8}", tone)]
        sizes += [] if bar is None else [Span(f" {bar:{_BAR}}", tone)]
    room = width - len(plain(sizes))
    line = _label_line(row, room)
    return [*line, Span(" " * (room - cell_len(plain(line)))), *sizes]


def _outer_prefix(row: TreeRow) -> str:
    """The start of the row's names that a row above it already shows."""
    nodes = (each.node for each in reversed(row.lineage()[:-1]))
    outer = next((node.module for node in nodes if isinstance(node, LayerNode)), "")
    own = row.node.children[0] if row.node and row.is_group else row.node
    return shared_prefix([f"{outer}.name", own.module]) if isinstance(own, LayerNode) else ""


def _label_line(row: TreeRow, width: int) -> Line:
    arrow = (OPEN if row.is_open else CLOSED) if row.can_open else " "
    indent = Span(f"{_INDENT * _depth_shown(row, width)}{arrow} ", Tone.MUTED)
    lead = [indent, STATUS_STYLES[row.status].mark, Span(" ")]
    tone = Tone.STRONG if row.holds_origin else Tone.PLAIN
    room = width - len(plain(lead))
    fit = elide if row.is_kernel else shorten
    prefix = _outer_prefix(row) if width <= NARROW else ""
    label = Span(
        fit(without(prefix, row.label, ELLIPSIS), room), Tone.BAD if row.is_origin else tone
    )
    pointer = f"← {STATUS_STYLES[row.status].word}"
    remark, tone = (pointer, Tone.BAD) if row.is_origin else (row.remark, Tone.MUTED)
    remark = without(prefix, remark, ELLIPSIS)
    room -= cell_len(label.text) + 2
    if remark and room >= min(cell_len(remark), _SHORTEST_REMARK):
        return [*lead, label, Span("  "), Span(clip(remark, room), tone)]
    return [*lead, label]
