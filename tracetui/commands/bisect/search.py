"""The bisection: check both ends, halve the commits between them, and look closer at the last."""

from collections.abc import Callable
from dataclasses import replace

from tracetui.comparison.result import Verdict
from tracetui.report.bisection import Bisection, Commit, Outcome, Trial
from tracetui.report.comparison import Comparison
from tracetui.report.words import count

from ..console import say
from ..hunt.process import remark
from .lines import lines_on_path
from .repository import Repository, readable
from .runs import CommitFailed, CommitRunner

_MATCHING = Verdict.IDENTICAL, Verdict.EQUIVALENT


def narrow(
    repository: Repository, good: Commit, bad: Commit, judge: Callable[[Commit], Trial]
) -> tuple[list[Commit], list[Trial]]:
    """The candidates that are left, oldest first, and every trial. The last candidate differs."""
    goods, first_bad, skips_in_a_row = [good.hash], bad.hash, 0
    trials: list[Trial] = []
    while True:
        left = repository.candidates(first_bad, goods)
        tried = {first_bad, *(each.commit.hash for each in trials)}
        if not (untried := [each for each in left if each not in tried]):
            return [*map(repository.commit, repository.oldest_first(first_bad, goods))], trials
        # The neighbours of a broken commit are often broken too, so each skip moves further off.
        commit = repository.commit(untried[(2**skips_in_a_row - 1) % len(untried)])
        remark(f"{len(left):,} commits left, about {len(untried).bit_length()} to try: {commit}")
        trials.append(trial := judge(commit))
        skips_in_a_row = skips_in_a_row + 1 if trial.is_skipped else 0
        if trial.verdict is Verdict.DIVERGED:
            first_bad = commit.hash
        elif not trial.is_skipped:
            goods.append(commit.hash)


class Search:
    def __init__(self, repository: Repository, runner: CommitRunner, good: Commit, bad: Commit):
        self._repository, self._runner, self._good, self._bad = repository, runner, good, bad
        self._latest: Bisection  # of the last commit that was seen to differ

    def run(self) -> Bisection:
        """Raises CommitFailed if GOOD or BAD does not run."""
        good, bad = self._good, self._bad
        say(f"[1/4] Check that GOOD repeats itself: {good}")
        repeat = self._runner.compare(good, good)
        if repeat.summary.verdict not in _MATCHING:
            return Bisection(Outcome.NOT_REPEATED, good, bad, repeat, (good, good))
        say(f"[2/4] Check that BAD differs: {bad}")
        ends = self._runner.compare(good, bad)
        trial = _trial(bad, ends)
        self._latest = Bisection(Outcome.FOUND, good, bad, ends, (good, bad), [trial])
        if trial.step is None:
            outcome = Outcome.NOT_JUDGED if trial.is_skipped else Outcome.NO_CHANGE
            return replace(self._latest, outcome=outcome)
        self._runner.shorten(trial.step)
        say("[3/4] Find the commit")
        candidates, trials = narrow(self._repository, good, bad, self._judge)
        found = replace(self._latest, candidates=candidates, trials=[trial, *trials])
        if len(candidates) > 1:
            say(f"[4/4] Find the lines: no, as {count(len(candidates), 'commit')} are left")
            return replace(found, outcome=Outcome.SEVERAL)
        say(f"[4/4] Find the lines of {candidates[0]}")
        return self._look_closer(found, candidates[0])

    def _judge(self, commit: Commit) -> Trial:
        # A branch that forked before GOOD lacks the changes up to GOOD, and is not to blame for it.
        if (fork := self._repository.merge_base(self._good.hash, commit.hash)) is None:
            return _announced(Trial(commit, None, f"{commit} shares no history with GOOD"))
        reference = self._repository.commit(fork)
        try:
            comparison = self._runner.compare(reference, commit)
        except CommitFailed as failure:
            return _announced(Trial(commit, None, str(failure)))
        if comparison.summary.verdict is Verdict.DIVERGED:
            self._latest = replace(self._latest, comparison=comparison, sides=(reference, commit))
        return _trial(commit, comparison)

    def _look_closer(self, found: Bisection, commit: Commit) -> Bisection:
        """Against its parent, so that every difference in the code is the commit's own."""
        first, parent = found.comparison.summary.first, self._parent(commit)
        assert first is not None
        files = self._repository.changed_files(parent.hash, commit.hash)
        found = replace(found, changed_files=[*map(readable, files)])
        try:
            closer = self._runner.look_closer(parent, commit, first.step)
        except CommitFailed as failure:
            return replace(found, closer_look_failure=str(failure))
        if self._runner.is_bitwise and closer.summary.first:
            found = replace(found, comparison=closer, sides=(parent, commit))
        elif self._runner.is_bitwise:
            # The cut after that step may hide the change, such as one in what the run saves.
            try:
                again = self._runner.compare(parent, commit)
            except CommitFailed as failure:
                return replace(found, closer_look_failure=str(failure))
            if again.summary.first is None:
                return replace(found, outcome=Outcome.NOT_REPRODUCED)
            found = replace(found, comparison=again, sides=(parent, commit))
        sides, worktree = (parent.hash, commit.hash), self._runner.worktree.path
        lines = lines_on_path(self._repository, sides, worktree, found.comparison, closer)
        return replace(found, lines=lines)

    def _parent(self, commit: Commit) -> Commit:
        """Of a merge, the first that descends from GOOD."""
        good, merge_base = self._good.hash, self._repository.merge_base
        descending = (each for each in commit.parents if merge_base(good, each) == good)
        return self._repository.commit(next(descending, commit.parents[0]))


def _trial(commit: Commit, comparison: Comparison) -> Trial:
    summary = comparison.summary
    is_unjudged = summary.verdict is Verdict.INCONCLUSIVE
    reason = f"{commit} is inconclusive. {summary.headline}" if is_unjudged else ""
    first = summary.first if summary.verdict is Verdict.DIVERGED else None
    return _announced(Trial(commit, summary.verdict, reason, first.step if first else None))


def _announced(trial: Trial) -> Trial:
    if trial.verdict is None or trial.is_skipped:
        remark(f"skipped: {trial.reason}")
    else:
        where = "" if trial.step is None else f" at step {trial.step}"
        remark(f"{trial.commit.short}: {trial.verdict.value}{where}")
    return trial
