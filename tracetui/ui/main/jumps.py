"""Cursor moves in the order of their keys, and the jumps: to a divergence, step, rank or input."""

import re
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from tracetui.comparison.result import Status
from tracetui.report.lines import Span, Tone
from tracetui.report.views.following import OnProgress
from tracetui.report.views.search import (
    InputTensor,
    RowPlace,
    first_with_digest,
    inputs_of,
    path_of,
)
from tracetui.trace.errors import TraceError

from ..background.tasks import BackgroundTasks, UiTask
from ..pane.details import record_at
from ..tree import goals
from ..tree.outline import Outline
from ..tree.rows import TreeRow
from ..tree.run_rows import NotDecodedError
from ..tree.widget import Move, StepTree
from ..widgets.footer import Footer, Prompt

_MOST_CHOICES = 9
_STEP_AND_RANK = re.compile(r"([0-9]{1,18})(?: +([0-9]{1,9}))?")


class MoveQueue:
    """Makes moves in order. One that needs a step waits, with those after it, for the decoding."""

    def __init__(
        self, outline: Outline, tasks: BackgroundTasks, on_moved: Callable[[], None]
    ) -> None:
        self._outline, self._tasks, self._on_moved = outline, tasks, on_moved
        self._waiting: deque[Move] = deque()

    def perform(self, move: Move) -> None:
        self._waiting.append(move)
        if UiTask.DECODE not in self._tasks.running:
            self._run_waiting()

    def cancel(self) -> None:
        self._waiting.clear()
        self._tasks.cancel(UiTask.DECODE)

    def read_ahead(self, forward: bool) -> None:
        """Decode the step that one more `}` or `{` leads to, so that it is there when asked for."""

        def decode(place: RowPlace, report: OnProgress) -> None:
            with suppress(TraceError):  # the move that needs the step reports it
                self._decode(place, report)

        if step := goals.differing_step(goals.step_of(self._outline.cursor), forward):
            self._tasks.start(UiTask.READ_AHEAD, partial(decode, step.place))

    def _run_waiting(self, decoded: object = None) -> None:
        while self._waiting:
            move = self._waiting.popleft()
            try:
                move()
            except NotDecodedError as missing:
                self._waiting.appendleft(move)
                work = partial(self._decode, RowPlace(missing.rank, missing.step))
                self._tasks.start(UiTask.DECODE, work, self._run_waiting, same_frame=True)
                return
            self._on_moved()

    def _decode(self, place: RowPlace, report: OnProgress) -> None:
        report(f"Decoding step {place.step}", 0, 0)
        self._outline.trees.decode(place.step, place.rank)


class Jumps:
    """The jump keys. A jump that leads nowhere says why in the footer."""

    def __init__(self, tree: StepTree, moves: MoveQueue, footer: Footer) -> None:
        self._tree, self._outline, self._moves, self._footer = tree, tree.outline, moves, footer

    def to(self, goal: Callable[[], TreeRow | None], failure: str, *, is_far: bool = True) -> None:
        def move() -> None:
            step = self._outline.place[:2]
            found = self._outline.jump(goal())
            self._show_jump(found, failure, is_far=is_far or self._outline.place[:2] != step)

        self._moves.perform(move)

    def to_place(self, place: RowPlace) -> None:
        self.to(partial(goals.at, self._outline.root, place), "That row is gone.")

    def to_step(self, step: int, rank: int, module: str | None = None) -> None:
        def goal() -> TreeRow | None:
            row = goals.at(self._outline.root, RowPlace(rank, step))
            return goals.layer(row, module) if module else goals.landing(row)

        several = len(self._outline.trees.comparison.ranks) > 1
        self.to(goal, f"There is no step {step}{f' on rank {rank}' * several}.")

    def to_origin(self) -> None:
        comparison = self._outline.trees.comparison
        if first := comparison.summary.first:
            at_origin = next((row for row in self._outline.root.children if row.holds_origin), None)
            usual = at_origin.place.rank if at_origin else comparison.ranks[0]
            has_rank = first.rank in comparison.ranks
            self.to_step(first.step, first.rank if first.rank is not None and has_rank else usual)
        else:
            self._footer.say("There is no origin: no divergence was found.")

    def to_divergence(self, forward: bool) -> None:
        failure = f"Nothing diverges {'after' if forward else 'before'} this row."
        self.to(lambda: goals.divergence(self._outline.cursor, forward), failure, is_far=False)

    def to_differing_step(self, forward: bool) -> None:
        failure = f"No {'later' if forward else 'earlier'} step differs."
        outline = self._outline
        self.to(lambda: goals.landing(goals.differing_step(outline.cursor, forward)), failure)
        self._moves.perform(partial(self._moves.read_ahead, forward))

    def to_next_rank(self) -> None:
        ranks = self._outline.trees.comparison.ranks

        def goal() -> TreeRow | None:
            here = self._outline.place
            others = sorted(ranks, key=lambda rank: rank <= here.rank)[:-1]
            rows = (goals.at(self._outline.root, RowPlace(rank, here.step)) for rank in others)
            return goals.landing(next(filter(None, rows), None))

        self.to(goal, "No other rank has this step." if ranks[1:] else "There is only one rank.")

    def back(self) -> None:
        failure = "There is no earlier jump to go back from."
        self._moves.perform(lambda: self._show_jump(self._outline.jump_back(), failure))

    def ask_for_step(self, text: str = "", problem: str = "") -> None:
        def accept(typed: str) -> None:
            if match := _STEP_AND_RANK.fullmatch(re.sub("[,_]", "", typed).strip()):
                self.to_step(int(match[1]), int(match[2] or self._outline.place.rank))
            elif typed.strip():
                rank = ", and a rank if you like" if several else ""
                self.ask_for_step(typed, f"Type a step's number{rank}.")

        several = len(self._outline.trees.comparison.ranks) > 1
        keys = [("Enter", "go"), ("Esc", "cancel")]
        label = "Go to step [rank]: " if several else "Go to step: "
        self._footer.ask(Prompt(label, accept, keys, Span(problem, Tone.BAD), text))

    def to_producer(self, ask: bool = False) -> None:
        def choose() -> None:
            node = record_at(self._outline.cursor)
            inputs = inputs_of(node.pair)[:_MOST_CHOICES] if node else []
            if not inputs:
                self._footer.say("This row has no tensor as an input.")
            elif ask and inputs[1:]:
                self._ask_for_input(inputs)
            else:
                self._follow(inputs[0])

        self._moves.perform(choose)

    def _ask_for_input(self, inputs: list[InputTensor]) -> None:
        numbered = {str(number): each for number, each in enumerate(inputs, 1)}
        names = "  ".join(f"`{key}` {each.name}" for key, each in numbered.items())
        shortcuts: dict[str, Callable[[], None]] = {
            key: partial(self._moves.perform, partial(self._follow, each))
            for key, each in numbered.items()
        }
        keys = [(f"1-{len(inputs)}", "choose"), ("Esc", "cancel")]
        self._footer.ask(Prompt("Which input? ", None, keys, Span(names), "", shortcuts))

    def _follow(self, tensor: InputTensor) -> None:
        step = goals.step_of(self._outline.cursor)
        if step is None or step.node is None:
            return
        place, trees = step.place, self._outline.trees
        path = path_of(tensor.producer, step.node) if tensor.producer else None
        how = (
            "probably came from here: the digest is the same" if path is None else "came from here"
        )
        path = path or first_with_digest(tensor.value, step.node)
        before = goals.at(self._outline.root, place._replace(step=place.step - 1))
        if path is None and before and before.status is not Status.UNREADABLE:
            place = before.place
            path = first_with_digest(tensor.value, trees.get(place.step, place.rank))
        goal = goals.at(self._outline.root, place._replace(path=path)) if path else None
        failure = f"The trace does not show where {tensor.name} was made."
        self._show_jump(self._outline.jump(goal), failure)
        if goal:
            self._footer.say(f"{tensor.name} {how}. Backspace goes back.", Tone.PLAIN)

    def _show_jump(self, found: bool, failure: str, *, is_far: bool = True) -> None:
        if found:
            self._tree.screen.set_focus(self._tree)
            self._tree.follow_cursor(jumped=is_far)
        else:
            self._footer.say(failure)
