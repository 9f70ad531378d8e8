"""The keys that jump: to a divergence, a step, a rank, an input's producer or a search's match."""

import re
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from tracetui.comparison.equivalence.result import Measurement
from tracetui.comparison.result import Status
from tracetui.report.lines import Span, Tone
from tracetui.report.views import search
from tracetui.report.views.following import OnProgress
from tracetui.report.views.search import InputTensor, Query, RowPlace, TreeSearch
from tracetui.trace.errors import TraceError

from ..background.tasks import BackgroundTasks, UiTask
from ..tree import goals
from ..tree.rows import FoldedRow, TreeRow
from ..tree.widget import StepTree
from ..widgets.footer import Footer, Prompt

_MOST_CHOICES = 9
_STEP_AND_RANK = re.compile(r"([0-9]{1,18})(?: +([0-9]{1,9}))?")
_SEARCH_KEYS = ("Enter", "find a layer, op, kernel, tensor, file:line or digest"), ("Esc", "cancel")
_GUESSED = "probably came from here: the digest is the same"
_PAST_ANY_ROW = 1 << 62


class Jumps:
    """The jump keys. A jump that leads nowhere says why in the footer."""

    def __init__(self, tree: StepTree, tasks: BackgroundTasks, footer: Footer) -> None:
        self._tree, self._outline, self._tasks, self._footer = tree, tree.outline, tasks, footer
        self._query: Query | None = None
        self._queued: deque[bool] = deque()  # directions asked for during a search

    def to(self, goal: Callable[[], TreeRow | None], failure: str, *, is_far: bool = True) -> None:
        def move() -> None:
            step = self._outline.place[:2]
            found = self._outline.jump(goal())
            self._show_jump(found, failure, is_far=is_far or self._outline.place[:2] != step)

        self._tree.perform(move)

    def to_step(self, step: int, rank: int, module: str | None = None) -> None:
        def goal() -> TreeRow | None:
            row = goals.at(self._outline.root, RowPlace(rank, step))
            return goals.layer(row, module) if module else goals.landing(row)

        several = len(self._outline.comparison.ranks) > 1
        self.to(goal, f"There is no step {step}{f' on rank {rank}' * several}.")

    def to_measurement(self, wanted: Measurement | None) -> None:
        def goal() -> TreeRow | None:
            assert wanted is not None
            root, rank = self._outline.root, self._outline.place.rank
            rows = search.walk(root.trees.get(wanted.step, rank))
            paths = (path for path, node in rows if node.measured == wanted and not node.children)
            return goals.at(root, RowPlace(rank, wanted.step, next(paths, ())))

        if wanted is not None:
            self.to(goal, "That row is gone.")

    def to_origin(self) -> None:
        comparison = self._outline.comparison
        if first := comparison.summary.first:
            at_origin = next((row for row in self._outline.root.children if row.holds_origin), None)
            usual = at_origin.place.rank if at_origin else comparison.ranks[0]
            self.to_step(first.step, first.rank if first.rank in comparison.ranks else usual)
        else:
            self._footer.say("There is no origin: no divergence was found.")

    def to_divergence(self, forward: bool) -> None:
        failure = f"Nothing diverges {'after' if forward else 'before'} this row."
        self.to(lambda: goals.divergence(self._outline.cursor, forward), failure, is_far=False)

    def to_differing_step(self, forward: bool) -> None:
        def decode(place: RowPlace, report: OnProgress) -> None:
            with suppress(TraceError):  # the move that needs the step reports it
                self._tree.decode(place.step, place.rank, report)

        def read_ahead() -> None:
            """Decode the step that the same key leads to next."""
            if step := goals.differing_step(goals.step_of(outline.cursor), forward):
                self._tasks.start(UiTask.READ_AHEAD, partial(decode, step.place))

        outline, failure = self._outline, f"No {'later' if forward else 'earlier'} step differs."
        self.to(lambda: goals.landing(goals.differing_step(outline.cursor, forward)), failure)
        self._tree.perform(read_ahead)

    def to_next_rank(self) -> None:
        ranks = self._outline.comparison.ranks

        def goal() -> TreeRow | None:
            here = self._outline.place
            others = sorted(ranks, key=lambda rank: rank <= here.rank)[:-1]
            rows = (goals.at(self._outline.root, RowPlace(rank, here.step)) for rank in others)
            return goals.landing(next(filter(None, rows), None))

        self.to(goal, "No other rank has this step." if ranks[1:] else "There is only one rank.")

    def back(self) -> None:
        failure = "There is no earlier jump to go back from."
        self._tree.perform(lambda: self._show_jump(self._outline.jump_back(), failure))

    def ask_for_step(self, text: str = "", problem: str = "") -> None:
        def accept(typed: str) -> None:
            if match := _STEP_AND_RANK.fullmatch(re.sub("[,_]", "", typed).strip()):
                self.to_step(int(match[1]), int(match[2] or self._outline.place.rank))
            elif typed.strip():
                rank = ", and a rank if you like" if several else ""
                self.ask_for_step(typed, f"Type a step's number{rank}.")

        several = len(self._outline.comparison.ranks) > 1
        keys = [("Enter", "go"), ("Esc", "cancel")]
        label = "Go to step [rank]: " if several else "Go to step: "
        self._footer.ask(Prompt(label, accept, keys, Span(problem, Tone.BAD), text))

    def to_producer(self, ask: bool = False) -> None:
        def choose() -> None:
            node = self._outline.cursor.record if self._outline.cursor else None
            inputs = search.inputs_of(node.pair)[:_MOST_CHOICES] if node else []
            if not inputs:
                self._footer.say("This row has no tensor as an input.")
            elif ask and inputs[1:]:
                self._ask_for_input(inputs)
            else:
                self._follow(inputs[0])

        self._tree.perform(choose)

    def ask_for_search(self) -> None:
        def accept(text: str) -> None:
            self.cancel_search()
            if text.strip():
                self._query = Query(text.strip())
                self.to_match(True)

        last = self._query.text if self._query else ""
        self._footer.ask(Prompt("/", accept, _SEARCH_KEYS, text=last))

    def to_match(self, forward: bool) -> None:
        if self._query is None:
            self._footer.say("Press / to search first.")
        else:
            self._tree.perform(partial(self._start_search, self._query, forward))

    def cancel_search(self) -> None:
        self._queued.clear()
        self._tasks.cancel(UiTask.SEARCH)
        self._tree.search_pattern = None
        self._tree.refresh()

    def _start_search(self, query: Query, forward: bool) -> None:
        """Search in the background, so that the cursor stays free."""
        if UiTask.SEARCH in self._tasks.running:
            self._queued.append(forward)
            return
        outline, start = self._outline, self._outline.place
        if isinstance(outline.cursor, FoldedRow):  # which comes before its first row
            start = start._replace(path=(*start.path[:-1], start.path[-1] - 1, _PAST_ANY_ROW))
        trees = outline.root.trees
        finder = TreeSearch(trees.comparison, trees.decode, query, outline.only_differences)
        self._tree.search_pattern = query.pattern
        self._tree.refresh()

        def work(report: OnProgress) -> RowPlace | None:
            if start.rank not in trees.comparison.ranks:
                return None
            return finder.next(start, forward, partial(report, f"Searching for {query.text}"))

        def show(found: RowPlace | None) -> None:
            if found is None:
                self._queued.clear()
                rows = "No row that differs" if finder.only_differences else "No row"
                rank = f" on rank {start.rank}" if trees.comparison.ranks[1:] else ""
                self._footer.say(f"{rows}{rank} matches", whole=query.text)
                return
            self.to(partial(goals.at, outline.root, found), "That row is gone.")
            if found <= start if forward else found >= start:
                end = "first" if forward else "last"
                self._footer.say(f"The search went round to the {end} match.", Tone.PLAIN)
            if self._queued:
                self.to_match(self._queued.popleft())

        self._tasks.start(UiTask.SEARCH, work, show)

    def _ask_for_input(self, inputs: list[InputTensor]) -> None:
        numbered = {str(number): each for number, each in enumerate(inputs, 1)}
        names = "  ".join(f"`{key}` {each.name}" for key, each in numbered.items())
        moves = {key: partial(self._follow, each) for key, each in numbered.items()}
        shortcuts = {key: partial(self._tree.perform, move) for key, move in moves.items()}
        keys = [(f"1-{len(inputs)}", "choose"), ("Esc", "cancel")]
        self._footer.ask(Prompt("Which input? ", None, keys, Span(names), "", shortcuts))

    def _follow(self, tensor: InputTensor) -> None:
        step = goals.step_of(self._outline.cursor)
        if step is None or step.node is None:
            return
        place = step.place
        path = search.path_of(tensor.producer, step.node) if tensor.producer else None
        is_linked = path is not None
        path = path or search.first_with_digest(tensor.value, step.node)
        before = goals.at(self._outline.root, place._replace(step=place.step - 1))
        if path is None and before and before.status is not Status.UNREADABLE:
            place = before.place
            path = search.first_with_digest(tensor.value, step.trees.get(place.step, place.rank))
        goal = goals.at(self._outline.root, place._replace(path=path)) if path else None
        failure = f"The trace does not show where {tensor.name} was made."
        self._show_jump(self._outline.jump(goal), failure)
        if goal:
            how = "came from here" if is_linked else _GUESSED
            self._footer.say(f"{tensor.name} {how}. Backspace goes back.", Tone.PLAIN)

    def _show_jump(self, found: bool, failure: str, *, is_far: bool = True) -> None:
        if found:
            self._tree.screen.set_focus(self._tree)
            self._tree.follow_cursor(jumped=is_far)
        else:
            self._footer.say(failure)
