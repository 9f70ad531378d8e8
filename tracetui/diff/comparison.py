"""The entry point: compare two traces, or look at one."""

from collections.abc import Callable, Sequence

import numpy as np

from tracetui.store.errors import DamagedStep
from tracetui.store.metadata import Guarantee
from tracetui.store.reader import RankTrace
from tracetui.store.trace import Trace
from tracetui.store.window import Window

from .align import align
from .events import events_of
from .notes import Notes
from .rank import RankDiff, code, fold, steps_of
from .replays import disagreed, steps_caught
from .result import Node, NodeKind, Status, Stretch, Summary
from .resume import Resume, find_resume
from .step import StepDiff
from .summary import summarise, summarise_alone
from .tree import diff_tree, step_tree

Progress = Callable[[int, int], None]  # it may raise, to cancel


class Comparison:
    summary: Summary
    ranks: tuple[int, ...]

    def __init__(
        self,
        a: Trace,
        b: Trace | None = None,
        *,
        steps: Window | None = None,
        ignore: Sequence[str] = (),
        verify: bool = False,
        guarantee: Guarantee | None = None,
        progress: Progress = lambda done, total: None,
    ) -> None:
        self._a, self._b, self._window = a, b, steps
        self._stretches: dict[int, tuple[Stretch, ...]] = {}
        theirs = {} if b is None else b.ranks
        self.ranks = tuple(sorted({*a.ranks, *theirs}))
        for trace in [*a.ranks.values(), *theirs.values()] if verify else ():
            trace.verify()

        shared = [rank for rank in self.ranks if rank in a.ranks and rank in theirs]
        self._resume = find_resume(a.ranks[shared[0]], theirs[shared[0]]) if shared else Resume()
        notes = Notes()
        self._diffs = {
            rank: RankDiff(a.ranks[rank], theirs[rank], self._resume.offset, steps, ignore, notes)
            for rank in shared
        }
        if b is None:
            self.summary = summarise_alone(a, steps)
        else:
            self.summary = summarise(
                a, b, self._diffs, self._resume, steps, notes, ignore, guarantee or Guarantee.RERUN
            )

    def traces(self, rank: int) -> tuple[RankTrace | None, RankTrace | None]:
        """A's and B's. B's step number plus `summary.compared.offset` is A's."""
        return self._a.ranks.get(rank), self._b.ranks.get(rank) if self._b else None

    def step_diff(self, step: int, rank: int) -> StepDiff:
        """Raises KeyError unless both sides hold the step, and DamagedStep."""
        return self._diffs[rank].step(step)

    def stretches(self, rank: int) -> tuple[Stretch, ...]:
        """Every step of either side, in order, with runs of one status folded."""
        if rank not in self._stretches:
            self._stretches[rank] = self._fold(rank)
        return self._stretches[rank]

    def _fold(self, rank: int) -> tuple[Stretch, ...]:
        if rank in self._diffs:
            return self._diffs[rank].stretches()
        status = self._lone_status(is_a=rank in self._a.ranks)
        trace, offset = self._side(status, rank)
        steps = steps_of(trace, self._window, offset)["step"]
        is_origin = np.isin(steps, steps_caught(trace) if self._b is None else [])
        return fold(steps, np.where(is_origin, code(Status.ORIGIN), code(status)))

    def tree(self, step: int, rank: int) -> Node:
        """Decode one step. Damage gives an UNREADABLE node, never an exception."""
        status = next(
            each.status for each in self.stretches(rank) if each.start <= step < each.stop
        )
        try:
            if self._b is None or status in (Status.ONLY_A, Status.ONLY_B):
                return self._lone_tree(step, rank, status)
            diff = self._diffs[rank].step(step)
        except DamagedStep as error:
            facts = (("damage", str(error)),)
            return Node(NodeKind.STEP, f"step {step}", Status.UNREADABLE, facts=facts)
        return diff_tree(diff, is_downstream=status is Status.DOWNSTREAM)

    def _lone_status(self, *, is_a: bool) -> Status:
        if self._b is None:
            return Status.RECORDED
        return Status.ONLY_A if is_a else Status.ONLY_B

    def _side(self, status: Status, rank: int) -> tuple[RankTrace, int]:
        if status is Status.ONLY_B and self._b is not None:
            return self._b.ranks[rank], self._resume.offset
        return self._a.ranks[rank], 0

    def _lone_tree(self, number: int, rank: int, status: Status) -> Node:
        trace, offset = self._side(status, rank)
        step = trace.read(number - offset)
        events = events_of(trace, step)
        pairs = align([], events) if status is Status.ONLY_B else align(events, [])
        if status is not Status.ORIGIN:
            return step_tree(number, step.level, pairs, lambda _: status)
        return step_tree(
            number,
            step.level,
            pairs,
            lambda pair: Status.ORIGIN if disagreed(pair.record) else Status.RECORDED,
        )
