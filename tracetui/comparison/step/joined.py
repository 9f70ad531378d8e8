"""The first release counted a step for each parameter group of DeepSpeed's. This joins them."""

from itertools import chain, count

import numpy as np

from tracetui.store.reading.reader import RankTrace
from tracetui.trace.metadata import Fingerprint
from tracetui.trace.records import Kind, Step


class JoinedSteps(RankTrace):
    """A trace in which each `size` steps of another are one. Kept tensors are left out."""

    def __init__(self, trace: RankTrace, size: int) -> None:
        vars(self).update(vars(trace))
        self._trace, self._size_of_step, self.keeps_tensors = trace, size, False
        self._first, rows = int(trace.index["step"][0]), trace.index
        places = rows["step"] - self._first
        is_last = (places % size == size - 1) | ((places % size == 0) & ~rows["complete"])
        self.index = rows[is_last]
        self.index["step"] = self._first + places[is_last] // size

    @property
    def fingerprint(self) -> Fingerprint:
        return self._trace.fingerprint

    def read(self, step: int) -> Step:
        if self.row(step) is None:
            raise KeyError(step)
        first = self._first + (step - self._first) * self._size_of_step
        numbers = range(first, first + self._size_of_step)
        parts = [self._trace.read(each) for each in numbers if self._trace.row(each) is not None]
        return Step(
            step,
            min(each.level for each in parts),
            all(each.complete for each in parts),
            tuple(chain.from_iterable(each.records for each in parts)),
            np.concatenate([each.digests for each in parts]),
        )


def with_steps_joined(trace: RankTrace) -> RankTrace:
    """For a run with master weights. A step with no backward pass continues the update before."""
    if not len(trace.index):
        return trace
    first = int(trace.index["step"][0])
    size = next(at for at in count(1) if not _continues(trace.get(first + at)))
    return JoinedSteps(trace, size) if size > 1 else trace


def _continues(step: Step | None) -> bool:
    return step is not None and step.complete and all(r.kind is not Kind.LOSS for r in step.records)
