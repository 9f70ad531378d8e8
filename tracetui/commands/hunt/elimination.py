"""The search for the smallest set of changes that makes two runs agree. It runs nothing itself."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from tracetui.trace.changes import Change, ChangeKind

Changes = tuple[Change, ...]
Position = tuple[int, ...]  # a greater one is later in the run

# A race may let one pair agree. It takes this many, and no pair with those changes that differs.
AGREEING_PAIRS = 3


class Result(Enum):
    AGREED = auto()
    DIFFERED = auto()
    NOT_JUDGED = auto()  # a run failed, the change did not take, or the comparison proved nothing


@dataclass(frozen=True)
class PairTrial:
    """What came of one pair of runs."""

    result: Result
    position: Position = ()  # where they differed
    suspects: Changes = ()  # of that difference


class OutOfBudget(Exception):
    """No further pair may run."""


@dataclass
class Elimination:
    """`run(changes, is_long)` runs a pair: for a few steps, or well past the difference."""

    run: Callable[[Changes, bool], PairTrial]
    budget: int  # in pairs
    # Further suspects for the latest pair's difference, at the cost of a pair. None if not run.
    look_closer: Callable[[], Changes | None] = lambda: None
    proven: Changes = ()
    kept: Changes = ()  # each moved the difference later
    suspects: list[Change] = field(default_factory=list)
    trials: list[tuple[Changes, PairTrial]] = field(default_factory=list)
    spent: int = 0
    is_by_luck: bool = False  # a pair agreed with nothing changed
    is_out_of_budget: bool = False

    def search(self, start: PairTrial, last_resort: Changes = ()) -> None:
        try:
            later: PairTrial | None = start
            while later is not None:
                later = self._round(later)
            if last_resort and not self._is_over:
                self._attempt(last_resort)
        except OutOfBudget:
            self.is_out_of_budget = True

    @property
    def _is_over(self) -> bool:
        return bool(self.proven) or self.is_by_luck

    def _round(self, start: PairTrial) -> PairTrial | None:
        """Tries the suspects of one difference. Returns the next difference, if it moved."""
        self.suspects += [each for each in start.suspects if each not in self.suspects]
        untried = [each for each in start.suspects if each not in self.kept]
        # Two faults at one place hide each other, so all that could be applied go together last.
        together: list[Change] = []
        for change in untried:
            trial = self._attempt((*self.kept, change))
            if self._is_over or _is_later(trial, start):
                return self._go_on((change,), trial)
            together += [change] * (trial.result is Result.DIFFERED)
        if len(together) > 1:
            trial = self._attempt((*self.kept, *together))
            if self._is_over or _is_later(trial, start):
                return self._go_on(together, trial)
        return None

    def _go_on(self, changes: Sequence[Change], trial: PairTrial) -> PairTrial | None:
        if self._is_over:
            return None
        self.kept += tuple(changes)
        closer = self.look_closer() if self.spent < self.budget else None
        self.spent += closer is not None
        suspects = dict.fromkeys([*(closer or ()), *trial.suspects])
        return PairTrial(trial.result, trial.position, tuple(suspects))

    def _attempt(self, changes: Changes) -> PairTrial:
        """Sets `proven` if these, or fewer of them, stand up to every check."""
        if (trial := self._run(changes, is_long=False)).result is not Result.AGREED:
            return trial
        if (trial := self._run(changes, is_long=True)).result is not Result.AGREED:
            return trial
        needed = changes
        for change in reversed(changes):
            others = tuple(each for each in needed if each != change)
            if (without := self._run(others, is_long=True)).result is Result.NOT_JUDGED:
                return without
            if without.result is Result.AGREED:
                needed = others
        self.is_by_luck = not needed
        while needed and len(results := self.results_of(needed)) < AGREEING_PAIRS:
            if (trial := self._run(needed, is_long=True)).result is not Result.AGREED:
                # A change was dropped by luck, and where the rest differ is not where these do.
                return trial if needed == changes else PairTrial(Result.NOT_JUDGED)
        if needed and set(results) == {Result.AGREED}:
            self.proven = needed
        return trial if self._is_over else PairTrial(Result.NOT_JUDGED)

    def _run(self, changes: Changes, *, is_long: bool) -> PairTrial:
        if self.spent >= self.budget:
            raise OutOfBudget
        self.spent += 1
        trial = self.run(changes, is_long)
        self.trials.append((changes, trial))
        return trial

    def results_of(self, changes: Changes) -> list[Result]:
        return [trial.result for each, trial in self.trials if set(each) == set(changes)]

    def ruled_out(self) -> list[Change]:
        """The suspects that the proven runs agree without. A wider form of a change is not one."""
        if any(each.kind is ChangeKind.DETERMINISTIC_MODE for each in self.proven):
            return []  # it holds many of them
        subjects = set(map(_subject, self.proven))
        return [each for each in self.suspects if _subject(each) not in subjects]


def _subject(change: Change) -> object:
    if change.kind in (ChangeKind.DETERMINISTIC_OP, ChangeKind.DETERMINISTIC_ALGORITHMS):
        return ChangeKind.DETERMINISTIC_ALGORITHMS
    return change.target


def _is_later(trial: PairTrial, start: PairTrial) -> bool:
    return trial.result is Result.DIFFERED and trial.position > start.position
