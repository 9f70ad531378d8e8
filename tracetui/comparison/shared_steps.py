"""The steps that two indexes have in common. With millions of rows, neither is copied."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from tracetui.store.encoding.hashes import StepHashes
from tracetui.store.reading.reader import RankTrace
from tracetui.trace.records import Level, Step
from tracetui.trace.selections import Window

from .step.events import broke_off

Selection = slice | NDArray[np.intp]
NO_STATE = np.uint64(StepHashes().values()[1])


def select(steps: NDArray[np.int64], wanted: NDArray[np.bool_]) -> NDArray[np.int64]:
    """`steps[wanted]`, as a view in the usual case, where at most the last step is left out."""
    count = np.count_nonzero(wanted)
    is_prefix = count == len(steps) or (count == len(steps) - 1 and not wanted[-1])
    return steps[:count] if is_prefix else steps[wanted]


class IndexRows(NamedTuple):
    """One side's index rows inside a window."""

    rows: NDArray[np.void]  # a view, in the trace's own numbering
    offset: int  # added to those numbers, it gives A's

    @property
    def steps(self) -> NDArray[np.int64]:
        steps: NDArray[np.int64] = self.rows["step"]
        return steps + self.offset if self.offset else steps

    @property
    def complete_steps(self) -> NDArray[np.int64]:
        return select(self.steps, self.rows["complete"])

    @property
    def span(self) -> range | None:
        """The steps, unless there is a hole among them."""
        if not len(self.rows):
            return range(0)
        first, last = (int(self.rows["step"][at]) + self.offset for at in (0, -1))
        return range(first, last + 1) if last - first + 1 == len(self.rows) else None


def leaves_state_unread(trace: RankTrace) -> bool:
    """Not so in inference, which holds its state only at the end in any case."""
    states = trace.index["state"]
    return bool(trace.header.every and (states[: max(len(states) - 2, 1)] != NO_STATE).any())


def held_by(trace: RankTrace, window: Window | None, offset: int = 0) -> IndexRows:
    if window is None:
        return IndexRows(trace.index, offset)
    steps = cast(Sequence[int], trace.index["step"])
    stop = None if window[1] is None else bisect_left(steps, window[1] - offset)
    return IndexRows(trace.index[bisect_left(steps, window[0] - offset) : stop], offset)


class SharedSteps:
    """The steps that both runs hold and that can be compared, in A's numbering."""

    def __init__(self, a: RankTrace, b: RankTrace, offset: int, window: Window | None) -> None:
        self.a, self.b = held_by(a, window), held_by(b, window, offset)
        self._in_a, self._in_b = _intersect(self.a, self.b)
        ours, theirs = self.columns("complete")
        # A finished run's closing eval is not the start of the other run's next step.
        comparable = ~(ours | theirs) | ((ours | broke_off(a)) & (theirs | broke_off(b)))
        if not comparable.all():
            self._in_a, self._in_b = (_keep(each, comparable) for each in (self._in_a, self._in_b))
        self.numbers: NDArray[np.int64] = self.columns("step")[0]
        self.levels: NDArray[np.uint8] = np.minimum(*self.columns("level"))
        self.complete: NDArray[np.bool_] = np.logical_and(*self.columns("complete"))
        # Where neither side's state was left unread by --every.
        self.with_state: NDArray[np.bool_] = np.broadcast_to(True, len(self.numbers))
        if leaves_state_unread(a) or leaves_state_unread(b):
            self.with_state = np.logical_and(*(each != NO_STATE for each in self.columns("state")))
        self._traces = a, b
        # With which the closing records are compared, if both runs have them and end there.
        self.closing_step: int | None = None
        last_a, last_b = a.last_step, b.last_step
        if len(self.numbers) and last_a is not None and last_b == last_a - offset:
            has_end = window is None or window[1] is None or window[1] > last_a + 1
            if has_end and a.closing_row is not None and b.closing_row is not None:
                self.closing_step = int(self.numbers[-1])

    @property
    def closings_are_equal(self) -> bool:
        rows = [trace.closing_row for trace in self._traces]
        return len({None if row is None else row["rollups"][Level.STEP] for row in rows}) == 1

    def closings(self) -> tuple[Step, Step] | None:
        """None if one is damaged, which its trace then says."""
        a, b = (trace.closing() for trace in self._traces)
        return None if a is None or b is None else (a, b)

    def columns(self, name: str) -> tuple[NDArray[Any], NDArray[Any]]:
        return self.a.rows[name][self._in_a], self.b.rows[name][self._in_b]

    def same(self, name: str) -> NDArray[np.bool_]:
        return np.asarray(np.equal(*self.columns(name)))

    def proven_equal(self) -> NDArray[np.bool_]:
        """Which steps have equal hashes, at the closest level that both sides have."""
        ours, theirs = self.columns("rollups")
        equal = np.zeros(len(self.numbers), np.bool_)
        for level in range(self.levels.min(initial=255), int(self.levels.max(initial=0)) + 1):
            equal |= (self.levels == level) & (ours[:, level] == theirs[:, level])
        return equal

    def position(self, number: int) -> int | None:
        at = bisect_left(cast(Sequence[int], self.numbers), number)
        return at if at < len(self.numbers) and self.numbers[at] == number else None


def _intersect(a: IndexRows, b: IndexRows) -> tuple[Selection, Selection]:
    ours, theirs = a.span, b.span
    if ours is None or theirs is None:
        return np.intersect1d(a.steps, b.steps, assume_unique=True, return_indices=True)[1:]
    start, stop = max(ours.start, theirs.start), min(ours.stop, theirs.stop)
    if start >= stop:
        return slice(0, 0), slice(0, 0)
    in_a, in_b = (slice(start - each.start, stop - each.start) for each in (ours, theirs))
    return in_a, in_b


def _keep(selection: Selection, wanted: NDArray[np.bool_]) -> Selection:
    if not isinstance(selection, slice):
        return selection[wanted]
    if wanted[:-1].all():
        return slice(selection.start, selection.stop - 1)
    return np.flatnonzero(wanted) + int(selection.start)
