"""The last few steps that were decoded. The UI's thread only takes from here; others decode."""

import threading

from tracetui.report.comparison import Comparison
from tracetui.report.summary import Node

_STEPS_KEPT = 2


class UndecodedError(Exception):
    """A move needs a step that is not decoded yet. It has changed nothing, and can be retried."""

    def __init__(self, step: int, rank: int) -> None:
        self.step, self.rank = step, rank


class Trees:
    def __init__(self, comparison: Comparison) -> None:
        self.comparison = comparison
        self._kept: dict[tuple[int, int], Node] = {}
        self._decoding = threading.Lock()

    def get(self, step: int, rank: int) -> Node:
        if (node := self._kept.get((step, rank))) is None:
            raise UndecodedError(step, rank)
        return node

    def decode(self, step: int, rank: int) -> Node:
        with self._decoding:
            node = self._kept.get((step, rank)) or self.comparison.tree(step, rank)
            others = [item for item in self._kept.items() if item[0] != (step, rank)]
            self._kept = dict([*others, ((step, rank), node)][-_STEPS_KEPT:])
            return node
