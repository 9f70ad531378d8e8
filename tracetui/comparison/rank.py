"""Compares one rank of A with the same rank of B, decoding only the steps that may differ."""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from functools import partial

import numpy as np
from numpy.typing import NDArray

from tracetui.store.progress import Progress, silent
from tracetui.store.reading.reader import RankTrace
from tracetui.trace.errors import DamagedStep
from tracetui.trace.records import Kind, Phase, Step
from tracetui.trace.selections import Window

from .coverage.sampling import count_equal_steps
from .coverage.tally import Tally
from .notes import Notes, differ_in_context_alone
from .patterns import MOST_PATTERNS, DifferingStep, VerdictCache, are_plainly_equal, slot_pattern
from .result import Status, Stretch, status_code, stretches_of
from .shared_steps import NO_STATE, SharedSteps, select
from .step.collectives import (
    differing_collectives,
    site,
)
from .step.events import is_end_state, is_loss_only
from .step.judgement import StepDiff
from .step.preparation import diff_steps
from .step.renaming import Renaming

# Steps proven equal are decoded only for their notes, and only this far.
STEPS_READ_FOR_NOTES = 50
RECORDS_READ_FOR_NOTES = 20_000
STEPS_READ_AFTER_HEALING = 200
_BEYOND_THE_STATE = frozenset({Kind.BATCH, Kind.MARK, Kind.FINAL, Kind.SAVE})


def undoes(diff: StepDiff, following: StepDiff) -> bool:
    """Whether other weights were loaded for an eval pass, and put back before training went on."""
    has_eval = any(p.record.kind is Kind.INPUT and not p.is_shared for p in following.pairs)
    return diff.only_ends_differently and has_eval and following.first is None


def only_starts_differently(diff: StepDiff) -> bool:
    return all(pair.record.phase is Phase.INIT for pair in diff.counted)


class RankDiff:
    """The status of every step that one rank has in both runs, and its first differences.

    Only a `thorough` rank is read for notes and keeps its steps: there may be thousands of ranks.
    """

    def __init__(
        self,
        a: RankTrace,
        b: RankTrace,
        offset: int,
        window: Window | None,
        ignore: Sequence[str],
        notes: Notes,
        tally: Tally,
        verdict_cache: VerdictCache,
        *,
        thorough: bool = True,
        progress: Progress = silent,
    ) -> None:
        self.a, self.b, self.offset = a, b, offset
        self.shared = SharedSteps(a, b, offset, window)
        self.common, self.levels = self.shared.numbers, self.shared.levels
        self.complete = self.shared.complete
        self.first_difference: DifferingStep | None = None
        self.lasting_difference: DifferingStep | None = None
        self._ignore, self._notes, self._thorough = ignore, notes, thorough
        self._cache, self._patterns = verdict_cache.differing, verdict_cache.equal
        self._tally, self.renaming = tally, Renaming()
        self._codes = np.full(len(self.common), status_code(Status.EQUAL))
        self._kept: dict[int, StepDiff] = {}
        self._undone: set[int] = set()
        self._healed: set[int] = set()
        self._fetched_ahead: set[int] = set()
        self._unequal_steps_read = self._steps_judged = 0
        equal = self.shared.proven_equal()
        if self.shared.closing_step is not None and not self.shared.closings_are_equal:
            equal[-1] = False
        self.has_proof = self._start_is_proven(equal)
        self._walk(equal, progress)
        self._check_equal_steps(equal)
        if thorough:
            self._read_for_notes(equal)
        damaged = count_equal_steps(tally, a, self.shared, equal, thorough=thorough)
        self._codes[damaged] = status_code(Status.UNREADABLE)
        tally.end_rank()

    @property
    def first(self) -> StepDiff | None:
        return self.step(self.first_difference.step) if self.first_difference else None

    @property
    def compared(self) -> NDArray[np.int64]:
        """The complete steps that both sides hold, and that could be read."""
        return select(self.common, self.complete & (self._codes != status_code(Status.UNREADABLE)))

    @property
    def is_resumed(self) -> bool:
        """Whether the two share steps, and one starts later than the other."""
        return bool(len(self.common)) and len(set(self.starts)) > 1

    @property
    def both_ran_before(self) -> bool:
        """Whether both hold steps before the first one compared, as under --steps."""
        return bool(len(self.common)) and max(self.starts) < int(self.common[0])

    @property
    def starts(self) -> tuple[int, int]:
        return int(self.a.index["step"][0]), int(self.b.index["step"][0]) + self.offset

    def has_hole_before(self, step: int) -> bool:
        return int(np.count_nonzero(self.compared < step)) < step - int(self.common[0])

    def is_loss_only(self, step: int) -> bool:
        return is_loss_only(*self._read(step))

    def relabel(self, step: int, status: Status) -> None:
        """What a step is on this rank can depend on the other ranks."""
        if (at := self.shared.position(step)) is not None:
            self._codes[at] = status_code(status)

    def _walk(self, equal: NDArray[np.bool_], progress: Progress) -> None:
        suspect = ~equal
        if len(suspect) and not self.has_proof:
            suspect[0] = True  # it shows that the two have something in common, and how they began
        same_state = self.shared.same("state") & self.shared.with_state
        # Up to the first difference that lasts. After many that healed, equal state means healed.
        rest = self._examine_in_turn(np.flatnonzero(suspect), progress)
        if self.lasting_difference is None:
            self._codes[rest[same_state[rest]]] = status_code(Status.HEALED)
            rest = self._examine_in_turn(rest[~same_state[rest]], progress, unbounded=True)
        # After it, only a step that ends with equal state can be anything but downstream.
        self._codes[rest] = status_code(Status.DOWNSTREAM)
        self._examine_in_turn(rest[same_state[rest]], progress)

    def _examine_in_turn(
        self, positions: NDArray[np.intp], progress: Progress, *, unbounded: bool = False
    ) -> NDArray[np.intp]:
        """Until the origin, or until enough steps have differed. Returns the positions left."""
        for done, at in enumerate(map(int, positions)):
            is_enough = self._unequal_steps_read >= STEPS_READ_AFTER_HEALING
            if is_enough and self.first_difference is not None and not unbounded:
                return positions[done:]
            progress(at, len(self.common))
            status = self._examine(int(self.common[at]))
            self._codes[at] = status_code(status)
            self._unequal_steps_read += status is not Status.EQUAL
            if status is Status.ORIGIN:
                return positions[done + 1 :]
        return positions[:0]

    def _start_is_proven(self, equal: NDArray[np.bool_]) -> bool:
        if not len(equal) or not equal[0] or self.is_resumed or self.both_ran_before:
            return False
        states = self.shared.columns("state")[0]
        # State that changes was read, so the equal hashes cover something.
        return len({int(states[0]), int(states[(len(states) - 1) // 2 or -1]), int(NO_STATE)}) == 3

    def _check_equal_steps(self, equal: NDArray[np.bool_]) -> None:
        for at in range(1, min(len(equal), STEPS_READ_FOR_NOTES)):
            if equal[at] and not self.has_proof:
                self._codes[at] = status_code(self._examine(int(self.common[at])))
        # The index alone would prove these equal, but known damage is shown as that.
        for at in np.flatnonzero(equal).tolist() if self.a.damage or self.b.damage else ():
            try:
                self._read(int(self.common[at]))
            except DamagedStep:
                self._codes[at] = status_code(Status.UNREADABLE)

    def _read_for_notes(self, equal: NDArray[np.bool_]) -> None:
        noteworthy = equal & ~self.shared.same("everything")
        if self.lasting_difference is not None:
            noteworthy &= self.common < self.lasting_difference.step
        records = 0
        for at in np.flatnonzero(noteworthy)[:STEPS_READ_FOR_NOTES].tolist():
            number = int(self.common[at])
            with suppress(DamagedStep):
                if not differ_in_context_alone(*self._read(number)):
                    diff = self.step(number)
                    self._notes.add(diff)
                    records += len(diff.pairs)
            if records > RECORDS_READ_FOR_NOTES:
                break

    def _examine(self, number: int) -> Status:
        try:
            found = self._judge(number)
        except DamagedStep:
            return Status.UNREADABLE
        if found is None:
            return Status.EQUAL
        self.has_proof = True
        self.first_difference = self.first_difference or found
        if found.healed:
            return Status.HEALED
        if self.lasting_difference is not None:
            return Status.DOWNSTREAM
        self.lasting_difference = found
        return Status.ORIGIN

    def _judge(self, number: int) -> DifferingStep | None:
        steps = self._read(number)
        is_special = number in (self.common[0], self.shared.closing_step)
        pattern = None if self._thorough or is_special else slot_pattern(*steps)
        if pattern in self._cache:
            return self._cache[pattern][0]
        if not is_special and self._may_pass_over(number) and self._is_plainly_equal(*steps):
            return None
        diff = self.step(number)
        self._steps_judged += 1
        if diff.first is None and self._feeds_next_step(diff):
            self._fetched_ahead.add(number)
            diff.count_batch_fetched_ahead()
        elif diff.first is None and not diff.waived and self._may_pass_over(number):
            self._patterns.learn(*steps, diff)
        if self.lasting_difference is None and diff.first and self._is_undone(diff):
            self._undone.add(number)
            diff.discount()
        elif diff.first and is_loss_only(*steps) and self._heals(diff):
            if only_starts_differently(diff):
                self._undone.add(number)
                diff.discount()
            else:
                self._healed.add(number)
                diff.healed = True
        self.has_proof = self.has_proof or diff.has_proof
        self._tally.add(number, diff.pairs, whole=diff.whole)
        if self.lasting_difference is None and (self._thorough or diff.waived):
            self._notes.add(diff)
        if diff.first is None:
            return None
        is_origin = not (diff.healed or self.lasting_difference)
        if self._thorough and (is_origin or self.first_difference is None):
            self._kept[number] = diff
        found = DifferingStep.of(diff, diff.first)
        # These two cases are judged by the rank's neighbouring steps as well.
        kinds = (pair.record.kind for pair in differing_collectives(diff.pairs))
        is_self_contained = not diff.only_ends_differently and Kind.COLLECTIVE not in kinds
        if pattern is not None and is_self_contained and len(self._cache) < MOST_PATTERNS:
            self._cache[pattern] = found, steps[0].records
        return found

    def _is_plainly_equal(self, a: Step, b: Step) -> bool:
        has_every = self.a.header.every or self.b.header.every
        return self._patterns.proves_equal(a, b) or bool(has_every and are_plainly_equal(a, b))

    def _heals(self, diff: StepDiff) -> bool:
        """Of a loss-only step, which cannot show that by itself."""
        is_result = any(pair.record.kind in _BEYOND_THE_STATE for pair in diff.counted)
        return diff.whole and not is_result and self.next_state_is_equal(diff.number)

    def next_state_is_equal(self, step: int) -> bool:
        """The first that both runs read, from the end of this step on."""
        at = self.shared.position(step) or 0
        following = at + int(self.shared.with_state[at:].argmax())
        with suppress(DamagedStep):
            diff = self._decode(int(self.common[following]))
            ends = [pair for pair in diff.pairs if pair.is_shared and is_end_state(pair.record)]
            return bool(ends) and not any(pair in diff.counted for pair in ends)
        return False

    def _may_pass_over(self, number: int) -> bool:
        """The first steps are needed for their notes, and the last for the coverage."""
        enough = STEPS_READ_FOR_NOTES if self._thorough else 1
        return self._steps_judged >= enough and number not in self.common[-2:]

    def _feeds_next_step(self, diff: StepDiff) -> bool:
        if self.shared.position(diff.number + 1) is None:
            return False
        if diff.fetched_ahead(is_first=diff.number == max(self.starts)):
            with suppress(DamagedStep):
                return self._decode(diff.number + 1).may_be_fed_from_outside
        return False

    def _is_undone(self, diff: StepDiff) -> bool:
        following = self.shared.position(diff.number + 1)
        if not diff.only_ends_differently or following is None or not self.complete[following]:
            return False
        with suppress(DamagedStep):
            return undoes(diff, self.step(diff.number + 1))
        return False

    def step(self, number: int) -> StepDiff:
        if number in self._kept:
            return self._kept[number]
        diff = self._decode(number)
        if number in self._undone:
            diff.discount()
        diff.healed |= number in self._healed
        if number in self._fetched_ahead:
            diff.count_batch_fetched_ahead()
        diff.follow_collectives(partial(self._harmless_collectives, number - 1))
        return diff

    def _harmless_collectives(self, number: int) -> set[Hashable]:
        """Those that differed in a step in which training did not."""
        with suppress(KeyError, DamagedStep):
            if (diff := self._decode(number)).first is None:
                return {site(pair.record) for pair in differing_collectives(diff.pairs)}
        return set()

    def _read(self, number: int) -> tuple[Step, Step]:
        return self.a.read(number), self.b.read(number - self.offset)

    def _decode(self, number: int) -> StepDiff:
        (step_a, step_b), is_first = self._read(number), number in self.common[:1]
        closings = self.shared.closings() if number == self.shared.closing_step else None
        given = self.a, step_a, self.b, step_b, self._ignore
        return diff_steps(*given, is_first=is_first, renaming=self.renaming, closings=closings)

    def mark_unchecked(self) -> None:
        """Tell apart the equal loss-only steps that no equal state follows."""
        if (with_state := self.shared.with_state).all():
            return
        is_equal = self._codes == status_code(Status.EQUAL)
        ends_equal = (is_equal | (self._codes == status_code(Status.HEALED)))[with_state]
        is_proven = np.append(ends_equal, False)[np.cumsum(with_state) - with_state]
        self._codes[is_equal & ~is_proven] = status_code(Status.UNCHECKED)

    def stretches(self) -> tuple[Stretch, ...]:
        ours, theirs = self.shared.a, self.shared.b
        if len(self.common) == len(ours.rows) == len(theirs.rows):
            return stretches_of(self.common, self._codes)
        in_b_alone = theirs.steps[~np.isin(theirs.steps, ours.steps)]
        steps = np.sort(np.concatenate([ours.steps, in_b_alone]), kind="stable")
        in_a = np.isin(steps, ours.complete_steps) | ~np.isin(steps, theirs.steps)
        codes = np.where(in_a, status_code(Status.ONLY_A), status_code(Status.ONLY_B))
        codes[np.searchsorted(steps, self.common)] = self._codes
        return stretches_of(steps, codes)
