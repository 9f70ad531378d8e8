"""Both runs' loss, recovered from its digest, and how long after the origin it first differs."""

import math
from bisect import bisect_right
from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

from tracetui.comparison.result import Status
from tracetui.comparison.step.events import Plans, Records
from tracetui.store.cache import Cache
from tracetui.trace.digest import recover
from tracetui.trace.records import Kind, Role, Slot, Step

from ..comparison import Comparison
from ..words import count
from .timeline import DIFFERING, StepStatuses, outputs_of, read_sides

# Steps are read one by one this far past the origin; further on, by bisection.
STEPS_SCANNED = 256
DIGESTS_SCANNED = 2_000_000
_CACHED_STEPS = 20_000


class StepLoss(NamedTuple):
    """One step's loss. With several backward passes: their sum, which the update follows."""

    a: float | None
    b: float | None
    gap: float | None  # None unless both are known; infinite beside a NaN
    differs: bool | None  # by the bits; None unless both sides hold a loss


class LossLag(NamedTuple):
    """How many steps after the origin the loss first differs."""

    origin_step: int
    loss_step: int | None  # the first step at which the loss differs
    examined: int  # differing steps whose loss was read
    exact: bool  # false if some step that could change the answer was not read
    rank: int | None = None  # whose loss, if there are several
    is_window: bool = False  # the origin may lie in unread steps before `origin_step`

    @property
    def sentence(self) -> str:
        loss = "The loss" if self.rank is None else f"Rank {self.rank}'s loss"
        if not self.examined:
            return "No loss was recorded in both runs after they diverge."
        if self.loss_step is None:
            steps = count(self.examined, "step")
            sample = "the" if self.exact else "a sample of"
            return f"{loss} is equal in {sample} {steps} in which other tensors differ."
        lag, step = count(self.loss_step - self.origin_step, "step"), self.loss_step
        if self.is_window:
            return f"{loss} first differs {'at' if self.exact else 'by'} step {step}."
        if step <= self.origin_step:
            return f"{loss} differs at once, at step {step}."
        if self.exact:
            return f"{loss} first differs {lag} after the origin, at step {step}."
        return f"{loss} first differs {lag} after the origin at most: by step {step}."


class Losses:
    """One rank's losses, read on demand. Thread-safe. Only `at` and `lag` decode steps."""

    def __init__(self, comparison: Comparison, rank: int) -> None:
        self._comparison, self._rank = comparison, rank
        self._slots = Plans(_loss_slots)
        self._cache: Cache[StepLoss] = Cache(_CACHED_STEPS)
        self._digests_read = 0  # in the largest step so far
        self._unread: set[int] = set()  # steps that a side lacks, or that are damaged

    def known(self, step: int) -> StepLoss | None:
        return self._cache.get(step)

    def at(self, step: int) -> StepLoss:
        return self.known(step) or self._cache.put(step, self._read(step))

    def lag(self, check: Callable[[], None] = lambda: None) -> LossLag | None:
        """The loss's lag, or None unless two runs differ on this rank. `check` may raise."""
        summary = self._comparison.summary
        every = self._comparison.stretches(self._rank)
        stretches = [each for each in every if each.status in DIFFERING]
        if summary.first is None or len(summary.runs) < 2 or summary.equivalence or not stretches:
            return None
        ends = list(accumulate(each.stop - each.start for each in stretches))
        seen: dict[int, bool | None] = {}

        def step(position: int) -> int:
            at = bisect_right(ends, position)
            return stretches[at].stop - (ends[at] - position)

        def differs(position: int) -> bool:
            check()
            seen[position] = self.at(step(position)).differs
            return bool(seen[position])

        differs(0)
        scan = min(STEPS_SCANNED, DIGESTS_SCANNED // max(1, self._digests_read))
        found = _first_true(differs, ends[-1], scan)
        origin_step, loss_step = summary.first.step, None if found is None else step(found)
        between = range(origin_step, every[-1].stop if loss_step is None else loss_step)
        damaged = StepStatuses(each for each in every if each.status is Status.UNREADABLE)
        exact = (
            all(position in seen for position in range(ends[-1] if found is None else found))
            and not any(step(position) in self._unread for position in seen)
            and damaged.column(between).status is None
        )
        examined = sum(each is not None for each in seen.values())
        rank = self._rank if len(self._comparison.ranks) > 1 else None
        return LossLag(origin_step, loss_step, examined, exact, rank, summary.first.is_window)

    def _read(self, number: int) -> StepLoss:
        if (found := self._comparison.result.equivalence) and self._comparison.measured:
            # Over all ranks, as each may hold another part of the batch.
            for _, ours, theirs in (each for each in found.losses if each.step == number):
                return StepLoss(ours, theirs, abs(ours - theirs), ours != theirs)
            return StepLoss(None, None, None, None)
        sides = read_sides(self._comparison, self._rank, number)
        self._digests_read = max(self._digests_read, *(len(s.digests) if s else 0 for s in sides))
        if not all(sides):
            self._unread.add(number)
        values_a, values_b = map(self._values, sides)
        a, b = _total(values_a), _total(values_b)
        if not values_a or not values_b:
            return StepLoss(a, b, None, None)
        differs = [digest for digest, _ in values_a] != [digest for digest, _ in values_b]
        if a is None or b is None:
            return StepLoss(a, b, None, differs)
        pairs = [(a, b)]
        if len(values_a) == len(values_b):
            # Two passes' gaps may cancel in the sum.
            both = zip(values_a, values_b, strict=True)
            pairs = [(x or 0, y or 0) for (i, x), (j, y) in both if i != j] + pairs * differs
        gaps = (abs(x - y) if math.isfinite(x - y) else math.inf for x, y in pairs)
        return StepLoss(a, b, max(gaps, default=0.0), differs)

    def _values(self, step: Step | None) -> list[tuple[int, float | None]]:
        if step is None:
            return []
        digests = [(int(step.digests[at]), slot) for slot, at in self._slots.of(step)]
        return [(digest, recover(digest, slot.dtype, slot.shape)) for digest, slot in digests]


def _loss_slots(records: Records) -> list[tuple[Slot, int]]:
    found = outputs_of(records, lambda record: record.kind is Kind.LOSS)
    return [(slot, at) for _, slot, at in found if slot.role is Role.TENSOR]


def _total(values: list[tuple[int, float | None]]) -> float | None:
    numbers = [number for _, number in values if number is not None]
    return sum(numbers) if numbers and len(numbers) == len(values) else None


def _first_true(holds: Callable[[int], bool], total: int, scan: int) -> int | None:
    """Search one by one up to `scan`, then by doubling and bisection, which can miss a hit."""
    low, high = -1, 0
    while not holds(high):
        if high == total - 1:
            return None
        low, high = high, min(total - 1, high + 1 if high < scan else 2 * high + 1)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high
