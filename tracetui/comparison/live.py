"""Compare a running rank's steps, one at a time, with the same rank of a golden trace."""

from collections import deque
from dataclasses import replace
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from tracetui.store.encoding.hashes import HashPlan, StepHashes
from tracetui.store.reading.reader import RankTrace
from tracetui.trace.metadata import Ending, EndKind, Header
from tracetui.trace.records import CLOSING_STEP, Kind, Level, Phase, Record, Role, Slot, Step
from tracetui.trace.text import clean, fit
from tracetui.trace.vocabulary import SlotName, split_name

from . import resume
from .rank import only_starts_differently, undoes
from .shared_steps import NO_STATE
from .step.align import Pair
from .step.events import events_of, lacks_state
from .step.joined import with_steps_joined
from .step.judgement import StepDiff
from .step.preparation import diff_steps
from .step.renaming import Renaming
from .step.unplaced import has_master_weights, older_side

LAYOUTS_KEPT = 4


class Obstacle(Enum):
    """Why a running rank cannot be compared with a golden trace."""

    DAMAGED_START = auto()
    UNKNOWN_START = auto()  # the run resumes from a state that the golden run never had
    NO_SHARED_STEPS = auto()
    RESHARD = auto()
    RANK_MISSING = auto()
    WORLD_SIZES_DIFFER = auto()
    CHILD_NOT_RECORDED = auto()


class NotComparable(Exception):
    """An obstacle, with the numbers that show it."""

    def __init__(self, obstacle: Obstacle, **data: int) -> None:
        super().__init__(obstacle)
        self.obstacle, self.data = obstacle, data


class LiveDifference(NamedTuple):
    step: int
    golden_step: int
    record: Record  # the first that differs; an op only if the difference went no further
    unread_steps: int = 0  # just before it, whose state --every left unread


class LiveComparison:
    """Judges a step as the full comparison would, and holds two steps at most.

    It is also the running side's `StepSource`.
    """

    def __init__(self, golden: RankTrace, header: Header, ignore: tuple[str, ...] = ()) -> None:
        self.header = header
        self.ending: Ending | None = None
        self.compared = 0
        self._golden = golden
        self._ignore = ignore
        self._renaming = Renaming()
        self._offset: int | None = None  # the run's step number plus this is the golden run's
        self._awaited: resume.Moment | None = None  # the golden run is a resume, and starts so
        self._previous: Step | None = None
        self._unread_steps = 0
        # Only its last state differs. The next step shows whether training went on from that.
        self._doubtful: tuple[StepDiff, LiveDifference] | None = None
        self._plans: deque[tuple[tuple[Record, ...], HashPlan]] = deque(maxlen=LAYOUTS_KEPT)

    def get(self, step: int, /) -> Step | None:
        previous = self._previous
        return _as_read_back(previous) if previous and previous.number == step else None

    def add(self, step: Step, *, broke_off: bool = False) -> LiveDifference | None:
        """Call with every step in turn, until one differs. Raises NotComparable."""
        self.ending = Ending(EndKind.EXCEPTION if broke_off else EndKind.FINISHED)
        if step.number == CLOSING_STEP:
            return self.finish() or self._judge_closing(step)
        is_older = self._previous is None and older_side(self._golden, self) == "A"
        if is_older and has_master_weights(step):
            self._golden = with_steps_joined(self._golden)
        hashes, state_hash = self._hashes(step)
        if self._offset is None and self._awaited is None:
            self._offset = self._find_offset(step, state_hash)
        found = None
        if self._offset is not None:
            found = self._judge(step, step.number + self._offset, hashes)
            row = self._golden.row(step.number + self._offset)
            is_read = row is not None and NO_STATE not in (row["state"], np.uint64(state_hash))
            has_every = self.header.every or self._golden.header.every
            is_unread = has_every and not is_read and any(r.kind is Kind.LOSS for r in step.records)
            self._unread_steps = self._unread_steps + 1 if is_unread else 0
        elif self._awaited and _saved(self._awaited) <= _saved(resume.end_of(step)):
            self._offset = self._awaited.step - step.number - 1
        self._previous = step
        return found

    def finish(self) -> LiveDifference | None:
        """The last step, if it was waiting for one more."""
        return self._doubtful[1] if self._doubtful else None

    def _judge_closing(self, closing: Step) -> LiveDifference | None:
        """The final states and the last saves, if both runs end after the same step."""
        last, golden = self._previous, self._golden.closing()
        if last is None or golden is None or self._offset is None:
            return None
        number = last.number - (not last.complete)
        if number + self._offset != self._golden.last_step:
            return None
        sides = events_of(self._golden, golden), events_of(self, _as_read_back(closing))
        options: dict[str, Any] = {"ignore": self._ignore, "offset": self._offset}
        first = StepDiff(number, Level.STEP, *sides, whole=False, **options).first
        if first is None:
            return None
        return LiveDifference(number, number + self._offset, first.pair.record)

    def _judge(self, step: Step, number: int, hashes: tuple[int, ...]) -> LiveDifference | None:
        doubtful, self._doubtful = self._doubtful, None
        row = self._golden.row(number)
        if row is None or bool(row["complete"]) != step.complete:
            return doubtful[1] if doubtful else None
        level = min(step.level, int(row["level"]))
        if hashes[level] == row["rollups"][level] and doubtful is None:
            self.compared += 1
            return None
        if (golden := self._golden.get(number)) is None:  # damage is never shown as a difference
            return None
        # Steps that share their tuple of records are aligned at once.
        is_alike = step.records == golden.records
        ours = replace(step, records=golden.records) if is_alike else _as_read_back(step)
        given = self._golden, golden, self, ours, self._ignore
        diff = diff_steps(*given, is_first=not self.compared, renaming=self._renaming)
        self.compared += 1
        if doubtful is not None and not (step.complete and undoes(doubtful[0], diff)):
            return doubtful[1]
        # Only a later state shows whether a starting state was overwritten before it was used.
        if diff.first is None or (lacks_state(golden, ours) and only_starts_differently(diff)):
            return None
        record = min(diff.counted, key=_naming_order).record
        found = LiveDifference(step.number, number, record, self._unread_steps)
        if diff.only_ends_differently:
            self._doubtful = diff, found
            return None
        return found

    def _find_offset(self, step: Step, state_hash: int) -> int | None:
        """None if the golden run starts later, from a state that this one has yet to reach."""
        golden = self._golden
        if self.header.first_step or resume.numbered_by_hand(self.header, golden):
            return 0
        number = int(golden.index["step"][0])
        opening = golden.get(number)
        start = resume.start_of(step)
        nothing = resume.Moment(number, frozenset(), frozenset(), ())
        best = first = resume.start_of(opening) if opening else nothing
        if start.score(first) != start.perfect_score:
            later = resume.candidate_steps(golden, step, state_hash, resume.most_steps_read(start))
            best, _ = resume.best_match(start, first, resume.moments(golden, later[1:]))
        if start.score(best) == start.perfect_score:
            return best.step - step.number
        if opening is None or golden.damage:
            raise NotComparable(Obstacle.DAMAGED_START)
        if golden.header.first_step and start.score(best)[0] == start.score(first)[0]:
            best = first  # frozen weights and a repeated batch do not outweigh its numbering
        if best is first:
            if _starts_trained(step) and not _starts_trained(opening):
                raise NotComparable(Obstacle.UNKNOWN_START)
            if golden.header.first_step:
                return 0
            if _starts_trained(opening) and not _starts_trained(step):
                self._awaited = first
                return None
        return best.step - step.number

    def _hashes(self, step: Step) -> tuple[tuple[int, ...], int]:
        """Of each level and of the state, as the index has them."""
        plan = next((plan for known, plan in self._plans if known == step.records), None)
        if plan is None:
            plan = HashPlan(step.records)
            self._plans.appendleft((step.records, plan))
        rollups = StepHashes()
        rollups.add(plan, step.digests)
        return rollups.values()[:2]


def _naming_order(pair: Pair) -> tuple[bool, bool, int]:
    """In execution order, but a module's buffer is named by its own record, and an op last."""
    differing = [value.slot.role for value, _ in pair.differing if value.decides]
    return pair.record.kind is Kind.OP, set(differing) == {Role.HELD}, pair.position


def _saved(moment: resume.Moment) -> set[object]:
    """What a checkpoint holds. After a skipped update, only a buffer or the loss scale moves."""
    return {
        (name, digest)
        for name, digest in moment.learned | moment.other
        if digest and split_name(name[2]).stem != SlotName.UNSAVED_BUFFER
    }


def _starts_trained(first: Step) -> bool:
    """An optimizer has its copies of the weights before any update."""
    return any(
        slot.name not in (SlotName.MASTER_WEIGHT, SlotName.GATHERED_WEIGHT)
        for record in first.records
        if record.kind is Kind.OPTIMIZER_STATE and record.phase is Phase.INIT
        for slot in record.outputs
    )


def _as_read_back(step: Step) -> Step:
    """A trace shortens long names and escapes odd characters, so the golden side has them so."""

    @cache
    def stored(text: Any) -> Any:
        return text and clean(fit(text))

    def slots(given: tuple[Slot, ...]) -> tuple[Slot, ...]:
        return tuple(s._replace(name=stored(s.name), text=stored(s.text)) for s in given)

    def read_back(record: Record) -> Record:
        texts = {key: stored(getattr(record, key)) for key in ("name", "model", "module", "caller")}
        return record._replace(inputs=slots(record.inputs), outputs=slots(record.outputs), **texts)

    return replace(step, records=tuple(map(read_back, step.records)))
