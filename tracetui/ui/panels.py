"""The tree and the pane, each under its rule, and how they share the room."""

from collections.abc import Callable

from textual.app import ComposeResult
from textual.containers import Container, Vertical

from tracetui.report.lines import Line

from . import chrome
from .pane.details import details, record_at
from .pane.origin import OriginPane
from .tasks import Task, Tasks
from .tree.entries import Entry
from .tree.outline import Outline
from .tree.widget import Move, StepTree
from .widgets import Caption, Scroller

_FEWEST_TREE_ROWS = 4
_RULE = 1
_BYTES_A_MOVE = 1400  # the pane's share of 2 KB
_BYTES_A_JUMP = 2800  # and of 6 KB
_SMALL_PANE = 14 * 80  # cells, which cost less than that however full
_PADDING = 2


class Panels(Container):
    def __init__(self, outline: Outline, tasks: Tasks, perform: Callable[[Move], None]) -> None:
        super().__init__(id="panels")
        self._outline, self._tasks = outline, tasks
        self.steps = StepTree(outline, perform, self._retitle)
        self.pane = Scroller(self._pane_lines, id="pane")
        self._tree_rule = Caption(id="tree-rule")
        self._pane_rule = Caption(id="pane-rule")
        self._pane_panel = Vertical(self._pane_rule, self.pane, id="pane-panel")
        self._budget: int | None = None
        self._shown: tuple[Entry | None, bool] | None = None  # the row, and whether it was open

    def compose(self) -> ComposeResult:
        yield Vertical(self._tree_rule, self.steps, id="tree-panel")
        yield self._pane_panel

    def on_mount(self) -> None:
        self.watch(self.pane, "lines_below", self._retitle)
        self.watch(self.screen, "focused", self._follow_focus)

    def on_resize(self) -> None:
        """Under the tree, the pane gets the rows that the origin's cause and fix need."""
        comparison, (width, height) = self._outline.trees.comparison, self.size
        rows = height // 2
        if first := comparison.summary.first:
            needed = _RULE + OriginPane(first, comparison, max(20, width - _PADDING)).least_height
            rows = max(rows, min(max(needed, height * 3 // 5), height - _FEWEST_TREE_ROWS - _RULE))
        is_shared = self.screen.has_class("-narrow") and not self.has_class("zoomed")
        self._pane_panel.styles.height = rows if is_shared else None

    def toggle_zoom(self) -> None:
        self.toggle_class("zoomed")
        self.on_resize()

    def renew(self) -> None:
        """After a new comparison. The pane keeps its place in the text."""
        self._shown = self._cursor_state()
        self.on_resize()
        self.steps.follow_cursor()
        self.pane.on_resize()

    def show_cursor(self) -> None:
        budget = _BYTES_A_JUMP if self.steps.has_jumped else _BYTES_A_MOVE
        if self._shown == self._cursor_state() and budget <= (self._budget or budget):
            return
        self._budget = budget if self.pane.size.area > _SMALL_PANE else None
        self._shown = self._cursor_state()
        node = record_at(self._outline.cursor)
        if node and node.has_tensors_to_read:
            self._tasks.start(Task.MEASURE, lambda _: node.rows, lambda _: self.pane.on_resize())
        self.pane.show(self._pane_lines, self._budget)
        self._retitle()

    def _cursor_state(self) -> tuple[Entry | None, bool]:
        cursor = self._outline.cursor
        return cursor, bool(cursor and cursor.is_open)

    def _pane_lines(self, width: int) -> list[Line]:
        """Until the origin's step is decoded, the summary alone can tell of it."""
        comparison, height = self._outline.trees.comparison, self.pane.size.height
        if self._shown is None and (first := comparison.summary.first):
            return OriginPane(first, comparison, width).lines(height)
        return details(self._outline.cursor, comparison, width, height, self._budget)

    def _follow_focus(self) -> None:
        self.set_class(self.screen.focused is self.pane, "pane-has-the-keys", update=False)
        if self.has_class("zoomed"):
            self.update_node_styles()
        self._retitle()

    def _retitle(self) -> None:
        self._tree_rule.show(self._tree_title)
        self._pane_rule.show(self._pane_title)

    def _tree_title(self, width: int) -> list[Line]:
        comparison = self._outline.trees.comparison
        shown = "only differences" if self._outline.only_differences else ""
        shown = shown or f"{comparison.summary.compared.level.label} level"
        hint = f"{self.steps.rows_out_of_view}  {shown}".strip()
        title = chrome.runs_title(comparison.summary, chrome.title_room(hint, width))
        return chrome.rule(title, hint, width, focused=self.screen.focused is self.steps)

    def _pane_title(self, width: int) -> list[Line]:
        focused, hint = self.screen.focused is self.pane, ""
        if below := self.pane.lines_below:
            hint = f"↓{below}" if focused else f"Tab ↓{below}"
        cursor = self._outline.cursor if self._shown else None
        title = chrome.path_title(cursor, chrome.title_room(hint, width))
        return chrome.rule(title, hint, width, focused=focused)
