"""What stands between two runs in which no difference was found and `identical`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from tracetui.job.traces import Trace
from tracetui.store.reading.reader import RankTrace
from tracetui.trace.metadata import EndKind
from tracetui.trace.records import Kind, Step
from tracetui.trace.vocabulary import StateType
from tracetui.trace.window import Window

from ..rank import RankDiff
from ..remarks import Remark, RemarkCode, StepSpan, span_of
from ..step.align import align
from ..step.events import as_starting_state, broke_off
from .one_run import blocking, by_rank, missing_data, missing_ranks, perturbations, unread_tensors


def problems_of(
    a: Trace, b: Trace, diffs: Mapping[int, RankDiff], window: Window | None, *, has_diverged: bool
) -> list[Remark]:
    """Those that rule out `identical`, and then those that are only worth knowing."""
    decisive, other = [*missing_ranks("A", a), *missing_ranks("B", b)], []
    if a.world_size != b.world_size:
        decisive.append(Remark(RemarkCode.WORLD_SIZES_DIFFER, a=a.world_size, b=b.world_size))
    whole = {rank for rank, diff in diffs.items() if _holds_whole(diff, window)}
    for side, trace in ("A", a), ("B", b):
        shared = {rank: trace.ranks[rank] for rank in diffs}
        decisive += by_rank(side, {r: t for r, t in shared.items() if r not in whole}, missing_data)
        other += by_rank(side, {r: t for r, t in shared.items() if r in whole}, missing_data)
        decisive += by_rank(side, shared, unread_tensors)
        other += by_rank(side, shared, perturbations)

    endings = (each.ending for trace in (a, b) for each in trace.ranks.values())
    if has_diverged and any(ending and ending.kind is EndKind.DIVERGED for ending in endings):
        return blocking(decisive) + other  # one run is shorter because it was stopped there
    alike: dict[tuple[Remark, ...], list[int]] = defaultdict(list)
    for rank, diff in diffs.items():
        if rank not in whole:
            alike[tuple(_missing_steps(diff, window))].append(rank)
    for found, ranks in sorted(alike.items(), key=lambda item: len(item[1])):
        decisive += [replace(each, ranks=tuple(ranks)) for each in found]
    return blocking(decisive) + other


def _holds_whole(diff: RankDiff, window: Window | None) -> bool:
    """Whether --steps names a range that both sides hold, so that nothing outside it matters."""
    if window is None or window[1] is None:
        return False
    return diff.has_proof and len(diff.compared) == window[1] - window[0]


def _missing_steps(diff: RankDiff, window: Window | None) -> Iterator[Remark]:
    """Steps that a proof needs, and that one side lacks."""
    a, b = span_of(diff.shared.a.complete_steps), span_of(diff.shared.b.complete_steps)
    if a is None or b is None:
        yield Remark(RemarkCode.NO_STEPS, "A" if b else "B" if a else None)
        return
    first, last = max(a.first, b.first), min(a.last, b.last)
    if first > last:
        yield Remark(RemarkCode.NO_SHARED_STEPS, a=a, b=b)
        return
    both = StepSpan(first, last, last - first + 1)
    if a.last != b.last:
        yield Remark(RemarkCode.LAST_STEPS_DIFFER, steps=both, a=a.last, b=b.last)
    elif window is None or window[1] is None or window[1] > diff.compared.max(initial=0) + 1:
        yield from _after_last_step("A", diff.a, diff.b, both)
        yield from _after_last_step("B", diff.b, diff.a, both)
    if lost := both.count - int(np.count_nonzero(diff.compared <= last)):
        yield Remark(RemarkCode.STEPS_NOT_COMPARED, count=lost)
    elif not diff.has_proof:
        yield Remark(RemarkCode.NO_SHARED_TENSORS)


def _after_last_step(
    side: str, trace: RankTrace, other: RankTrace, both: StepSpan
) -> Iterator[Remark]:
    """After the last update, an eval pass on one side is a note. Anything more is unmatched."""
    if trace.ending is not None and broke_off(trace):
        yield Remark(RemarkCode.FAILED_AFTER_LAST_STEP, side, steps=both, about=trace.ending)
    elif _backward_passes_left(trace) > _backward_passes_left(other):
        yield Remark(RemarkCode.TRAINED_AFTER_LAST_STEP, side)
    elif other.index["complete"][-1] and _changed_state_after_its_steps(trace):
        yield Remark(RemarkCode.CHANGED_AFTER_LAST_STEP, side)


def _from_end(trace: RankTrace, back: int) -> Step | None:
    """None unless the trace ends with an incomplete step."""
    if trace.index["complete"][-1] or len(trace.index) < back:
        return None
    return trace.get(int(trace.index["step"][-back]))


def _backward_passes_left(trace: RankTrace) -> int:
    step = _from_end(trace, 1)
    return sum(record.kind is Kind.LOSS for record in step.records) if step else 0


def _changed_state_after_its_steps(trace: RankTrace) -> bool:
    after, before = _from_end(trace, 1), _from_end(trace, 2)
    if after is None or before is None:
        return False
    pairs = align(as_starting_state(trace, before), as_starting_state(trace, after))
    return any(a.state_type is not StateType.UNSAVED_BUFFER for p in pairs for a, _ in p.differing)
