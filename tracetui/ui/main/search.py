"""The search keys `/`, `n` and `N`. A search runs in the background, and the cursor stays free."""

from collections import deque
from functools import partial

from tracetui.report.lines import Tone
from tracetui.report.views.following import OnProgress
from tracetui.report.views.search import Query, RowPlace, TreeSearch

from ..background.tasks import BackgroundTasks, UiTask
from ..tree.rows import FoldedRow
from ..tree.widget import StepTree
from ..widgets.footer import Footer, Prompt
from .jumps import Jumps, MoveQueue

_PAST_ANY_ROW = 1 << 62


class RowSearch:
    def __init__(
        self, tree: StepTree, moves: MoveQueue, jumps: Jumps, tasks: BackgroundTasks, footer: Footer
    ) -> None:
        self._tree, self._outline, self._footer = tree, tree.outline, footer
        self._moves, self._jumps, self._tasks = moves, jumps, tasks
        self._query: Query | None = None
        self._queued: deque[bool] = deque()  # directions asked for during a search

    def ask(self) -> None:
        def accept(text: str) -> None:
            self.cancel()
            if text.strip():
                self._query = Query(text.strip())
                self.next(True)

        keys = [
            ("Enter", "find a layer, op, kernel, tensor, file:line or digest"),
            ("Esc", "cancel"),
        ]
        self._footer.ask(Prompt("/", accept, keys, text=self._query.text if self._query else ""))

    def next(self, forward: bool) -> None:
        if self._query is None:
            self._footer.say("Press / to search first.")
        else:
            self._moves.perform(partial(self._start, self._query, forward))

    def cancel(self) -> None:
        self._queued.clear()
        self._tasks.cancel(UiTask.SEARCH)
        self._tree.search_pattern = None
        self._tree.refresh()

    def _start(self, query: Query, forward: bool) -> None:
        if UiTask.SEARCH in self._tasks.running:
            self._queued.append(forward)
            return
        outline, start = self._outline, self._outline.place
        if isinstance(outline.cursor, FoldedRow):  # which comes before its first row
            start = start._replace(path=(*start.path[:-1], start.path[-1] - 1, _PAST_ANY_ROW))
        trees = outline.trees
        search = TreeSearch(trees.comparison, trees.decode, query, outline.only_differences)
        self._tree.search_pattern = query.pattern
        self._tree.refresh()

        def work(report: OnProgress) -> RowPlace | None:
            if start.rank not in trees.comparison.ranks:
                return None
            return search.next(start, forward, partial(report, f"Searching for {query.text}"))

        then = partial(self._show_match, search, start, forward)
        self._tasks.start(UiTask.SEARCH, work, then, same_frame=True)

    def _show_match(
        self, search: TreeSearch, start: RowPlace, forward: bool, found: RowPlace | None
    ) -> None:
        if found is None:
            self._queued.clear()
            rows = "No row that differs" if search.only_differences else "No row"
            rank = f" on rank {start.rank}" if search.comparison.ranks[1:] else ""
            self._footer.say(f"{rows}{rank} matches", whole=search.query.text)
            return
        self._jumps.to_place(found)
        if found <= start if forward else found >= start:
            end = "first" if forward else "last"
            self._footer.say(f"The search went round to the {end} match.", Tone.PLAIN)
        if self._queued:
            self.next(self._queued.popleft())
