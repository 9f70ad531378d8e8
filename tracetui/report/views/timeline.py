"""Steps as the pictures need them: statuses by column, ranks grouped, and single steps read."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tracetui.comparison.result import Status, Stretch
from tracetui.comparison.step.events import Records
from tracetui.trace.errors import TraceError
from tracetui.trace.metadata import Guarantee
from tracetui.trace.records import Record, Slot, Step

from ..comparison import Comparison
from ..summary import ComparisonSummary, RankRow

DIFFERING: tuple[Status, ...] = (Status.ORIGIN, Status.FIRST_SEEN, Status.RECEIVED)
DIFFERING += (Status.DOWNSTREAM, Status.HEALED, Status.BEYOND, Status.NEAR)
_UNCOMPARED = (Status.UNREADABLE, Status.ONLY_A, Status.ONLY_B, Status.UNCHECKED)
_MOST_SEVERE_FIRST = tuple(dict.fromkeys([*DIFFERING, *_UNCOMPARED, *Status]))


class Column(NamedTuple):
    """The steps that one column of a picture covers."""

    steps: range
    status: Status | None  # the most severe among its steps; None if neither side recorded any
    step: int  # the first with that status, which represents the column


class StepStatuses:
    """The status of every step. No step is decoded, and a column costs a few bisections."""

    def __init__(self, stretches: Iterable[Stretch]) -> None:
        bounds: dict[Status, tuple[list[int], list[int]]] = {}
        for each in stretches:
            starts, stops = bounds.setdefault(each.status, ([], []))
            starts.append(each.start)
            stops.append(each.stop)
        self._bounds = {status: bounds[status] for status in _MOST_SEVERE_FIRST if status in bounds}
        self.statuses = tuple(self._bounds)  # those that occur, most severe first
        self.span = hull(range(starts[0], stops[-1]) for starts, stops in bounds.values())

    @property
    def first_notable_step(self) -> int:
        """The first step that differs, or else the first that was compared."""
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
        """At most `count` columns, all but the last of the same number of steps."""
        return [self.column(each) for each in split_steps(steps, stride_for(steps, count))]


def stride_for(steps: range, count: int) -> int:
    """How many steps a column must cover for `count` columns to hold them all."""
    return max(1, -(-(steps.stop - steps.start) // max(1, count)))


def split_steps(steps: range, stride: int) -> list[range]:
    return [range(start, min(start + stride, steps.stop)) for start in steps[::stride]]


def hull(spans: Iterable[range]) -> range:
    """The shortest range that holds them all."""
    held = [span for span in spans if span]
    return range(min(s.start for s in held), max(s.stop for s in held)) if held else range(0)


@dataclass(frozen=True, eq=False)
class RankSteps:
    """Ranks with the same finding and the same status at every step."""

    ranks: tuple[int, ...]
    steps: StepStatuses  # empty for ranks that neither side recorded
    finding: RankRow | None


def rank_groups(
    comparison: Comparison, check: Callable[[], None] = lambda: None
) -> list[RankSteps]:
    """The rows of the rank map, origins first. `check` may raise, to cancel."""
    rows = comparison.summary.ranks
    row_of = {rank: index for index, row in enumerate(rows) for rank in row.ranks}
    recorded = set(comparison.ranks)
    groups: dict[tuple[int, tuple[Stretch, ...]], list[int]] = {}
    for rank in sorted({*recorded, *row_of}):
        check()
        stretches = comparison.stretches(rank) if rank in recorded else ()
        groups.setdefault((row_of.get(rank, len(rows)), stretches), []).append(rank)
    return [
        RankSteps(tuple(ranks), StepStatuses(stretches), rows[index] if index < len(rows) else None)
        for (index, stretches), ranks in sorted(groups.items(), key=lambda each: each[0][0])
    ]


def leading_rank(summary: ComparisonSummary, ranks: tuple[int, ...]) -> int:
    """The rank to show first: the origin's, or else the first that the summary lists."""
    named = [summary.first.rank] if summary.first else []
    listed = [rank for row in summary.ranks for rank in row.ranks]
    return next(rank for rank in (*named, *listed, *ranks) if rank is not None and rank in ranks)


def read_sides(comparison: Comparison, rank: int, step: int) -> tuple[Step | None, Step | None]:
    """A's and B's step, not aligned, by A's numbering. One that is absent or damaged is None."""
    if comparison.summary.guarantee is Guarantee.RESHARD:
        return None, None  # its runs share no step, and their ranks hold different shards
    sides: list[Step | None] = []
    offsets = 0, comparison.summary.compared.offset
    for trace, offset in zip(comparison.traces(rank), offsets, strict=True):
        try:
            sides.append(trace.read(step - offset) if trace else None)
        except (KeyError, TraceError):
            sides.append(None)
    return sides[0], sides[1]


def outputs_of(
    records: Records, wanted: Callable[[Record], bool]
) -> Iterator[tuple[Record, Slot, int]]:
    """Each output of the wanted records, with its place among the step's digests."""
    position = 0
    for record in records:
        position += len(record.inputs)
        if wanted(record):
            for index, slot in enumerate(record.outputs, position):
                yield record, slot, index
        position += len(record.outputs)
