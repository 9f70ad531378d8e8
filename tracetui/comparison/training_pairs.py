"""Pairs the trainings of two commands."""

from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from tracetui.job.traces import Trace
from tracetui.job.trainings import launch_of, ran_in_turn
from tracetui.trace.records import Level


class TrainingPair(NamedTuple):
    a: Trace | None
    b: Trace | None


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
