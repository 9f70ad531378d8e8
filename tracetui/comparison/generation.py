"""Where two runs of `model.generate()` part: in what a pass computes, and in the tokens."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest

from tracetui.store.reading.reader import RankTrace
from tracetui.trace.records import Kind, Record, Step
from tracetui.trace.vocabulary import RecordName

from .verdict.result import ComparisonResult

MOST_STEPS_READ = 5_000  # after the first difference, to find tokens that differ


@dataclass(frozen=True)
class Parting:
    """Calls of `generate`, its forward passes and its new tokens each count from 0."""

    call: int | None  # whose tokens differ first
    token: int | None  # the first that differs, or that only one run made
    equal_calls: int  # from the first difference on, before `call`
    # The pass in which the first difference lies. None if that is outside of `generate`.
    origin_call: int | None
    origin_pass: int | None


def find_parting(result: ComparisonResult) -> Parting | None:
    """None unless the runs diverge, and generate at or after that place."""
    if result.first is None or result.b is None:
        return None
    first = result.first
    a, b, number = result.a.ranks[first.rank], result.b.ranks[first.rank], first.diff.number
    # A training run may hold millions of steps, and generate only after the last.
    starts = (number, int(a.index["step"][-1]))
    start = next((each for each in starts if _generates(a.get(each))), None)
    if start is None:
        return None
    origin: list[int] = []
    for pair in first.diff.pairs[: first.origin.pair.position]:
        if _begins_pass(pair.record):
            origin = [value.digest for value in pair.event.values]
        elif _holds_tokens(pair.record):
            origin = []
    origin_call, origin_pass = origin or (None, None)
    equal_calls = 0
    for ours, theirs in zip(
        _calls(a, start), _calls(b, start - result.coverage.offset), strict=False
    ):
        if ours[0] != theirs[0]:
            break  # a resumed run counts its calls anew, or a step is damaged
        for at, (x, y) in enumerate(zip_longest(ours[1:], theirs[1:])):
            if x != y:
                return Parting(ours[0], at, equal_calls, origin_call, origin_pass)
        equal_calls += 1
    if not (equal_calls or origin):
        return None
    return Parting(None, None, equal_calls, origin_call, origin_pass)


def _begins_pass(record: Record) -> bool:
    return (record.kind, record.name, len(record.inputs)) == (
        Kind.CONTEXT,
        RecordName.GENERATION,
        2,
    )


def _holds_tokens(record: Record) -> bool:
    return record.kind is Kind.OUTPUT and record.name == RecordName.TOKENS and bool(record.outputs)


def _generates(step: Step | None) -> bool:
    return step is not None and any(map(_begins_pass, step.records))


def _calls(trace: RankTrace, start: int) -> Iterator[list[int]]:
    """Each call's number, and then the digests of its tokens."""
    for number in range(start, start + MOST_STEPS_READ):
        if (step := trace.get(number)) is None:
            return
        at = 0
        for record in step.records:
            at += len(record.inputs)
            if _holds_tokens(record):
                yield step.digests[at : at + len(record.outputs)].tolist()
            at += len(record.outputs)
