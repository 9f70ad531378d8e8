"""The main screen and its keys, from which the help and the footer's hints are built."""

from functools import partial
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import Screen

from tracetui.report.export import layout, text
from tracetui.report.export.wording import first_words
from tracetui.report.lines import Tone
from tracetui.report.views.following import Update
from tracetui.trace.errors import TraceError

from ..background.tasks import BackgroundTasks, UiTask
from ..maps.canvas import MapScreen, StepAndRank
from ..maps.depth import DepthPage
from ..maps.layer_map import LayerGrid, LayerMap
from ..maps.measured_map import MeasuredMap
from ..maps.rank_map import RankMap
from ..maps.timeline import TIMELINE_HINTS, StepChosen, TimelineChart, TimelinePage
from ..pages import CheckpointsPage, FingerprintPage, TextPage, help_lines
from ..tree.outline import Outline
from ..tree.widget import StepTree
from ..widgets.footer import Footer
from ..widgets.lines import DIFFERS
from .export import ExportPrompt
from .header import CheckpointBar, VerdictBanner
from .jumps import Jumps
from .panels import Panels

_JUMPS: list[BindingType] = [
    Binding("]", "jump('to_divergence', True)", "the next divergence, in this step or a later one"),
    Binding("[", "jump('to_divergence', False)", "the previous divergence"),
    Binding("}", "jump('to_differing_step', True)", "the next step that differs"),
    Binding("{", "jump('to_differing_step', False)", "the previous step that differs"),
    Binding("o,5", "jump('to_origin')", "the origin"),
    Binding("i", "jump('to_producer')", "what produced the row's input, a differing one first"),
    Binding("I", "jump('to_producer', True)", "the same, for an input that you choose"),
    Binding("backspace,ctrl+o", "jump('back')", "back to where the last jump started"),
    Binding(":", "jump('ask_for_step')", "a step, by its number"),
    Binding("r", "jump('to_next_rank')", "the same step on the next rank"),
    Binding("/", "jump('ask_for_search')", "search all steps for a name, a file:line or a digest"),
    Binding("n", "jump('to_match', True)", "the next match"),
    Binding("N", "jump('to_match', False)", "the previous match"),
]
_VIEWS: list[BindingType] = [
    Binding("1", "checkpoints", "the five checkpoints, and what to do next"),
    Binding("f,2", "fingerprint", "the fingerprint: the settings that differ"),
    Binding("t,3", "timeline", "the timeline and the losses, on the whole screen"),
    Binding("m,4", "layer_map", "the map of layers by steps"),
    Binding("R", "rank_map", "the map of ranks"),
    Binding("s", "summary", "the whole summary: coverage, problems, notes"),
    Binding("d", "only_differences", "only the differences, or all rows again"),
    Binding("tab", "turn_focus(1)", "to the pane, to the timeline, and back to the tree"),
    Binding("shift+tab", "turn_focus(-1)"),
    Binding("z", "zoom", "give the tree or the pane all the room, and back"),
]
_DEPTH = Binding("p", "depth", "the plot of distance and floor along the model")
_OTHERS: list[BindingType] = [
    Binding("e", "export(False)", "export the summary to a file"),
    Binding("E", "export(True)", "export the selected row and all under it"),
    Binding("escape", "cancel", "cancel a search or other work"),
    Binding("?", "help", "this help"),
    Binding("q", "app.quit", "quit"),
]
_AWAITED = (UiTask.DECODE, UiTask.SEARCH, UiTask.EXPORT)


class MainScreen(Screen[None]):
    """The verdict, the checkpoints, the timeline, the tree and the pane."""

    AUTO_FOCUS = "#tree"
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (140, "-wide")]  # noqa: RUF012
    VERTICAL_BREAKPOINTS = [(0, "-short"), (34, "-tall")]  # noqa: RUF012
    BINDINGS: ClassVar[list[BindingType]] = [*_JUMPS, *_VIEWS, _DEPTH, *_OTHERS]

    def __init__(self, update: Update) -> None:
        super().__init__()
        self._comparison = update.comparison
        self.footer = footer = Footer()
        self.outline = outline = Outline(update.comparison)
        self.tasks = tasks = BackgroundTasks(self, self._show_progress, self._show_error)
        self._panels = Panels(outline, tasks, self._show_cursor)
        self._tree = self._panels.step_tree
        self._jumps = Jumps(self._tree, tasks, footer)
        self._exporter = ExportPrompt(outline, tasks, footer)
        self._banner = VerdictBanner(update)
        self._checkpoints = CheckpointBar(update, self._open_checkpoint)
        first = update.comparison.summary.first
        self._rank = first.rank if first and first.rank in self._comparison.ranks else None
        self._timeline = TimelineChart(update.comparison, self._rank_shown(), id="timeline")

    def compose(self) -> ComposeResult:
        yield from (self._banner, self._checkpoints, self._timeline, self._panels, self.footer)

    def on_mount(self) -> None:
        self.watch(self, "focused", self._show_keys)
        self.call_after_refresh(self._start)  # the verdict does not wait for a step to be decoded

    def show(self, update: Update) -> None:
        """Show a later comparison of the same runs."""
        has_just_diverged = update.comparison.summary.first and not self._comparison.summary.first
        self._comparison = update.comparison
        self._banner.show(update)
        self._checkpoints.show_update(update)
        self._show_keys()

        def carry_over() -> None:
            self.outline.carry_over(update.comparison)
            self._timeline.show(update.comparison, self._rank_shown())
            self._panels.renew()

        self._tree.perform(carry_over)
        if has_just_diverged:
            self._jumps.to_origin()
            place = first_words(update.comparison.summary)
            self.footer.say(f"The runs have just diverged. The cursor is on the {place}.", Tone.BAD)
            self.app.bell()

    def on_step_chosen(self, chosen: StepChosen) -> None:
        self._jumps.to_step(chosen.step, chosen.rank)

    def action_jump(self, method: str, *arguments: bool) -> None:
        """Call a method of `Jumps`."""
        getattr(self._jumps, method)(*arguments)

    def action_cancel(self) -> None:
        if any(task in self.tasks.running for task in _AWAITED):
            self.footer.say("Cancelled.", Tone.PLAIN)
        self._tree.cancel_moves()
        self._jumps.cancel_search()
        self.tasks.cancel(UiTask.EXPORT)
        self.set_focus(self._tree)

    def action_only_differences(self) -> None:
        def toggle() -> None:
            if not self.outline.toggle_only_differences():
                self.footer.say("Nothing differs, so every row stays.")
            self._tree.follow_cursor(jumped=True)

        self._tree.perform(toggle)

    def action_turn_focus(self, turn: int) -> None:
        order = [self._tree, self._panels.pane, self._timeline]
        at = next((at for at, widget in enumerate(order) if widget is self.focused), 0)
        self.set_focus(order[(at + turn) % len(order)])

    def action_zoom(self) -> None:
        self._panels.toggle_zoom()

    def action_export(self, subtree: bool) -> None:
        self._exporter.ask(subtree=subtree)

    def action_checkpoints(self) -> None:
        self.app.push_screen(CheckpointsPage(self._comparison.summary), self._open_checkpoint)

    def action_fingerprint(self) -> None:
        self.app.push_screen(FingerprintPage(self._comparison.summary))

    def action_timeline(self) -> None:
        page = TimelinePage(self._comparison, self._rank_shown(), self.outline.place.step)
        self.app.push_screen(page, self._go_to)

    def action_layer_map(self) -> None:
        comparison, measured = self._comparison, self._comparison.measured
        layers: LayerGrid
        layers = (
            MeasuredMap(comparison, measured)
            if measured
            else LayerMap(comparison, self._rank_shown())
        )
        self.app.push_screen(MapScreen(layers), lambda chosen: self._go_to(chosen, layers.module))

    def action_depth(self) -> None:
        if (measured := self._comparison.measured) is None:
            self.footer.say("Distances are plotted under --guarantee equivalent.")
            return
        cursor = self.outline.cursor
        start = cursor.node.measured if cursor and cursor.node else None
        page = DepthPage(measured, self.outline.place.step, start)
        self.app.push_screen(page, self._jumps.to_measurement)

    def action_rank_map(self) -> None:
        self.app.push_screen(MapScreen(RankMap(self._comparison)), self._go_to)

    def action_summary(self) -> None:
        document = layout.build(self._comparison.summary, mark=DIFFERS)
        self.app.push_screen(TextPage("Summary", partial(text.document_lines, document)))

    def action_help(self) -> None:
        groups = {
            "Go to": _JUMPS,
            "Look at": [_DEPTH, *_VIEWS] if self._comparison.measured else _VIEWS,
            "In the tree": StepTree.BINDINGS,
            "In the timeline": TimelineChart.BINDINGS,
            "Anywhere": [*_OTHERS, *self.app.BINDINGS],
        }
        lines = partial(help_lines, groups, is_measured=self._comparison.measured is not None)
        self.app.push_screen(TextPage("Help", lines))

    def _rank_shown(self) -> int:
        return self._comparison.ranks[0] if self._rank is None else self._rank

    def _start(self) -> None:
        if self._comparison.summary.first:
            self._jumps.to_origin()
        elif (found := self._comparison.result.equivalence) and self._comparison.measured:
            self._jumps.to_measurement(found.furthest)
        elif len(self.outline.visible) == 1 and self.outline.cursor:
            self._tree.action_change("toggle")

    def _open_checkpoint(self, key: object) -> None:
        if key:
            self.app.simulate_key(str(key))

    def _go_to(self, chosen: StepAndRank | None, module: str | None = None) -> None:
        if chosen:
            self._jumps.to_step(*chosen, module)

    def _show_cursor(self) -> None:
        place = self.outline.place
        if place.rank != self._rank_shown() and place.rank in self._comparison.ranks:
            self._rank = place.rank
            self._timeline.show(self._comparison, place.rank)
        self._timeline.mark(place.step)
        self._panels.show_cursor()

    def _show_progress(self) -> None:
        """Show the progress of the task that the user is waiting for, if there is one."""
        running = self.tasks.running
        awaited = (running[task].progress for task in _AWAITED if task in running)
        self.footer.show_progress(next(awaited, None))

    def _show_error(self, error: TraceError) -> None:
        self._tree.cancel_moves()
        self.footer.say(str(error), Tone.BAD)

    def _show_keys(self) -> None:
        """The most useful keys come first: a narrow footer drops them from the right."""
        diverged = self._comparison.summary.first is not None
        offered = (
            ("] [", "divergence", diverged),
            ("o", first_words(self._comparison.summary), diverged),
            ("p", "plot", self._comparison.measured is not None),
            ("m", "layers", self._comparison.measured is not None),
            ("Enter", "open", not diverged),
            ("1-5", "checkpoints", True),
            ("/", "search", True),
            ("e", "export", True),
            ("R", "ranks", len(self._comparison.ranks) > 1),
            ("s", "summary", True),
            ("i", "input", self._comparison.measured is None),
            ("} {", "step", diverged),
            (":", "go to", True),
            ("d", "differences", diverged),
            ("t", "timeline", True),
            ("m", "layers", self._comparison.measured is None),
            ("Tab", "pane", True),
            ("z", "zoom", True),
        )
        keys = [(key, action) for key, action, shown in offered if shown]
        if self.focused is self._timeline:
            keys = [*TIMELINE_HINTS, ("Tab", "tree")]
        self.footer.show_keys([*keys, ("?", "help"), ("q", "quit")])
