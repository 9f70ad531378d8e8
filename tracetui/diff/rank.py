"""Compare one rank of A with the same rank of B, decoding only the steps that may differ."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tracetui.store.errors import DamagedStep
from tracetui.store.metadata import EndKind
from tracetui.store.reader import RankTrace
from tracetui.store.records import Kind, Level, Phase, Record, Step
from tracetui.store.window import Window, name_matches

from .events import Event, as_starting_state, events_of
from .notes import Notes
from .result import Status, Stretch
from .step import StepDiff

# Steps proven equal are decoded only for their notes, and only this far.
STEPS_READ_FOR_NOTES = 50
RECORDS_READ_FOR_NOTES = 50_000
STEPS_READ_AFTER_HEALING = 200

_STATUSES = list(Status)


def steps_of(trace: RankTrace, window: Window | None, offset: int = 0) -> NDArray[np.void]:
    """The index rows inside the window, in A's numbering."""
    rows = trace.index.copy()
    rows["step"] += offset
    if window is not None:
        rows = rows[rows["step"] >= window[0]]
        rows = rows if window[1] is None else rows[rows["step"] < window[1]]
    return rows


def fold(steps: NDArray[np.int64], codes: NDArray[np.int64]) -> tuple[Stretch, ...]:
    if not len(steps):
        return ()
    cuts = np.flatnonzero((np.diff(steps) != 1) | (np.diff(codes) != 0)) + 1
    starts, ends = [0, *cuts.tolist()], [*cuts.tolist(), len(steps)]
    return tuple(
        Stretch(int(steps[start]), int(steps[end - 1]) + 1, _STATUSES[codes[start]])
        for start, end in zip(starts, ends, strict=True)
    )


def code(status: Status) -> int:
    return _STATUSES.index(status)


class RankDiff:
    def __init__(
        self,
        a: RankTrace,
        b: RankTrace,
        offset: int,
        window: Window | None,
        ignore: Sequence[str],
        notes: Notes,
    ) -> None:
        self.a, self.b, self.offset = a, b, offset
        self._ignore = ignore
        self._only = [trace.header.only for trace in (a, b) if trace.header.only]
        self.rows_a, self.rows_b = steps_of(a, window), steps_of(b, window, offset)
        common, in_a, in_b = np.intersect1d(
            self.rows_a["step"], self.rows_b["step"], return_indices=True
        )
        ours, theirs = self.rows_a[in_a], self.rows_b[in_b]
        # A finished run's closing eval is not the start of the other run's next step.
        comparable = ~(ours["complete"] | theirs["complete"]) | (
            (ours["complete"] | _broke_off(a)) & (theirs["complete"] | _broke_off(b))
        )
        self.common: NDArray[np.int64] = common[comparable]
        self._ours, self._theirs = ours[comparable], theirs[comparable]
        self.levels = np.minimum(self._ours["level"], self._theirs["level"])
        self.complete = self._ours["complete"] & self._theirs["complete"]
        self._codes = np.full(len(self.common), code(Status.EQUAL))
        self.first: StepDiff | None = None
        self.lasting: StepDiff | None = None
        self.has_proof = False
        self._undone: set[int] = set()
        self._walk(notes)

    @property
    def compared(self) -> NDArray[np.int64]:
        """The complete steps that both sides hold, and that could be read."""
        steps: NDArray[np.int64] = self.common[
            self.complete & (self._codes != code(Status.UNREADABLE))
        ]
        return steps

    def has_hole_before(self, step: int) -> bool:
        return int(np.count_nonzero(self.compared < step)) < step - int(self.common[0])

    def _walk(self, notes: Notes) -> None:
        rows = np.arange(len(self.common))
        ours, theirs = self._ours, self._theirs
        equal = ours["rollups"][rows, self.levels] == theirs["rollups"][rows, self.levels]
        same_state = ours["state"] == theirs["state"]
        # The first step shows that the two have something in common, and how they started.
        suspects = sorted({*np.flatnonzero(~equal).tolist(), *rows[:1].tolist()})
        healed = 0
        for at in suspects:
            if self.lasting is not None and not same_state[at]:
                self._codes[at] = code(Status.DOWNSTREAM)
            elif healed >= STEPS_READ_AFTER_HEALING and same_state[at]:
                self._codes[at] = code(Status.HEALED if self.lasting is None else Status.DOWNSTREAM)
            else:
                self._codes[at] = code(self._examine(int(self.common[at]), notes))
                healed += self._codes[at] != code(Status.EQUAL)

        for at in np.flatnonzero(equal)[1:STEPS_READ_FOR_NOTES].tolist():
            if self.has_proof:
                break
            self._codes[at] = code(self._examine(int(self.common[at]), notes))

        # The index alone would prove these equal, but known damage is shown as that.
        for at in np.flatnonzero(equal).tolist() if self.a.damage or self.b.damage else ():
            if not self._can_read(int(self.common[at])):
                self._codes[at] = code(Status.UNREADABLE)

        noteworthy = equal & (ours["everything"] != theirs["everything"]) & (rows > 0)
        if self.lasting is not None:
            noteworthy &= self.common < self.lasting.number
        records = 0
        for at in np.flatnonzero(noteworthy)[:STEPS_READ_FOR_NOTES].tolist():
            try:
                diff = self.step(int(self.common[at]))
            except DamagedStep:
                continue
            notes.take(diff)
            records += len(diff.pairs)
            if records > RECORDS_READ_FOR_NOTES:
                break

    def _can_read(self, number: int) -> bool:
        try:
            self.a.read(number)
            self.b.read(number - self.offset)
        except DamagedStep:
            return False
        return True

    def _examine(self, number: int, notes: Notes) -> Status:
        try:
            diff = self.step(number)
        except DamagedStep:
            return Status.UNREADABLE
        if self.lasting is None and diff.first and self._is_undone(diff):
            self._undone.add(number)
            diff.set_aside()
        self.has_proof = self.has_proof or diff.has_proof
        if self.lasting is None:
            notes.take(diff)
        if diff.first is None:
            return Status.EQUAL
        self.first = self.first or diff
        if diff.healed:
            return Status.HEALED
        if self.lasting is not None:
            return Status.DOWNSTREAM
        self.lasting = diff
        return Status.ORIGIN

    def _is_undone(self, diff: StepDiff) -> bool:
        """Other weights were loaded for an eval pass, and put back before training went on."""
        following = diff.number + 1
        if not diff.only_ends_differently or following not in self.common[self.complete]:
            return False
        try:
            after = self.step(following)
        except DamagedStep:
            return False
        has_eval = any(p.record.kind is Kind.INPUT and not p.is_shared for p in after.pairs)
        return has_eval and after.first is None

    def step(self, number: int) -> StepDiff:
        a, b = self.a.read(number), self.b.read(number - self.offset)
        level = min(a.level, b.level)

        def shared(record: Record) -> bool:
            if record.level is Level.STEP:
                return True
            return record.level <= level and all(
                record.module is not None and name_matches(record.module, globs)
                for globs in self._only
            )

        ours, theirs = events_of(self.a, a, shared), events_of(self.b, b, shared)
        everything = number == self.common[0]
        ours, theirs = (
            _carried_in(self.a, a, ours, theirs, everything=everything) + ours,
            _carried_in(self.b, b, theirs, ours, everything=everything) + theirs,
        )
        whole = a.complete and b.complete
        diff = StepDiff(
            number, level, ours, theirs, whole=whole, only=self._only, ignore=self._ignore
        )
        if number in self._undone:
            diff.set_aside()
        return diff

    def stretches(self) -> tuple[Stretch, ...]:
        steps = np.union1d(self.rows_a["step"], self.rows_b["step"])
        in_a = np.isin(steps, self.rows_a["step"][self.rows_a["complete"]])
        in_a |= ~np.isin(steps, self.rows_b["step"])
        codes = np.where(in_a, code(Status.ONLY_A), code(Status.ONLY_B))
        codes[np.searchsorted(steps, self.common)] = self._codes
        return fold(steps, codes)


def _broke_off(trace: RankTrace) -> bool:
    return trace.ending is None or trace.ending.kind is EndKind.EXCEPTION


def _starting(events: list[Event]) -> set[tuple[Kind, str | None]]:
    return {(e.record.kind, e.record.model) for e in events if e.record.phase is Phase.INIT}


def _carried_in(
    trace: RankTrace, step: Step, own: list[Event], other: list[Event], *, everything: bool
) -> list[Event]:
    """Where the other run starts, this one's starting state is how its last step ended."""
    has = _starting(own)
    needed = _starting(other) - has
    if not (needed or everything):
        return []
    try:
        before = trace.read(step.number - 1)
    except (KeyError, DamagedStep):
        return []
    return [
        event
        for event in as_starting_state(trace, before)
        for key in [(event.record.kind, event.record.model)]
        if key in needed or (everything and key not in has)
    ]
