"""Pair the trainings of two commands, and give one verdict on them all."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tracetui.job.files import is_marker
from tracetui.job.traces import Trace
from tracetui.job.trainings import launch_of, ran_in_turn
from tracetui.trace.records import Kind, Level

from .result import Remark, RemarkCode, Verdict
from .verdict.result import ComparisonResult

Compare = Callable[[Trace, Trace | None], ComparisonResult]
_WORST_FIRST = (Verdict.DIVERGED, Verdict.INCONCLUSIVE, Verdict.EQUIVALENT)


class TrainingPair(NamedTuple):
    a: Trace | None
    b: Trace | None


class Training(NamedTuple):
    number: int  # from 1
    a: Trace | None
    b: Trace | None
    result: ComparisonResult | None  # None if only one of two runs has it


class CommandResult(NamedTuple):
    """`result` is of the first training that diverges, or else is inconclusive, or else the last.

    Its verdict is that of them all.
    """

    result: ComparisonResult
    number: int | None = None
    trainings: tuple[Training, ...] = ()  # empty if each command trained once


def compare_trainings(a: Trace, b: Trace | None, compare: Compare) -> CommandResult:
    sides = [each for each in (a, b) if each]
    is_replaced = any(is_marker(each.first_rank.header) for each in sides)
    if is_replaced or not any(each.trainings for each in sides):
        return CommandResult(_note_same_trace(compare(a, b)))
    pairs = pair_trainings(a, b) if b else [TrainingPair(each, None) for each in a.trainings]
    trainings = []
    for number, (ours, theirs) in enumerate(pairs, 1):
        result = _note_same_trace(compare(ours, theirs)) if ours and (theirs or not b) else None
        trainings.append(Training(number, ours, theirs, result))
    results = [(each.number, each.result) for each in trainings if each.result]
    worst = (each for verdict in _WORST_FIRST for each in results if each[1].verdict is verdict)
    number, result = next(worst, results[-1])
    result = _with_unpaired(result, trainings, a, b) if b else result
    return CommandResult(result, number, tuple(trainings))


def _with_unpaired(
    result: ComparisonResult, trainings: Sequence[Training], a: Trace, b: Trace
) -> ComparisonResult:
    unpaired = [each for each in trainings if each.result is None]
    unrecorded = [each for each in unpaired if _may_be_unrecorded(each.a or each.b, a, b)]
    notes = [
        Remark(RemarkCode.TRAINING_NOT_RECORDED, "B" if each.a else "A", count=each.number)
        for each in unrecorded
    ]
    result = replace(result, notes=(*notes, *result.notes))
    if len(unrecorded) == len(unpaired):
        return result
    in_a = sum(each.a is not None for each in trainings)
    in_b = sum(each.b is not None for each in trainings)
    problem = Remark(RemarkCode.TRAININGS_DIFFER, a=in_a, b=in_b, blocks_identical=True)
    verdict = Verdict.DIVERGED if result.verdict is Verdict.DIVERGED else Verdict.INCONCLUSIVE
    return replace(result, verdict=verdict, problems=(problem, *result.problems))


def _may_be_unrecorded(training: Trace | None, a: Trace, b: Trace) -> bool:
    """The first release recorded no child of a process that trains, and no run without updates."""
    launch = launch_of(training) if training else None
    if training is None or launch is None or (launch_of(a) and launch_of(b)):
        return False
    rank = training.first_rank
    last = None if rank.last_step is None else rank.get(rank.last_step)
    has_updates = last is None or any(record.kind is Kind.GRADIENT for record in last.records)
    return (launch.is_child and training.world_size == 1) or not has_updates


def _note_same_trace(result: ComparisonResult) -> ComparisonResult:
    a, b = result.a.ranks, result.b.ranks if result.b else {}
    shared = a.keys() & b.keys()
    if shared and all(a[rank].is_same_recording(b[rank]) for rank in shared):
        return replace(result, notes=(Remark(RemarkCode.SAME_TRACE), *result.notes))
    return result


def pair_trainings(a: Trace, b: Trace) -> list[TrainingPair]:
    """In A's order, and then those that only B has.

    Trainings that ran in turn pair up in that order. Where they ran at once, or one is missing,
    each pairs with the one most like it.
    """
    ours, theirs = ([*each.finished_attempts, *each.each_training] for each in (a, b))
    in_turn = all(ran_in_turn(each.trainings) for each in (a, b)) and launch_of(a) and launch_of(b)
    if in_turn and len(ours) == len(theirs):
        return list(map(TrainingPair, ours, theirs))
    partners = _partners(ours, theirs)
    pairs = [
        TrainingPair(each, theirs[partners[at]] if at in partners else None)
        for at, each in enumerate(ours)
    ]
    taken = set(partners.values())
    return pairs + [TrainingPair(None, each) for at, each in enumerate(theirs) if at not in taken]


def _partners(ours: Sequence[Trace], theirs: Sequence[Trace]) -> dict[int, int]:
    waiting: dict[Hashable, deque[int]] = defaultdict(deque)
    for at, each in enumerate(theirs):
        waiting[_program(each), _steps(each)].append(at)
    partners = {}
    for at, each in enumerate(ours):
        if equal := waiting[_program(each), _steps(each)]:
            partners[at] = equal.popleft()
    rest_a = {at: _digests(each) for at, each in enumerate(ours) if at not in partners}
    rest_b = {at: _digests(theirs[at]) for rest in waiting.values() for at in rest}

    def distance(x: int, y: int) -> tuple[bool, float, int]:
        shared = len(rest_a[x] & rest_b[y]) / (len(rest_a[x] | rest_b[y]) or 1)
        return _program(ours[x]) != _program(theirs[y]), -shared, abs(x - y)

    for _, x, y in sorted((distance(x, y), x, y) for x in rest_a for y in rest_b):
        if x not in partners and y not in partners.values():
            partners[x] = y
    return partners


def _program(training: Trace) -> str | None:
    launch = launch_of(training)
    return launch.program if launch else None


def _steps(training: Trace) -> int:
    return hash(training.first_rank.index["rollups"][:, Level.STEP].tobytes())


def _digests(training: Trace) -> set[int]:
    """Of its first step: the weights that it starts from, its batch and its hyperparameters."""
    rank = training.first_rank
    step = rank.get(int(rank.index["step"][0])) if len(rank.index) else None
    return set(step.digests.tolist()) if step else set()
