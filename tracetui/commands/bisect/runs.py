"""Record the command at a commit, and compare it with an earlier commit's run."""

import os
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tracetui.job.secrets import mask_command
from tracetui.job.traces import Trace, open_trace
from tracetui.report.bisection import Commit
from tracetui.report.comparison import Comparison
from tracetui.report.words import count
from tracetui.trace.errors import TraceError
from tracetui.trace.metadata import EndKind, Guarantee
from tracetui.trace.options import RecordingOptions
from tracetui.trace.records import Level

from ..hunt.process import remark, run_logged
from ..hunt.rounding import DEFAULT_STEPS, MOST_NOISE_RUNS, wants_noise
from ..hunt.runs import COMMANDS_FILE, LEAST_STEPS, STEPS_FACTOR, HuntRun, run_variables
from ..launch import recording_environment
from ..record_report import compare_shared_steps
from .repository import GitError
from .worktree import Worktree

COMMIT_VARIABLE = "TRACETUI_COMMIT"


@dataclass(frozen=True)
class BisectRequest:
    """What the user asked for."""

    good: str
    bad: str
    command: tuple[str, ...]
    output: str | None
    max_steps: int | None
    guarantee: Guarantee
    export: str | None
    map: Sequence[str]
    link: Sequence[str]


class CommitFailed(Exception):
    """A commit could not be checked out, exited with an error, or recorded no step."""

    def __init__(self, commit: Commit, what: str, log: Path | None = None) -> None:
        super().__init__(f"{commit} {what}" + (f"; see {log}" if log else ""))
        self.log = log


class CommitRunner:
    """Its methods raise CommitFailed."""

    def __init__(self, request: BisectRequest, worktree: Worktree, folder: Path) -> None:
        self.request, self.worktree, self._folder = request, worktree, folder
        self.is_bitwise = request.guarantee is not Guarantee.EQUIVALENT
        self.steps = request.max_steps or (None if self.is_bitwise else DEFAULT_STEPS)
        self.runs = 0
        self._references: dict[Commit, HuntRun | CommitFailed] = {}
        self._noise: dict[Commit, list[Trace]] = defaultdict(list)
        self._trains_once = True

    def shorten(self, step: int) -> None:
        """End later runs well after the step where BAD differs: an older change may show later."""
        if self._trains_once:  # a later training may start from what an earlier one ends with
            enough = max(LEAST_STEPS, STEPS_FACTOR * (step + 1))
            self.steps = min(self.steps or enough, enough)

    def compare(self, reference: Commit, commit: Commit) -> Comparison:
        """The reference is recorded once, and the commit each time."""
        a = self._reference(reference)
        if self.is_bitwise:
            b = self._record(commit, "b", against=a.path.absolute(), stop_on_divergence=True)
            return compare_shared_steps(_trace(a), _trace(b), None)
        return self._weigh(reference, _trace(a), commit, _trace(self._record(commit, "b")))

    def look_closer(self, before: Commit, commit: Commit, step: int) -> Comparison:
        """Bit by bit, with that step at kernel level."""
        options = {"level": Level.KERNEL, "steps": (step, step + 1), "sketch": False}
        if self._trains_once:
            options["max_steps"] = step + 1
        a, b = self._record(before, "a", **options), self._record(commit, "b", **options)
        return compare_shared_steps(_trace(a), _trace(b), None)

    def _reference(self, commit: Commit) -> HuntRun:
        if commit not in self._references:
            try:
                self._references[commit] = self._record(commit, "a")
            except CommitFailed as failure:
                self._references[commit] = failure
        if isinstance(found := self._references[commit], CommitFailed):
            raise found
        self._trains_once &= len(found.trainings) == 1
        return found

    def _weigh(self, reference: Commit, a: Trace, commit: Commit, b: Trace) -> Comparison:
        """The reference's noise runs serve every commit that has no lower precision."""
        noise: list[Trace] = []
        while True:
            guarantee, maps = self.request.guarantee, self.request.map
            comparison = Comparison(a, b, guarantee=guarantee, noise=noise, maps=maps)
            found = comparison.result.equivalence
            if not found or not wants_noise(found) or len(noise) >= MOST_NOISE_RUNS:
                return comparison
            side = found.noise_side.lower()
            noisy = reference if side == "a" else commit
            known = self._noise[noisy]
            unused = [each for each in known if not any(each is used for used in noise)]
            if not unused:
                run = self._record(noisy, side, jitter=True, jitter_seed=len(known) + 1)
                known += (unused := [_trace(run)])
            noise = [*noise, *unused]

    def _record(self, commit: Commit, side: str, **changes: Any) -> HuntRun:
        try:
            self.worktree.check_out(commit.hash)
        except GitError as error:
            raise CommitFailed(commit, f"cannot be checked out: {error}") from None
        self.runs += 1
        path, command = self._folder / f"{self.runs}-{commit.short}.trace", self.request.command
        usual: dict[str, Any] = {"max_steps": self.steps, "sketch": not self.is_bitwise}
        if changes.get("sketch", usual["sketch"]):
            usual["guarantee"] = self.request.guarantee
        options = RecordingOptions(path.absolute(), **usual | changes)
        how = f"{options.level.label} level{', with jitter' * options.jitter}"
        with (self._folder / COMMANDS_FILE).open("a", errors="backslashreplace") as file:
            file.write(f"{path.name}: {commit.hash}, {how}: {mask_command(command)}\n")
        environment = recording_environment(options, self.worktree.environment(os.environ), command)
        environment |= run_variables(self.runs, side, str(self._folder.absolute()))
        environment[COMMIT_VARIABLE] = commit.hash
        title, started = f"run {self.runs}, {commit.short}, {how}", time.monotonic()
        code = run_logged(title, self.worktree.command(command), environment, path)
        try:
            run = HuntRun(self.runs, side, path, code, open_trace(path))
        except TraceError:
            run = HuntRun(self.runs, side, path, code, None)
        if run.has_failed:
            raise CommitFailed(commit, f"failed with exit code {code}", run.log)
        if not run.steps:
            raise CommitFailed(commit, "recorded no step", run.log)
        stopped = ", stopped where it differs" * run.ended_by(EndKind.DIVERGED)
        seconds = time.monotonic() - started
        remark(f"{title}: {count(run.steps, 'step')} in {seconds:.0f} s{stopped}")
        return run


def _trace(run: HuntRun) -> Trace:
    assert run.trace is not None
    return run.trace
