"""The verdict under the `equivalent` guarantee, on runs whose bits are not known to be equal."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tracetui.job.traces import Trace
from tracetui.store.progress import Progress

from ..equivalence.judging import judge
from ..equivalence.request import EquivalenceRequest
from ..equivalence.result import DoubtCode, Equivalence, Quantity
from ..result import Omission, OmissionReason, Remark, RemarkCode, TensorCoverage, Verdict, span_of
from .one_run import (
    blocking,
    by_rank,
    capped,
    missing_data,
    missing_ranks,
    run_notes,
    unread_tensors,
)
from .result import ComparisonResult, Coverage

_OMISSIONS = {
    DoubtCode.UNMATCHED: OmissionReason.UNPAIRED,
    DoubtCode.UNSKETCHED: OmissionReason.UNREAD,
}


def judge_rounding(
    bitwise: ComparisonResult, request: EquivalenceRequest, progress: Progress
) -> ComparisonResult:
    """The bitwise result keeps only its steps, for browsing."""
    a, b = bitwise.a, bitwise.b
    assert b is not None
    found = judge(a, b, request, progress)
    stop = request.window[1] if request.window else None
    is_held = stop is not None and stop - 1 in found.steps
    problems = [
        each for side, trace in (("A", a), ("B", b)) for each in _problems(side, trace, is_held)
    ]
    verdict = Verdict.EQUIVALENT
    if found.difference is not None:
        verdict = Verdict.DIVERGED
    elif found.doubts or any(each.blocks_identical for each in problems):
        verdict = Verdict.INCONCLUSIVE
    level = min(max(each.header.level for each in t.ranks.values()) for t in (a, b))
    steps, ranks = found.steps, max(len(a.ranks), len(b.ranks))
    coverage = Coverage(len(steps), ranks, level, *steps[:1], *steps[-1:], tensors=_tensors(found))
    return replace(
        bitwise,
        verdict=verdict,
        coverage=coverage,
        problems=capped(problems),
        notes=(*run_notes("A", a), *run_notes("B", b)),
        waived=tuple(_waived(found, request.ignore)),
        place=found.difference.place if found.difference else None,
        rank_groups=(),
        replay_mismatches=(),
        first=None,
        lasting=None,
        equivalence=found,
    )


def _problems(side: str, trace: Trace, is_held: bool) -> list[Remark]:
    """What follows a range of --steps that both runs hold does not matter."""
    lost = by_rank(side, trace.ranks, missing_data)
    always = [*missing_ranks(side, trace), *by_rank(side, trace.ranks, unread_tensors)]
    return blocking(always) + (lost if is_held else blocking(lost))


def _tensors(found: Equivalence) -> TensorCoverage:
    unmatched = (each for each in found.doubts if each.code in _OMISSIONS)
    deciding = [each for each in found.measurements if each.decides]
    trained = {each.name for each in deciding if each.quantity is Quantity.GRADIENT}
    outputs = {(e.name, e.tensor) for e in deciding if e.quantity is Quantity.OUTPUT}
    return TensorCoverage(
        weights=found.matched,
        elements=found.elements,
        trained_weights=len(trained),
        outputs=len(outputs),
        trains=bool(trained),
        has_result=bool(trained or outputs),
        not_compared=tuple(Omission(_OMISSIONS[e.code], e.side, True, e.names) for e in unmatched),
    )


def _waived(found: Equivalence, globs: Sequence[str]) -> Iterator[Remark]:
    for glob in dict.fromkeys(globs):
        if names := tuple(dict.fromkeys(name for each, name in found.waived if each == glob)):
            yield Remark(RemarkCode.WAIVED, steps=span_of(found.steps), names=names, detail=glob)
        else:
            yield Remark(RemarkCode.WAIVED_NOTHING, detail=glob)
