"""The keys that take the cursor far: to a divergence, a step, a rank, a producer."""

import re
from collections.abc import Callable
from functools import partial

from tracetui.comparison.result import Status
from tracetui.report.lines import Span, Tone
from tracetui.report.views.search import (
    InputTensor,
    RowPlace,
    first_with_digest,
    inputs_of,
    path_of,
)

from ..footer import Footer
from ..pane.details import record_at
from ..prompt import Prompt
from . import goals
from .entries import Entry
from .moves import Moves
from .widget import StepTree

_MOST_CHOICES = 9


class Jumps:
    def __init__(self, tree: StepTree, moves: Moves, footer: Footer) -> None:
        self._tree, self._outline, self._moves, self._footer = tree, tree.outline, moves, footer

    def to(self, goal: Callable[[], Entry | None], otherwise: str, *, is_far: bool = True) -> None:
        def move() -> None:
            step = self._outline.place[:2]
            found = self._outline.jump(goal())
            self._land(found, otherwise, is_far=is_far or self._outline.place[:2] != step)

        self._moves.perform(move)

    def to_place(self, place: RowPlace) -> None:
        self.to(partial(goals.at, self._outline.root, place), "That row is gone.")

    def to_step(self, step: int, rank: int, module: str | None = None) -> None:
        def goal() -> Entry | None:
            row = goals.at(self._outline.root, RowPlace(rank, step))
            return goals.layer(row, module) if module else goals.landing(row)

        several = len(self._outline.trees.comparison.ranks) > 1
        self.to(goal, f"There is no step {step}{f' on rank {rank}' * several}.")

    def to_origin(self) -> None:
        comparison = self._outline.trees.comparison
        if first := comparison.summary.first:
            grave = next((row for row in self._outline.root.children if row.holds_origin), None)
            usual = grave.place.rank if grave else comparison.ranks[0]
            has_rank = first.rank in comparison.ranks
            self.to_step(first.step, first.rank if first.rank is not None and has_rank else usual)
        else:
            self._footer.say("There is no origin: no divergence was found.")

    def to_divergence(self, forward: bool) -> None:
        otherwise = f"Nothing diverges {'after' if forward else 'before'} this row."
        self.to(lambda: goals.divergence(self._outline.cursor, forward), otherwise, is_far=False)

    def to_differing_step(self, forward: bool) -> None:
        otherwise = f"No {'later' if forward else 'earlier'} step differs."
        self.to(
            lambda: goals.landing(goals.differing_step(self._outline.cursor, forward)), otherwise
        )
        self._moves.perform(partial(self._moves.read_ahead, forward))

    def to_next_rank(self) -> None:
        ranks = self._outline.trees.comparison.ranks

        def goal() -> Entry | None:
            here = self._outline.place
            others = sorted(ranks, key=lambda rank: rank <= here.rank)[:-1]
            rows = (goals.at(self._outline.root, RowPlace(rank, here.step)) for rank in others)
            return goals.landing(next(filter(None, rows), None))

        self.to(goal, "No other rank has this step." if ranks[1:] else "There is only one rank.")

    def back(self) -> None:
        otherwise = "There is no earlier jump to go back from."
        self._moves.perform(lambda: self._land(self._outline.jump_back(), otherwise))

    def ask_for_step(self, text: str = "", problem: str = "") -> None:
        def accept(typed: str) -> None:
            match = re.fullmatch(
                r"([0-9]{1,18})(?: +([0-9]{1,9}))?", re.sub("[,_]", "", typed).strip()
            )
            if match:
                self.to_step(int(match[1]), int(match[2] or self._outline.place.rank))
            elif typed.strip():
                self.ask_for_step(
                    typed, f"Type a step's number{', and a rank if you like' * several}."
                )

        several = len(self._outline.trees.comparison.ranks) > 1
        keys = [("Enter", "go"), ("Esc", "cancel")]
        label = "Go to step [rank]: " if several else "Go to step: "
        self._footer.ask(Prompt(label, accept, keys, Span(problem, Tone.BAD), text))

    def to_producer(self, *, ask: bool) -> None:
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

    def _follow(self, input: InputTensor) -> None:
        step = goals.step_of(self._outline.cursor)
        if step is None or step.node is None:
            return
        place, trees = step.place, self._outline.trees
        path = path_of(input.producer, step.node) if input.producer else None
        is_linked = path is not None
        path = path or first_with_digest(input.value, step.node)
        before = goals.at(self._outline.root, place._replace(step=place.step - 1))
        if path is None and before and before.status is not Status.UNREADABLE:
            place = before.place
            path = first_with_digest(input.value, trees.get(place.step, place.rank))
        goal = goals.at(self._outline.root, place._replace(path=path)) if path else None
        self._land(
            self._outline.jump(goal), f"The trace does not show where {input.name} was made."
        )
        if goal:
            how = (
                "came from here" if is_linked else "probably came from here: the digest is the same"
            )
            self._footer.say(f"{input.name} {how}. Backspace goes back.", Tone.PLAIN)

    def _land(self, found: bool, otherwise: str, *, is_far: bool = True) -> None:
        if found:
            self._tree.screen.set_focus(self._tree)
            self._tree.follow_cursor(jumped=is_far)
        else:
            self._footer.say(otherwise)
