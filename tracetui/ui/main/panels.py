"""The tree and the pane, each under its title, and how they share the room."""

from itertools import pairwise
from os.path import basename, dirname

from textual.app import ComposeResult
from textual.containers import Container, Vertical

from tracetui.report.lines import Line, Span, Tone
from tracetui.report.summary import ComparisonSummary

from ..background.tasks import BackgroundTasks, UiTask
from ..pane.details import OriginPane, details
from ..tree.outline import Outline
from ..tree.rows import TreeRow
from ..tree.widget import Action, StepTree
from ..widgets.lines import ELLIPSIS, PATH, clip, rule, shorten
from ..widgets.text import Caption, Scroller

_FEWEST_TREE_ROWS = 4
_RULE = 1
_BYTES_A_MOVE = 1400  # the pane's share of 2 KB
_BYTES_A_JUMP = 2800  # and of 6 KB
_SMALL_PANE = 14 * 80  # cells, which cost less than that however full
_PADDING = 2
_RULE_MARGINS = 7  # cells around a title and its hint


class Panels(Container):
    def __init__(self, outline: Outline, tasks: BackgroundTasks, on_move: Action) -> None:
        super().__init__(id="panels")
        self._outline, self._tasks = outline, tasks
        self.step_tree = StepTree(outline, tasks, on_move, self._retitle)
        self.pane = Scroller(self._pane_lines, id="pane")
        self._tree_rule = Caption(self._tree_title, id="tree-rule")
        self._pane_rule = Caption(self._pane_title, id="pane-rule")
        self._pane_panel = Vertical(self._pane_rule, self.pane, id="pane-panel")
        self._budget: int | None = None
        self._shown: tuple[TreeRow | None, bool] | None = None  # the row, and whether it was open

    def compose(self) -> ComposeResult:
        yield Vertical(self._tree_rule, self.step_tree, id="tree-panel")
        yield self._pane_panel

    def on_mount(self) -> None:
        self.watch(self.pane, "lines_below", self._retitle)
        self.watch(self.screen, "focused", self._follow_focus)

    def on_resize(self) -> None:
        """Give a pane that is under the tree the rows that the origin's cause and fix need."""
        comparison, (width, height) = self._outline.comparison, self.size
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
        """Show a later comparison. The pane keeps its place in the text."""
        self._shown = self._cursor_state()
        self.on_resize()
        self.step_tree.follow_cursor()
        self.pane.on_resize()

    def show_cursor(self) -> None:
        budget = _BYTES_A_JUMP if self.step_tree.has_jumped else _BYTES_A_MOVE
        if self._shown == self._cursor_state() and budget <= (self._budget or budget):
            return
        self._budget = budget if self.pane.size.area > _SMALL_PANE else None
        self._shown = self._cursor_state()
        node = self._outline.cursor.record if self._outline.cursor else None
        if node and node.has_tensors_to_read:
            self._tasks.start(UiTask.MEASURE, lambda _: node.rows, lambda _: self.pane.on_resize())
        self.pane.show_from_top(self._budget)
        self._retitle()

    def _cursor_state(self) -> tuple[TreeRow | None, bool]:
        cursor = self._outline.cursor
        return cursor, bool(cursor and cursor.is_open)

    def _pane_lines(self, width: int) -> list[Line]:
        """The pane's text. Until the origin's step is decoded, it comes from the summary alone."""
        comparison, height = self._outline.comparison, self.pane.size.height
        if self._shown is None and (first := comparison.summary.first):
            return OriginPane(first, comparison, width).lines(height)
        return details(self._outline.cursor, comparison, width, height, self._budget)

    def _follow_focus(self) -> None:
        self.set_class(self.screen.focused is self.pane, "pane-focused", update=False)
        if self.has_class("zoomed"):
            self.update_node_styles()
        self._retitle()

    def _retitle(self) -> None:
        self._tree_rule.redraw()
        self._pane_rule.redraw()

    def _tree_title(self, width: int) -> list[Line]:
        comparison = self._outline.comparison
        level = f"{comparison.summary.compared.level.label} level"
        if found := comparison.result.equivalence if comparison.measured else None:
            level = "distance / floor = floors" if found.noise else "distance"
        shown = "only differences" if self._outline.only_differences else level
        hint = f"{self.step_tree.rows_out_of_view}  {shown}".strip()
        title = _runs_title(comparison.summary, width - len(hint) - _RULE_MARGINS)
        return rule(title, hint, width, focused=self.screen.focused is self.step_tree)

    def _pane_title(self, width: int) -> list[Line]:
        focused, hint = self.screen.focused is self.pane, ""
        if below := self.pane.lines_below:
            hint = f"↓{below}" if focused else f"Tab ↓{below}"
        cursor = self._outline.cursor if self._shown else None
        title = _path_title(cursor, width - len(hint) - _RULE_MARGINS)
        return rule(title, hint, width, focused=focused)


def _runs_title(summary: ComparisonSummary, room: int) -> Line:
    paths = [run.path for run in summary.runs]
    if len(paths) == 1:
        return [Span(_path_end(paths[0], room))]
    half = (room - len("A   B ")) // 2
    a, b = (_path_end(path, half) for path in paths)
    if a == b and paths[0] != paths[1]:  # run-1/out/x.trace and run-2/out/x.trace
        while basename(paths[0]) == basename(paths[1]) != "":
            paths = [dirname(path) for path in paths]
        a, b = (f"{_path_end(path, half - 2)}/{ELLIPSIS}" for path in paths)
    return [Span("A ", Tone.LABEL), Span(f"{a}  "), Span("B ", Tone.LABEL), Span(b)]


def _path_title(row: TreeRow | None, room: int) -> Line:
    """The path to a row, without the layers that the next one's dotted name implies."""
    if row is None:
        return [Span("summary", Tone.STRONG)]
    if row.is_kernel and row.parent:
        return [Span(clip(f"{row.parent.label}{PATH}{row.label}", room), Tone.STRONG)]
    above = [each.label for each in row.lineage()[:-1] if not each.is_group]
    pairs = pairwise([*above, row.label])
    names = [name for name, inner in pairs if not inner.startswith(f"{name}.")]
    lead = "".join(name + PATH for name in names[:2])
    rest = PATH.join([*names[2:], row.label])
    return [Span(shorten(lead + shorten(rest, max(room - len(lead), 12)), room), Tone.STRONG)]


def _path_end(path: str, room: int) -> str:
    """The end of a path: as many folders as fit whole."""
    end = shorten(path, room)
    return end if end == path or "/" not in end else ELLIPSIS + end[end.index("/") :]
