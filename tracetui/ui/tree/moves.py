"""The cursor's moves, made in the order of their keys while steps are decoded in the background."""

from collections import deque
from collections.abc import Callable
from functools import partial

from tracetui.report.views.following import OnProgress
from tracetui.report.views.search import RowPlace

from ..tasks import Task, Tasks
from . import goals
from .decoded import UndecodedError
from .outline import Outline
from .widget import Move


class Moves:
    def __init__(self, outline: Outline, tasks: Tasks, on_moved: Callable[[], None]) -> None:
        self._outline, self._tasks, self._on_moved = outline, tasks, on_moved
        self._waiting: deque[Move] = deque()

    def perform(self, move: Move) -> None:
        self._waiting.append(move)
        if Task.DECODE not in self._tasks:
            self._go_on()

    def cancel(self) -> None:
        self._waiting.clear()
        self._tasks.cancel(Task.DECODE)

    def read_ahead(self, forward: bool) -> None:
        """Decode the step that one more `}` or `{` leads to, so that it is there when asked for."""
        if step := goals.differing_step(goals.step_of(self._outline.cursor), forward):
            self._tasks.start(Task.READ_AHEAD, partial(self._decode, step.place), lambda _: None)

    def _go_on(self, decoded: object = None) -> None:
        while self._waiting:
            move = self._waiting.popleft()
            try:
                move()
            except UndecodedError as lack:
                self._waiting.appendleft(move)
                work = partial(self._decode, RowPlace(lack.rank, lack.step))
                self._tasks.start(Task.DECODE, work, self._go_on)
                return
            self._on_moved()

    def _decode(self, place: RowPlace, report: OnProgress) -> None:
        report(f"Decoding step {place.step}", 0, 0)
        self._outline.trees.decode(place.step, place.rank)
