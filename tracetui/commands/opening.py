"""Open and compare the traces that a command names: once, or each time they grow."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tracetui.job.files import split_attempt
from tracetui.job.launchers import is_running
from tracetui.job.traces import Trace, open_trace, refresh
from tracetui.job.trainings import launch_of
from tracetui.report.comparison import Comparison
from tracetui.report.views.following import (
    WAITING,
    OnProgress,
    Update,
    stall_words,
    training_words,
    unsettled_sides,
)
from tracetui.trace.errors import HeaderMissing
from tracetui.trace.metadata import Guarantee
from tracetui.trace.selections import Window
from tracetui.trace.text import clean

POLL_SECONDS = 0.5
IDLE_TO_BUSY_RATIO = 4  # following long runs takes a fifth of a core at most
_MAY_TRAIN_AGAIN = "A command is still running, and may train again."
SETTLING_SECONDS = 30.0  # a run that hangs or was killed never writes the next step


@dataclass(frozen=True)
class Request:
    """The traces to compare, and the flags that say how."""

    paths: Sequence[str]
    steps: Window | None = None
    ignore: Sequence[str] = ()
    verify: bool = False
    guarantee: Guarantee | None = None
    on_wait: Callable[[str], None] | None = None  # told why a trace is absent or has stalled
    noise: Sequence[str] = ()
    maps: Sequence[str] = ()

    def once(self, report: OnProgress) -> Iterator[Update]:
        yield Update(self._compare([_open(path, report) for path in self.paths], report))

    def follow(self, report: OnProgress) -> Iterator[Update]:
        """An update for each change, until no further step can be compared."""
        growing = [_GrowingTrace(self._open_when_there(path, report)) for path in self.paths]
        last_equal_at = time.monotonic()
        while True:
            started = time.monotonic()
            traces = [each.trace for each in growing]
            comparison = self._compare(traces, report)
            summary = comparison.summary
            traces = [each for each in (comparison.result.a, comparison.result.b) if each]
            stop = self.steps[1] if self.steps else None
            training = training_words(traces, summary, stop)
            is_between = not training and summary.first is None and stop is None
            if is_between and _may_train_again(growing, traces):
                training = _MAY_TRAIN_AGAIN
            if not training:
                yield Update(comparison)
                return
            next_compare_at = time.monotonic() + (time.monotonic() - started) * IDLE_TO_BUSY_RATIO
            awaited = [growing[side] for side in unsettled_sides(traces, summary)]
            shown = None
            while True:
                if summary.first is None:
                    last_equal_at = time.monotonic()
                idle = [each.idle for each in growing]
                stall = "" if is_between else stall_words(traces, summary, idle)
                update = Update(comparison, f"{training} {stall}".rstrip())
                may_change = any(each.is_worth_waiting_for(last_equal_at) for each in awaited)
                if update != shown and not may_change:
                    shown = update
                    yield update
                self._pause(stall or training, report, is_stalled=bool(stall))
                # sum, not any: every trace must be polled.
                if time.monotonic() >= next_compare_at and sum(each.poll() for each in growing):
                    break

    def _open_when_there(self, path: str, report: OnProgress) -> Trace:
        while True:
            with suppress(HeaderMissing):
                if not _is_absent(path):
                    return _open(path, report, live=True)
            self._pause(f"{WAITING} {clean(path)}", report, is_stalled=True)

    def _pause(self, status: str, report: OnProgress, *, is_stalled: bool) -> None:
        if is_stalled and self.on_wait:
            self.on_wait(status)
        report(status, 0, 0)
        time.sleep(POLL_SECONDS)

    def _compare(self, traces: Sequence[Trace], report: OnProgress) -> Comparison:
        work = "Checking every step" if self.verify else "Comparing"
        noise = [_open(path, report) for path in self.noise]
        report(work, 0, 0)
        return Comparison(
            *traces,
            steps=self.steps,
            ignore=self.ignore,
            verify=self.verify,
            guarantee=self.guarantee,
            noise=noise,
            maps=self.maps,
            progress=partial(report, work),
        )


def _may_train_again(growing: Sequence["_GrowingTrace"], shown: Sequence[Trace]) -> bool:
    """For when the trainings that are shown leave nothing to wait for."""
    if any(rank.ending is None for trace in shown for rank in trace.ranks.values()):
        return False  # one outlasts the other
    return any(each.is_open for each in growing)


def _open(path: str, report: OnProgress, *, live: bool = False) -> Trace:
    work = f"Reading {clean(path)}"
    report(work, 0, 0)
    return open_trace(path, partial(report, work), live=live)


def _is_absent(path: str) -> bool:
    """Whether it is yet to be written. Any other fault is left for `open_trace` to report."""
    if os.path.isdir(path):
        return os.access(path, os.R_OK) and not os.listdir(path)
    attempt = split_attempt(Path(path))
    return not os.path.lexists(path) and not (attempt and os.path.lexists(attempt[0]))


class _GrowingTrace:
    """A trace that may grow. `idle` is for how many seconds it had not, when last polled."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        # Only here is the file system's clock used, which on a cluster may not be ours.
        self.idle = max(0.0, time.time() - max(each.modified for each in trace.ranks.values()))
        self._polled_at = time.monotonic()
        self.is_open = True  # until a poll finds that its command had ended
        self.poll()

    def poll(self) -> bool:
        """Whether it has grown. One that is gone is being replaced, by a restart or by --force."""
        before, now = self.trace, time.monotonic()
        launch = launch_of(before)
        was_open, self.is_open = self.is_open, launch is not None and is_running(launch.id)
        self.trace = before if _is_absent(before.path) else refresh(before) or before
        others = (rank for each in self.trace.trainings for rank in each.ranks.values())
        self.is_open |= any(rank.ending is None for rank in others)
        has_grown = _extent(self.trace) != _extent(before)
        self.idle = 0.0 if has_grown else self.idle + now - self._polled_at
        self._polled_at = now
        return has_grown or was_open != self.is_open

    def is_worth_waiting_for(self, awaited_since: float) -> bool:
        return min(self.idle, time.monotonic() - awaited_since) <= SETTLING_SECONDS


def _extent(trace: Trace) -> object:
    """A hung run's trace still grows, by notes of its last position."""
    ranks = (rank for each in trace.each_training for rank in each.ranks.values())
    return [(r.header, len(r.index), r.last_step, r.ending) for r in ranks]
