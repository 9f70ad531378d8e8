"""One rank's steps, cut into as many columns as a picture has room for."""

from bisect import bisect_right
from collections.abc import Iterable
from typing import NamedTuple

from tracetui.comparison.result import Status, Stretch

DIFFERING = (Status.ORIGIN, Status.RECEIVED, Status.DOWNSTREAM, Status.HEALED)
_UNCOMPARED = (Status.UNREADABLE, Status.ONLY_A, Status.ONLY_B)
_GRAVEST_FIRST = tuple(dict.fromkeys([*DIFFERING, *_UNCOMPARED, *Status]))


class Column(NamedTuple):
    steps: range
    status: Status | None  # the gravest among its steps; None if neither side recorded any
    step: int  # the first with that status, which stands for the column


class Steps:
    """The status of every step. No step is decoded, and a column costs a few bisections."""

    def __init__(self, stretches: Iterable[Stretch]) -> None:
        bounds: dict[Status, tuple[list[int], list[int]]] = {}
        for each in stretches:
            starts, stops = bounds.setdefault(each.status, ([], []))
            starts.append(each.start)
            stops.append(each.stop)
        self._bounds = {status: bounds[status] for status in _GRAVEST_FIRST if status in bounds}
        self.span = hull(range(starts[0], stops[-1]) for starts, stops in bounds.values())

    @property
    def statuses(self) -> tuple[Status, ...]:
        """Those that occur, gravest first."""
        return tuple(self._bounds)

    @property
    def telling_step(self) -> int:
        """The first that differs, or else the first that was compared."""
        firsts = {status: starts[0] for status, (starts, _) in self._bounds.items()}
        differing = (step for status, step in firsts.items() if status in DIFFERING)
        return min(differing, default=firsts.get(Status.EQUAL, self.span.start))

    def status(self, step: int) -> Status | None:
        return self.column(range(step, step + 1)).status

    def column(self, steps: range) -> Column:
        for status, (starts, stops) in self._bounds.items():
            at = bisect_right(stops, steps.start)
            if at < len(starts) and starts[at] < steps.stop:
                return Column(steps, status, max(starts[at], steps.start))
        return Column(steps, None, steps.start)

    def columns(self, steps: range, count: int) -> list[Column]:
        """At most `count`, each of the same whole number of steps, but for the last."""
        return [self.column(each) for each in cut(steps, stride_for(steps, count))]


def stride_for(steps: range, count: int) -> int:
    return max(1, -(-(steps.stop - steps.start) // max(1, count)))


def cut(steps: range, stride: int) -> list[range]:
    return [range(start, min(start + stride, steps.stop)) for start in steps[::stride]]


def hull(spans: Iterable[range]) -> range:
    """The shortest range that holds them all."""
    held = [span for span in spans if span]
    return range(min(s.start for s in held), max(s.stop for s in held)) if held else range(0)
