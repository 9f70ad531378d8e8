"""One verdict on all the trainings of two commands."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from tracetui.job.files import is_marker
from tracetui.job.traces import Trace
from tracetui.job.trainings import broke_off, first_kinds, launch_of, only_saves
from tracetui.trace.metadata import Guarantee
from tracetui.trace.records import Kind
from tracetui.trace.selections import Window

from .result import Remark, RemarkCode, TensorCoverage, Verdict
from .training_pairs import TrainingPair, pair_trainings
from .verdict.result import ComparisonResult

Compare = Callable[[Trace, Trace | None], ComparisonResult]
_WORST_FIRST = (Verdict.DIVERGED, Verdict.INCONCLUSIVE, Verdict.EQUIVALENT)


class Training(NamedTuple):
    number: int  # from 1
    a: Trace | None
    b: Trace | None
    result: ComparisonResult | None  # None if it is left out, or only one of two runs has it
    is_left_out: bool = False  # by --steps or the guarantee


class CommandResult(NamedTuple):
    """`result` is of the first training that diverges, or else is inconclusive, or else the last
    that trains. Its verdict is that of them all.
    """

    result: ComparisonResult
    number: int | None = None
    trainings: tuple[Training, ...] = ()  # empty if each command trained once

    @property
    def tensors(self) -> TensorCoverage:
        """Of all the trainings together. A weight counts once in each that has it."""
        each = [found.result.coverage.tensors for found in self.trainings if found.result]
        lacks_one = any(p.code is RemarkCode.TRAININGS_DIFFER for p in self.result.problems)
        return TensorCoverage(
            weights=sum(one.weights for one in each),
            elements=sum(one.elements for one in each),
            trained_weights=sum(one.trained_weights for one in each),
            outputs=sum(one.outputs for one in each),
            output_elements=sum(one.output_elements for one in each),
            trains=any(one.trains for one in each),
            has_result=all(one.has_result for one in each) and not lacks_one,
            not_compared=tuple(dict.fromkeys(chain(*(one.not_compared for one in each)))),
        )


def compare_trainings(
    a: Trace,
    b: Trace | None,
    compare: Compare,
    window: Window | None = None,
    guarantee: Guarantee | None = None,
) -> CommandResult:
    sides = [each for each in (a, b) if each]
    is_replaced = any(is_marker(each.first_rank.header) for each in sides)
    if is_replaced or not any(each.trainings for each in sides):
        return CommandResult(_note_same_trace(compare(a, b)))
    pairs = pair_trainings(a, b) if b else [TrainingPair(each, None) for each in a.trainings]
    recorded = (each.first_rank.header.guarantee for each in reversed(sides))
    guarantee = guarantee or next(filter(None, recorded), None)
    left_out = [b is not None and _is_left_out(pair, window, guarantee) for pair in pairs]
    if all(is_out or not all(pair) for pair, is_out in zip(pairs, left_out, strict=True)):
        left_out = [False] * len(pairs)
    trainings = []
    for number, ((ours, theirs), is_out) in enumerate(zip(pairs, left_out, strict=True), 1):
        result = None
        if ours and (theirs or not b) and not is_out:
            result = _note_same_trace(compare(ours, theirs))
        trainings.append(Training(number, ours, theirs, result, is_out))
    number, result = _deciding([(each.number, each.result) for each in trainings if each.result])
    result = _with_uncompared(result, trainings, a, b) if b else result
    return CommandResult(result, number, tuple(trainings))


def _deciding(results: list[tuple[int, ComparisonResult]]) -> tuple[int, ComparisonResult]:
    """Of one trace alone, a training with no self-check takes nothing from those that have one."""
    checked = [each for each in results if each[1].b or not _is_only_unchecked(each[1])] or results
    worst = (each for verdict in _WORST_FIRST for each in checked if each[1].verdict is verdict)
    trained = (each for each in reversed(checked) if each[1].coverage.tensors.trains)
    return next(chain(worst, trained), checked[-1])


def _is_only_unchecked(result: ComparisonResult) -> bool:
    return result.verdict is Verdict.INCONCLUSIVE and result.reason is None


def _is_left_out(pair: TrainingPair, window: Window | None, guarantee: Guarantee | None) -> bool:
    """Whether the question that was asked is not about this training."""
    sides = [each for each in pair if each]
    if any(map(broke_off, sides)):
        return False
    if guarantee is Guarantee.RESHARD:
        return all(only_saves(each) or _only_infers(each) for each in sides)
    if guarantee is Guarantee.EQUIVALENT and all(map(only_saves, sides)):
        return True  # a save has no sketch
    # Two runs may number their steps differently, but not those that end alike.
    last_steps = {each.first_rank.last_step for each in sides}
    last = last_steps.pop() if len(last_steps) == 1 else None
    return window is not None and last is not None and last < window[0]


def _with_uncompared(
    result: ComparisonResult, trainings: Sequence[Training], a: Trace, b: Trace
) -> ComparisonResult:
    uncompared = [each for each in trainings if each.result is None]
    notes = [note for each in uncompared if (note := _excuse(each, a, b))]
    result = replace(result, notes=(*notes, *result.notes))
    if len(notes) == len(uncompared):
        return result
    in_a = sum(each.a is not None for each in trainings)
    in_b = sum(each.b is not None for each in trainings)
    problem = Remark(RemarkCode.TRAININGS_DIFFER, a=in_a, b=in_b, blocks_identical=True)
    verdict = Verdict.DIVERGED if result.verdict is Verdict.DIVERGED else Verdict.INCONCLUSIVE
    return replace(result, verdict=verdict, problems=(problem, *result.problems))


def _excuse(training: Training, a: Trace, b: Trace) -> Remark | None:
    """The note on a training that was not compared, or None if that rules out `identical`."""
    if training.is_left_out:
        return Remark(RemarkCode.TRAINING_LEFT_OUT, count=training.number)
    own, side, other = (a, "A", "B") if training.a else (b, "B", "A")
    if (alone := training.a or training.b) is None:
        return None
    if _may_be_unrecorded(alone, a, b):
        return Remark(RemarkCode.TRAINING_NOT_RECORDED, other, count=training.number)
    return Remark(RemarkCode.EXTRA_SAVE, side) if _prepares(alone, own) else None


def _may_be_unrecorded(training: Trace, a: Trace, b: Trace) -> bool:
    """The first release recorded no child of a process that trains, and no run without updates."""
    if (launch := launch_of(training)) is None or (launch_of(a) and launch_of(b)):
        return False
    has_updates = Kind.GRADIENT in first_kinds(training) or not first_kinds(training)
    return (launch.is_child and training.world_size == 1) or not has_updates


def _prepares(training: Trace, command: Trace) -> bool:
    """A script that fills a cache before the training saves nothing once that is full."""
    opened = {id(each): its.opened for each in command.trainings if (its := launch_of(each))}
    before = (each for each in command.trainings if opened[id(each)] <= opened[id(training)])
    return id(training) in opened and all(map(only_saves, before))


def _only_infers(training: Trace) -> bool:
    kinds = first_kinds(training)
    is_whole = bool(training.first_rank.index["complete"].any())
    return is_whole and Kind.INPUT in kinds and kinds.isdisjoint((Kind.LOSS, Kind.GRADIENT))


def _note_same_trace(result: ComparisonResult) -> ComparisonResult:
    a, b = result.a.ranks, result.b.ranks if result.b else {}
    shared = a.keys() & b.keys()
    if shared and all(a[rank].is_same_recording(b[rank]) for rank in shared):
        return replace(result, notes=(Remark(RemarkCode.SAME_TRACE), *result.notes))
    return result
