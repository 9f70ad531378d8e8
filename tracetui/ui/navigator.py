"""The main screen: the verdict, the tree, the pane, and the keys that jump."""

from functools import partial
from pathlib import Path
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container, Horizontal, Vertical
from textual.content import Content
from textual.screen import Screen
from textual.widgets import Static

from tracetui.diff.comparison import Comparison
from tracetui.export.lines import Line, Span, Tone, fill, wrap
from tracetui.export.text import summary_lines

from . import chrome
from .details import details
from .export_prompt import ExportPrompt
from .glyphs import DIFFERS
from .outline import Outline
from .pages import Page, help_lines
from .tree import StepTree
from .views import Caption, Scroller


class Navigator(Screen[None]):
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (140, "-wide")]  # noqa: RUF012
    VERTICAL_BREAKPOINTS = [(0, "-short"), (32, "-tall")]  # noqa: RUF012
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("]", "divergence(True)", "the next divergence, in this step or a later one"),
        Binding("[", "divergence(False)", "the previous divergence"),
        Binding("}", "differing_step(True)", "the next step that differs"),
        Binding("{", "differing_step(False)", "the previous step that differs"),
        Binding("o", "origin", "back to the origin"),
        Binding("r", "next_rank", "the next rank, when there are several"),
        Binding("tab", "app.focus_next", "to the pane, to scroll it, and back"),
        Binding("s", "summary", "the whole summary: settings, coverage, problems, notes"),
        Binding("e", "export", "export the summary to a file"),
        Binding("?", "help", "this help"),
        Binding("q,ctrl+c", "app.quit", "quit"),
    ]

    def __init__(self, comparison: Comparison) -> None:
        super().__init__()
        self._comparison = comparison
        self._summary = summary = comparison.summary
        rank = summary.first.rank if summary.first else None
        self._origin_rank = next(iter(comparison.ranks), 0) if rank is None else rank
        self._tree = StepTree(Outline(comparison, self._origin_rank))
        if summary.first:
            self._tree.outline.go_to_step(summary.first.step)
        self._pane = Scroller(id="pane")
        self._tree_rule = Caption(id="tree-rule")
        self._pane_rule = Caption(id="pane-rule")
        self._footer = Caption(self._hints, id="footer")

    def compose(self) -> ComposeResult:
        verdict = self._summary.verdict.value
        with Horizontal(id="banner"):
            yield Static(Content(f" {verdict.upper()} "), id="badge", classes=verdict)
            yield Caption(partial(chrome.verdict_lines, self._summary), id="verdict")
        first = self._summary.first
        more_to_say = first and (first.difference or first.kernels)
        with Container(id="panels", classes="more-to-say" if more_to_say else ""):
            yield Vertical(self._tree_rule, self._tree, id="tree-panel")
            yield Vertical(self._pane_rule, self._pane, id="pane-panel")
        yield self._footer

    def on_mount(self) -> None:
        self.watch(self._tree, "scroll_y", self._retitle)
        self.watch(self._pane, "lines_below", self._retitle)
        self.watch(self._pane, "has_focus", self._retitle)

    def on_step_tree_moved(self) -> None:
        entry, pane = self._tree.outline.cursor, self._pane
        pane.show(lambda width: details(entry, self._summary, width, pane.size.height))
        self._retitle()
        self._footer.show(self._hints)

    def action_divergence(self, forward: bool) -> None:
        found = self._tree.outline.go_to_divergence(forward=forward)
        self._land(found, f"Nothing diverges {'after' if forward else 'before'} this row.")

    def action_differing_step(self, forward: bool) -> None:
        found = self._tree.outline.go_to_differing_step(forward=forward)
        self._land(found, f"No {'later' if forward else 'earlier'} step differs.")

    def action_origin(self) -> None:
        if first := self._summary.first:
            if self._tree.outline.rank != self._origin_rank:
                self._tree.outline = Outline(self._comparison, self._origin_rank)
            self._tree.outline.go_to_step(first.step)
        self._land(first is not None, "There is no origin: no divergence was found.")

    def action_next_rank(self) -> None:
        ranks, before = self._comparison.ranks, self._tree.outline
        if len(ranks) > 1:
            rank = next((each for each in ranks if each > before.rank), ranks[0])
            self._tree.outline = Outline(self._comparison, rank)
            self._tree.outline.go_to_step(before.step)
        self._land(len(ranks) > 1, "There is only one rank.")

    def action_summary(self) -> None:
        self.app.push_screen(Page("Summary", partial(summary_lines, self._summary, mark=DIFFERS)))

    def action_help(self) -> None:
        groups = {"Keys": Navigator.BINDINGS, "In the tree": StepTree.BINDINGS}
        self.app.push_screen(Page("Help", partial(help_lines, groups)))

    def action_export(self) -> None:
        def report(path: Path | None) -> None:
            if path:
                said = [[Span("Wrote", Tone.GOOD)], [Span(str(path))]]
                self._footer.show(partial(fill, said))

        self.app.push_screen(ExportPrompt(self._summary), report)

    def _land(self, found: bool, otherwise: str) -> None:
        if found:
            self._tree.focus()
            self._tree.follow_cursor(jumped=True)
        else:
            self._footer.show(lambda width: wrap(otherwise, width, Tone.WARNING))

    def _retitle(self) -> None:
        self._tree_rule.show(self._tree_title)
        self._pane_rule.show(self._pane_title)

    def _tree_title(self, width: int) -> list[Line]:
        hint = f"{self._summary.compared.level.label} level"
        if len(self._comparison.ranks) > 1:
            hint = f"rank {self._tree.outline.rank}, {hint}"
        hint = f"{self._tree.rows_out_of_view}  {hint}".strip()
        title = chrome.runs_title(self._summary, chrome.title_room(hint, width))
        return chrome.rule(title, hint, width, focused=not self._pane.has_focus)

    def _pane_title(self, width: int) -> list[Line]:
        hint = ""
        if below := self._pane.lines_below:
            hint = f"↓{below}" if self._pane.has_focus else f"Tab ↓{below}"
        title = chrome.path_title(self._tree.outline.cursor, chrome.title_room(hint, width))
        return chrome.rule(title, hint, width, focused=self._pane.has_focus)

    def _hints(self, width: int) -> list[Line]:
        diverged = self._summary.first is not None
        offered = (
            ("] [", "divergence", diverged),
            ("o", "origin", diverged),
            ("r", "rank", len(self._comparison.ranks) > 1),
            ("Enter", "open", not diverged),
            ("s", "summary", True),
            ("e", "export", True),
            ("} {", "step", diverged),
            ("Enter", "open", diverged),
            ("Tab", "pane", True),
            ("?", "help", True),
            ("q", "quit", True),
        )
        return chrome.hints([(key, action) for key, action, shown in offered if shown], width)
