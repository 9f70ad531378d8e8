"""Which of A's steps and of B's do the same work."""

import math
from itertools import accumulate, pairwise

from tracetui.trace.metadata import EndKind

from .floors import SIDES
from .result import Doubt, DoubtCode, Quantity
from .runs import SketchedRun

Span = tuple[list[int], list[int]]


def aligned(
    sides: tuple[SketchedRun, SketchedRun], stop: int | None
) -> tuple[list[Span], list[Doubt]]:
    """Training goes step by step. Inference goes by the amount of data, as batches may differ."""
    a, b = sides
    spans: list[Span] = [([each], [each]) for each in sorted(set(a.steps) & set(b.steps))]
    totals = [list(accumulate(_amounts(SketchedRun(each.trace)))) for each in sides]
    is_rebatched = all(totals) and all(each[0] for each in totals) and totals[0][0] != totals[1][0]
    if is_rebatched:
        theirs = {total: at for at, total in enumerate(totals[1], 1)}
        ends = [(at, theirs[total]) for at, total in enumerate(totals[0], 1) if total in theirs]
        cuts = pairwise([(0, 0), *ends])
        joined = [(a.steps[x:end_a], b.steps[y:end_b]) for (x, y), (end_a, end_b) in cuts]
        less = int(totals[1][-1] < totals[0][-1])
        if not joined and _was_stopped(sides[less]):
            *_, before, own = 0.0, *totals[less]
            more = math.ceil((totals[1 - less][-1] - own) / (own - before or own))
            needed = len(totals[less]) + more
            return [], [Doubt(DoubtCode.TOO_FEW_BATCHES, SIDES[less], needed)]
        spans = joined or spans
    spans = [each for each in spans if stop is None or each[0][0] < stop]
    if not spans or (stop is not None and spans[-1][0][-1] >= stop - 1):
        return spans, []
    longer = [side for side in (0, 1) if sides[side].steps[-1] > spans[-1][side][-1]]
    unmatched = [side for side in longer if not (is_rebatched and _was_stopped(sides[1 - side]))]
    return spans, [Doubt(DoubtCode.STEPS_DIFFER, SIDES[s], spans[-1][0][-1]) for s in unmatched]


def _was_stopped(run: SketchedRun) -> bool:
    ending = run.trace.first_rank.ending
    return ending is not None and ending.kind is EndKind.MAX_STEPS


def _amounts(run: SketchedRun) -> list[float]:
    """The elements of the model's first input in each step. None of them if the run trains."""
    amounts = []
    for number in run.steps:
        run.open([number])
        if run.trains:
            return []
        distinct: dict[int, float] = {}  # replicas count once
        for step in run.ranks.values():
            inputs = (b for site, b in step.boundaries.items() if site.quantity is Quantity.DATA)
            if first := next((each for each in inputs if each.record.module is not None), None):
                distinct |= {each.digest: each.elements for each in first.calls.values()}
        amounts.append(sum(distinct.values()))
    return amounts
