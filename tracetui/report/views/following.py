"""The state of runs that are still training (--follow), and the feed of updates to it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tracetui.job.traces import Trace
from tracetui.trace.metadata import Guarantee
from tracetui.trace.records import Phase

from ..comparison import Comparison
from ..summary import ComparisonSummary
from ..words import count

# Takes what is being done, how much is done, and the total or 0. It may raise, to cancel.
OnProgress = Callable[[str, int, int], None]

WAITING = "Waiting for"
_ROUND_MINUTES = (30, 10, 5, 2, 1)


@dataclass(frozen=True)
class Update:
    """One comparison from a feed."""

    comparison: Comparison
    training: str = ""  # how far each run has got; empty once nothing more can be compared

    @property
    def is_open(self) -> bool:
        """Whether the verdict is still to come."""
        return bool(self.training) and self.comparison.summary.first is None

    @property
    def headline(self) -> str:
        summary = self.comparison.summary
        if not self.is_open:
            return summary.headline
        return f"No divergence so far, in {count(summary.compared.steps, 'step')}. {self.training}"


# Yields one update, or with --follow one for each change.
Feed = Callable[[OnProgress], Iterator[Update]]


def training_words(traces: Sequence[Trace], summary: ComparisonSummary, stop: int | None) -> str:
    """How far each run has got, or "" once no further step before `stop` can be compared."""
    reached = _reached(traces, summary)
    ended = [_has_ended(trace) for trace in traces]
    limits = [last for last, over in zip(reached, ended, strict=True) if over]
    if all(ended) or (stop is not None and min(reached) >= stop - 1):
        return ""
    # The other run has only to close its trace if it stops at the same step.
    if limits and max(reached) > min(limits):
        return ""
    names = "AB" if traces[1:] else ["The run"]
    places = (
        f"{name} has finished {'no step' if last < 0 else f'step {last}'}{' and ended' * over}"
        for name, last, over in zip(names, reached, ended, strict=True)
    )
    return f"{', '.join(places)}."


def stall_words(traces: Sequence[Trace], summary: ComparisonSummary, idle: Sequence[float]) -> str:
    """A sentence on the run that holds the comparison up, once it has been idle for a minute.

    No trace can show that its writer is dead, so this is all that can be said. `idle` is in
    seconds, and is rounded down so far that the words seldom change.
    """
    reached = _reached(traces, summary)
    running = [side for side, trace in enumerate(traces) if not _has_ended(trace)]
    side = min(running, key=lambda each: (reached[each], -idle[each]))
    hours, minutes = divmod(int(idle[side]) // 60, 60)
    if not (hours or minutes):
        return ""
    rounded = hours or next(each for each in _ROUND_MINUTES if each <= minutes)
    length = count(rounded, "hour" if hours else "minute")
    name = "AB"[side] if traces[1:] else "the run"
    return f"{WAITING} {name}: no new step for over {length}. It may be slow, hung or killed."


def unsettled_sides(traces: Sequence[Trace], summary: ComparisonSummary) -> list[int]:
    """The runs whose steps still to come could move the origin.

    A slower rank may hold it, the next step may undo an eval's weights, and the step that B
    resumed from may be one that A has yet to reach.
    """
    if (first := summary.first) is None:
        return []
    if summary.guarantee is Guarantee.RESUME and first.phase is Phase.INIT:
        return [] if _has_ended(traces[0]) else [0]
    behind = (side for side, last in enumerate(_reached(traces, summary)) if last <= first.step)
    return [side for side in behind if not _has_ended(traces[side])]


def _reached(traces: Sequence[Trace], summary: ComparisonSummary) -> list[int]:
    """The last step that all ranks of each run completed, in A's numbering, or -1."""
    reached = []
    for trace, offset in zip(traces, (0, summary.compared.offset), strict=False):
        ends = [last for each in trace.ranks.values() if (last := each.last_step) is not None]
        reached.append(min(ends) + offset if len(ends) >= trace.world_size else -1)
    return reached


def _has_ended(trace: Trace) -> bool:
    has_every_rank = len(trace.ranks) >= trace.world_size
    return has_every_rank and all(each.ending for each in trace.ranks.values())
