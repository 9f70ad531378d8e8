"""Which steps are read, and at which level: by the options, and by `tracetui level`."""

from collections.abc import Callable
from itertools import groupby, zip_longest
from typing import NamedTuple

from tracetui.job.level_requests import NamedSteps
from tracetui.trace.records import Level
from tracetui.trace.selections import Window, in_window

from ..options import Options


class LevelChange(NamedTuple):
    order: str  # where two cover a step the later one counts, whichever a rank learnt of first
    level: Level
    steps: Window
    is_named: bool  # by --steps, so that `--every` passes over none of them


class Schedule:
    """Its answers for a step do not change once that step may have begun."""

    def __init__(self, options: Options) -> None:
        self.options = self._given = options  # as `--ranks` leaves them to this rank
        first = options.first_step or 0
        self.latest = first  # the last step whose level is settled
        self.before_step: Callable[[int], None] = lambda step: None  # the last moment to `add`
        self._ends = first, None if options.max_steps is None else first + options.max_steps - 1
        self._changes: list[LevelChange] = []  # the latest first

    def take_rank(self, rank: int) -> None:
        self.options = self._given.on_rank(rank)

    def add(self, change: LevelChange) -> None:
        """From any one thread at a time."""
        self._changes = sorted([*self._changes, change], reverse=True)

    def level_at(self, step: int) -> Level:
        if step > self.latest:
            self.latest = step
            self.before_step(step)
        if self.is_loss_only(step):
            return Level.STEP
        change = self._change_at(step)
        return self.options.level_at(step) if change is None else change.level

    def is_loss_only(self, step: int) -> bool:
        """Whether `--every` leaves this step with its batch and its loss. All ranks agree."""
        every = self._given.every
        return bool(every and step % every) and step not in self._ends and not self._is_named(step)

    def reads_state(self, step: int) -> bool:
        """The state that named steps start from shows whether a difference is born in them."""
        return not self.is_loss_only(step) or self._is_named(step + 1)

    def named(self) -> list[NamedSteps]:
        """What is left of each `--steps`, of `record` and of the changes so far."""
        windows = [self._given.steps or (), *(change.steps for change in self._changes)]
        bounds = sorted({step for window in windows for step in window if step is not None})
        found = []
        parts = zip_longest(bounds, bounds[1:])
        for level, group in groupby(parts, lambda part: self._named_level(part[0])):
            if level is not None:
                run = list(group)
                found.append(NamedSteps(level, (run[0][0], run[-1][1])))
        return found

    def _named_level(self, step: int) -> Level | None:
        if not self._is_named(step):
            return None
        return change.level if (change := self._change_at(step)) else self._given.level

    def _change_at(self, step: int) -> LevelChange | None:
        for change in self._changes:
            if in_window(step, change.steps):
                return change
        return None

    def _is_named(self, step: int) -> bool:
        if (change := self._change_at(step)) is not None:
            return change.is_named
        return self._given.steps is not None and in_window(step, self._given.steps)
