"""Judge one rank's steps, in order, against the same rank of the golden trace."""

from bisect import bisect_left
from collections import deque
from dataclasses import dataclass
from itertools import chain

import numpy as np

from tracetui.store.encoding.rollups import RollupPlan, Rollups
from tracetui.store.reading.reader import RankTrace
from tracetui.trace.errors import DamagedStep
from tracetui.trace.records import Level, Record, Step

from ..buffer.freezing import Frozen
from ..options import Options
from .alignment import Alignment
from .differences import find_difference, has_other_calls

PLANS_KEPT = 8


@dataclass(frozen=True)
class Written:
    """A step as it went to the writer. Its digests may still be on their device."""

    number: int
    level: Level
    complete: bool
    parts: tuple[Frozen, ...]


@dataclass(frozen=True)
class Divergence:
    step: int
    golden_step: int
    subject: str


class Checker:
    def __init__(self, golden: RankTrace, options: Options) -> None:
        self.compared = 0
        # Its closing weights differ. The next step shows whether training went on from them.
        self.suspect: Divergence | None = None
        self._golden = golden
        self._only = [globs for globs in (options.only, golden.header.only) if globs]
        self._alignment = Alignment(golden, options.first_step)
        self._plans: deque[tuple[tuple[Record, ...], RollupPlan]] = deque(maxlen=PLANS_KEPT)

    def check(self, written: Written) -> Divergence | None:
        digests = [part.digests() for part in written.parts]
        rollups = Rollups()
        for part, own in zip(written.parts, digests, strict=True):
            rollups.add(self._plan(part.records), own)
        hashes, state, _ = rollups.values()
        records = tuple(chain.from_iterable(part.records for part in written.parts))
        ours = Step(
            written.number, written.level, written.complete, records, np.concatenate(digests)
        )

        suspect, self.suspect = self.suspect, None
        number = self._alignment.golden_step(ours, state)
        row = None if number is None else self._row(number)
        if number is None or row is None or bool(row["complete"]) != ours.complete:
            return suspect
        level = min(ours.level, int(row["level"]))
        if hashes[level] == row["rollups"][level] and suspect is None:
            self.compared += 1
            return None
        try:
            golden = self._golden.read(number)
        except DamagedStep:
            return None
        self.compared += 1
        difference = find_difference(ours, golden, self._only)
        if suspect is not None and (difference or not has_other_calls(ours, golden)):
            return suspect
        if difference is None:
            return None
        found = Divergence(ours.number, number, difference.subject)
        if difference.may_be_undone:
            self.suspect = found
            return None
        return found

    def _row(self, number: int) -> np.void | None:
        index = self._golden.index
        at = bisect_left(index["step"], number)
        row: np.void | None = index[at] if at < len(index) else None
        return row if row is not None and row["step"] == number else None

    def _plan(self, records: tuple[Record, ...]) -> RollupPlan:
        for known, plan in self._plans:
            if known == records:
                return plan
        self._plans.appendleft((records, RollupPlan(records)))
        return self._plans[0][1]
