"""The main screen: the verdict, the timeline, the tree and the pane, and their keys."""

from functools import partial
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.screen import Screen

from tracetui.report.comparison import Comparison
from tracetui.report.export.text import summary_lines
from tracetui.report.lines import Tone
from tracetui.report.views.following import Update
from tracetui.trace.errors import TraceError

from .checkpoints_page import CheckpointsPage
from .exporter import Exporter
from .footer import Footer
from .glyphs import DIFFERS
from .header import Banner, Checkpoints
from .help import help_lines
from .keys import JUMPS, OTHERS, VIEWS, main_keys
from .maps import FingerprintDiff, LayerMap, RankMap, StepChosen, Timeline
from .maps.timeline_page import TIMELINE_HINTS, TimelinePage
from .page import Page
from .panels import Panels
from .tasks import AWAITED, Task, Tasks
from .tree.finder import Finder
from .tree.jumps import Jumps
from .tree.moves import Moves
from .tree.outline import Outline
from .tree.widget import StepTree


class Navigator(Screen[None]):
    AUTO_FOCUS = "#tree"
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (140, "-wide")]  # noqa: RUF012
    VERTICAL_BREAKPOINTS = [(0, "-short"), (34, "-tall")]  # noqa: RUF012
    BINDINGS: ClassVar[list[BindingType]] = [*JUMPS, *VIEWS, *OTHERS]

    def __init__(self, update: Update) -> None:
        super().__init__()
        self._update = update
        self.footer = footer = Footer()
        self.outline = outline = Outline(update.comparison)
        self.tasks = tasks = Tasks(self.call_later, footer.show_progress, self._report)
        self._moves = moves = Moves(outline, tasks, self._show_cursor)
        self._panels = Panels(outline, tasks, moves.perform)
        self._jumps = jumps = Jumps(self._panels.steps, moves, footer)
        self._finder = Finder(self._panels.steps, moves, jumps, tasks, footer)
        self._exporter = Exporter(outline, tasks, footer)
        self._banner = Banner(update)
        self._checkpoints = Checkpoints(update, self._open_checkpoint)
        first = update.comparison.summary.first
        self._rank = first.rank if first and first.rank in self._comparison.ranks else None
        self._timeline = Timeline(update.comparison, self._rank_shown(), id="timeline")

    def compose(self) -> ComposeResult:
        yield from (self._banner, self._checkpoints, self._timeline, self._panels, self.footer)

    def on_mount(self) -> None:
        self.watch(self, "focused", self._offer_keys)
        self.call_after_refresh(self._start)  # the verdict does not wait for a step to be decoded

    def show(self, update: Update) -> None:
        """The runs have grown."""
        is_news = update.comparison.summary.first and not self._comparison.summary.first
        self._update = update
        self._banner.show(update)
        self._checkpoints.show_update(update)
        self._offer_keys()

        def carry_over() -> None:
            self.outline.carry_over(update.comparison)
            self._timeline.show(update.comparison, self._rank_shown())
            self._panels.renew()

        self._moves.perform(carry_over)
        if is_news:
            self._jumps.to_origin()
            self.footer.say("The runs have just diverged. The cursor is on the origin.", Tone.BAD)
            self.app.bell()

    def on_step_chosen(self, chosen: StepChosen) -> None:
        self._jumps.to_step(chosen.step, chosen.rank)

    def action_divergence(self, forward: bool) -> None:
        self._jumps.to_divergence(forward)

    def action_differing_step(self, forward: bool) -> None:
        self._jumps.to_differing_step(forward)

    def action_origin(self) -> None:
        self._jumps.to_origin()

    def action_producer(self, ask: bool) -> None:
        self._jumps.to_producer(ask=ask)

    def action_back(self) -> None:
        self._jumps.back()

    def action_ask_for_step(self) -> None:
        self._jumps.ask_for_step()

    def action_next_rank(self) -> None:
        self._jumps.to_next_rank()

    def action_search(self) -> None:
        self._finder.ask()

    def action_match(self, forward: bool) -> None:
        self._finder.next(forward)

    def action_cancel(self) -> None:
        if any(task in self.tasks for task in AWAITED):
            self.footer.say("Cancelled.", Tone.PLAIN)
        self._moves.cancel()
        self._finder.cancel()
        self.tasks.cancel(Task.EXPORT)
        self.set_focus(self._panels.steps)

    def action_only_differences(self) -> None:
        def toggle() -> None:
            if not self.outline.toggle_only_differences():
                self.footer.say("Nothing differs, so every row stays.")
            self._panels.steps.follow_cursor(jumped=True)

        self._moves.perform(toggle)

    def action_turn_focus(self, turn: int) -> None:
        order = [self._panels.steps, self._panels.pane, self._timeline]
        at = next((at for at, widget in enumerate(order) if widget is self.focused), 0)
        self.set_focus(order[(at + turn) % len(order)])

    def action_zoom(self) -> None:
        self._panels.toggle_zoom()

    def action_export(self, subtree: bool) -> None:
        self._exporter.ask(subtree=subtree)

    def action_checkpoints(self) -> None:
        self.app.push_screen(CheckpointsPage(self._comparison.summary), self._open_checkpoint)

    def action_fingerprint(self) -> None:
        self.app.push_screen(FingerprintDiff(self._comparison.summary), self._go_to)

    def action_timeline(self) -> None:
        page = TimelinePage(self._comparison, self._rank_shown(), self.outline.place.step)
        self.app.push_screen(page, self._go_to)

    def action_layer_map(self) -> None:
        layers = LayerMap(self._comparison, self._rank_shown())
        self.app.push_screen(layers, lambda chosen: self._go_to(chosen, layers.chosen_module))

    def action_rank_map(self) -> None:
        self.app.push_screen(RankMap(self._comparison), self._go_to)

    def action_summary(self) -> None:
        lines = partial(summary_lines, self._comparison.summary, mark=DIFFERS)
        self.app.push_screen(Page("Summary", lines))

    def action_help(self) -> None:
        groups = {
            "Go to": JUMPS,
            "Look at": VIEWS,
            "In the tree": StepTree.BINDINGS,
            "In the timeline": Timeline.BINDINGS,
            "Anywhere": [*OTHERS, *self.app.BINDINGS],
        }
        self.app.push_screen(Page("Help", partial(help_lines, groups)))

    @property
    def _comparison(self) -> Comparison:
        return self._update.comparison

    def _rank_shown(self) -> int:
        return self._comparison.ranks[0] if self._rank is None else self._rank

    def _start(self) -> None:
        if self._comparison.summary.first:
            self._jumps.to_origin()
        elif len(self.outline.visible) == 1 and self.outline.cursor:
            self._panels.steps.action_toggle_row()

    def _open_checkpoint(self, key: object) -> None:
        if key:
            self.app.simulate_key(str(key))

    def _go_to(self, chosen: tuple[int, int] | None, module: str | None = None) -> None:
        if chosen:
            self._jumps.to_step(*chosen, module)

    def _show_cursor(self) -> None:
        place = self.outline.place
        if place.rank != self._rank_shown() and place.rank in self._comparison.ranks:
            self._rank = place.rank
            self._timeline.show(self._comparison, place.rank)
        self._timeline.mark(place.step)
        self._panels.show_cursor()

    def _report(self, error: TraceError) -> None:
        self._moves.cancel()
        self.footer.say(str(error), Tone.BAD)

    def _offer_keys(self) -> None:
        if self.focused is self._timeline:
            self.footer.offer([*TIMELINE_HINTS, ("Tab", "tree"), ("?", "help"), ("q", "quit")])
        else:
            self.footer.offer(main_keys(self._comparison))
