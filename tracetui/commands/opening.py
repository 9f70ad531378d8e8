"""Open and compare the traces that a command names: once, or each time they grow."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from tracetui.diff.comparison import Comparison
from tracetui.diff.views.following import Report, Update, is_settled, training_words
from tracetui.store.errors import Unwritten
from tracetui.store.metadata import Guarantee
from tracetui.store.reading.trace import Trace, open_trace, refresh
from tracetui.store.text import clean
from tracetui.store.window import Window

WAITING = "Waiting for"
POLL_SECONDS = 0.5
REST_PER_WORK = 4  # following long runs takes a fifth of a core at most
SETTLING_SECONDS = 30.0  # a run that hangs or was killed never writes the next step


@dataclass(frozen=True)
class Request:
    paths: Sequence[str]
    steps: Window | None = None
    ignore: Sequence[str] = ()
    verify: bool = False
    guarantee: Guarantee | None = None

    def once(self, report: Report) -> Iterator[Update]:
        yield Update(self._compare([_open(path, report) for path in self.paths], report))

    def follow(self, report: Report) -> Iterator[Update]:
        """Ends when no further step can be compared."""
        traces = [_open_when_there(path, report) for path in self.paths]
        while True:
            started = time.monotonic()
            comparison = self._compare(traces, report)
            summary = comparison.summary
            stop = self.steps[1] if self.steps else None
            update = Update(comparison, training_words(traces, summary, stop))
            is_held = bool(update.training) and not is_settled(traces, summary)
            if not is_held:
                yield update
            if not update.training:
                return
            rest = (time.monotonic() - started) * REST_PER_WORK
            for waited in _waiting(update.training, report):
                if is_held and waited > SETTLING_SECONDS:
                    is_held = False
                    yield update
                if waited >= rest and (grown := _grown(traces)):
                    traces = grown
                    break

    def _compare(self, traces: Sequence[Trace], report: Report) -> Comparison:
        work = "Checking every step" if self.verify else "Comparing"
        report(work, 0, 0)
        return Comparison(
            *traces,
            steps=self.steps,
            ignore=self.ignore,
            verify=self.verify,
            guarantee=self.guarantee,
            progress=partial(report, work),
        )


def _open(path: str, report: Report, *, live: bool = False) -> Trace:
    work = f"Reading {clean(path)}"
    report(work, 0, 0)
    return open_trace(path, partial(report, work), live=live)


def _open_when_there(path: str, report: Report) -> Trace:
    pauses = _waiting(f"{WAITING} {clean(path)}", report)
    while True:
        with suppress(Unwritten):
            if not _is_to_come(path):
                return _open(path, report, live=True)
        next(pauses)


def _is_to_come(path: str) -> bool:
    """Whatever else is wrong with it, opening says."""
    if os.path.isdir(path):
        return os.access(path, os.R_OK) and not os.listdir(path)
    return not os.path.lexists(path) and not os.path.lexists(path.rpartition("@")[0])


def _waiting(what: str, report: Report) -> Iterator[float]:
    """Pauses, and yields the seconds waited in all."""
    started = time.monotonic()
    while True:
        report(what, 0, 0)
        time.sleep(POLL_SECONDS)
        yield time.monotonic() - started


def _grown(traces: Sequence[Trace]) -> list[Trace] | None:
    """A trace that is gone is being replaced, by a restart or by --force."""
    fresh = [trace if _is_to_come(trace.path) else refresh(trace) or trace for trace in traces]
    return None if list(map(_extent, fresh)) == list(map(_extent, traces)) else fresh


def _extent(trace: Trace) -> object:
    """A hung run's trace still grows, by notes of where it stands."""
    return [(each.header, len(each.index), each.ending) for each in trace.ranks.values()]
