"""Most ranks of a large run differ in just the same slots, so one of them is judged for all."""

from typing import NamedTuple

import numpy as np

from tracetui.store.records import Kind, Record, Step

from .exchanges import differing_exchanges
from .judgement import StepDiff
from .sighting import Sighting

MOST_PRECEDENTS = 64

Pattern = tuple[int, int, bytes]


class Outcome(NamedTuple):
    seen: Sighting
    healed: bool


def pattern_of(a: Step, b: Step) -> Pattern | None:
    """None unless the differing slots say all that there is to say."""
    if a.records is not b.records or not (a.complete and b.complete):
        return None
    return a.number, id(a.records), np.packbits(a.digests != b.digests).tobytes()


class Precedents:
    def __init__(self) -> None:
        # Each keeps its layout alive, and with it the id in its pattern.
        self._known: dict[Pattern | None, tuple[Outcome, tuple[Record, ...]]] = {}

    def get(self, pattern: Pattern | None) -> Outcome | None:
        return self._known[pattern][0] if pattern in self._known else None

    def add(self, pattern: Pattern | None, step: Step, diff: StepDiff, outcome: Outcome) -> None:
        # These two are judged by the rank's neighbouring steps as well.
        exchanges = (pair.record.kind for pair in differing_exchanges(diff.pairs))
        stands_alone = not diff.only_ends_differently and Kind.COLLECTIVE not in exchanges
        if pattern is not None and stands_alone and len(self._known) < MOST_PRECEDENTS:
            self._known[pattern] = outcome, step.records
